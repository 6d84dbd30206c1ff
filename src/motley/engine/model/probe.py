"""Checks, before the first step, that a model which transformers runs is given, and computes, what it should."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from motley.data.conversation import Conversation, Media, Turn
from motley.data.media.locations import data_uri
from motley.data.problems import BadSample
from motley.data.sample_builder import SampleBuilder
from motley.engine.input.packs import build_pack
from motley.engine.input.processed import model_inputs
from motley.engine.model.part import Part
from motley.engine.runtime.world import World
from motley.errors import MotleyError, first_line
from motley.kernels.documents import to_device
from motley.models.assembly import Assembly
from motley.models.llm.inputs import ModelInputs
from motley.models.source import Source
from motley.models.vlms.fallback.blueprints import InlineEncoderBlueprint
from motley.models.vlms.fallback.processing import PROBE_SIDE

QUESTION = "What is shown here?"
LENGTHS = (11, 3, 6)
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.15}


def check_inputs_equal_stock(assembly: Assembly, builder: SampleBuilder) -> None:
    """For a prompt with an image, the model must get exactly what its processor's `apply_chat_template` returns."""
    encoder = assembly.inline_encoder
    assert encoder is not None
    source = assembly.llm.source
    file = io.BytesIO()
    _picture().save(file, "PNG")
    conversation = Conversation((Turn("user", (Media(data_uri(file.getvalue())), QUESTION)),))
    turn = {"role": "user", "content": [{"type": "image", "image": _picture()}, {"type": "text", "text": QUESTION}]}
    with _refusing(source, "on a prompt with an image"):
        sample = builder.sample(conversation, Path(), prompt=True)
        given = model_inputs(sample.ids, sample.items, encoder)
        expected = encoder.processor.apply_chat_template(
            [turn],
            chat_template=builder.chat.template,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
    for name in dict.fromkeys(["input_ids", *given]):
        if isinstance(given[name], Tensor) and not torch.equal(given[name], expected[name]):
            raise source.error(
                f"cannot be trained: its processor's {name} do not follow from its chat template and from each image "
                "alone, so an index cannot hold them"
            )


@torch.no_grad()
def check_equals_stock(part: Part, assembly: Assembly, world: World) -> None:
    """All ranks of the LLM call this, with the same probe."""
    if isinstance(encoder := assembly.inline_encoder, InlineEncoderBlueprint):
        _check_is_causal(part, encoder, world)
    else:
        _check_padding(part, assembly, world)
    part.release()


def _check_padding(part: Part, assembly: Assembly, world: World) -> None:
    llm = assembly.llm
    generator = np.random.default_rng(0)
    samples = [generator.integers(llm.vocabulary // 8, llm.vocabulary // 2, length) for length in LENGTHS]
    pack = build_pack(LENGTHS, [(ids, ()) for ids in samples])
    with _refusing(llm.source, "on a padded batch"):
        packed, alone = part.network(to_device(pack.ids, world.device), pack.on_device(world.device)).value
    difference = max(map(_difference, packed.split(list(LENGTHS)), alone.split(list(LENGTHS))))
    if difference > TOLERANCES[world.dtype]:
        raise llm.source.error(
            f"cannot be trained: in a padded batch its logits differ by {difference:.1e} from those that it gives each "
            "sample alone. It may attend to later tokens"
        )


def _check_is_causal(part: Part, encoder: InlineEncoderBlueprint, world: World) -> None:
    """Tokens may attend both ways within an image. But no text behind it may see the text that it is to predict."""
    source = encoder.llm.source
    text = encoder.media_tokens["image"].spelled + QUESTION * 2
    with _refusing(source, "on a prompt with an image"):
        inputs = dict(encoder.processor(text=[text], images=[[_picture()]], return_tensors="pt"))
        changed = len(encoder.processor.tokenizer.tokenize(QUESTION)) - 1
        other_ids = inputs["input_ids"].clone()
        other_ids[0, -changed:] = other_ids[0, -changed - 2]
        logits = _logits(part, inputs, world)
        other_logits = _logits(part, inputs | {"input_ids": other_ids}, world)
    earlier = slice(-2 * changed, -changed)
    difference = _difference(other_logits[earlier], logits[earlier])
    if difference > TOLERANCES[world.dtype]:
        raise source.error(
            f"cannot be trained: its logits change by {difference:.1e} with later tokens, so it is not causal"
        )


def _logits(part: Part, inputs: ModelInputs, world: World) -> Tensor:
    ids = inputs["input_ids"][0].numpy()
    pack = replace(build_pack([len(ids)], [(ids, ())]), model_inputs=(inputs,))
    return part.network(to_device(pack.ids, world.device), pack.on_device(world.device)).value


def _picture() -> PIL.Image.Image:
    pixels = np.random.default_rng(0).integers(256, size=(PROBE_SIDE * 3 // 4, PROBE_SIDE, 3), dtype=np.uint8)
    return PIL.Image.fromarray(pixels)


def _difference(logits: Tensor, expected: Tensor) -> float:
    """The median passes over a token that rounding has sent to another expert."""
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median().item()


@contextmanager
def _refusing(source: Source, where: str) -> Iterator[None]:
    try:
        yield
    except (MotleyError, torch.OutOfMemoryError):
        raise
    except (BadSample, RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise source.error(f"cannot be trained, since it fails {where}: {first_line(error)}") from None
