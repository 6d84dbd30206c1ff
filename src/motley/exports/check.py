"""Reloading an export through transformers, from a prompt's text and media on, to compare it with the run."""

import gc
import io
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
)

from motley.data.conversation import AUDIO, IMAGE, Conversation, Media, Turn
from motley.data.media.locations import data_uri
from motley.data.rows.references import reference_of
from motley.data.sample import Sample
from motley.data.text.chat import Chat, load_tokenizer
from motley.engine.inference import Model, Run
from motley.errors import MotleyError, first_line
from motley.exports.files import describe_language_model
from motley.models.assembly import Assembly
from motley.models.encoders.vision import VisionBlueprint
from motley.models.source import edited
from motley.models.vlms import stock
from motley.recipe.schema import LLM

QUESTION = "What is shown here?"


class ExportDiffers(MotleyError):
    """What was written does not load, or computes something else than the run."""


@dataclass(frozen=True)
class _Expected:
    sample: Sample
    logits: Tensor
    features: dict[str, Tensor]  # by encoder


def _picture() -> PIL.Image.Image:
    return PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8))


def _probe(kind: str) -> str | None:
    if kind == AUDIO:
        return reference_of({"array": np.random.default_rng(0).uniform(-1, 1, 4000).tolist(), "sampling_rate": 8000})
    _picture().save(file := io.BytesIO(), "PNG")
    return data_uri(file.getvalue())


def _expected(run: Run, model: Model, media: list[Media], in_parts: bool) -> _Expected:
    sample = run.builder.sample(Conversation((Turn("user", (*media, QUESTION)),)), Path(), prompt=True)
    features = {
        name: model.rank.parts[f"{name}.encoder"].network(torch.as_tensor(tower.encoder.pixels([_picture()])))
        for name, tower in run.assembly.towers.items()
        if in_parts and isinstance(tower.encoder, VisionBlueprint)
    }
    return _Expected(sample, model.logits(sample), features)


@torch.no_grad()
def check_export(run: Run, folder: Path, in_parts: bool, depth: int) -> tuple[tuple[str, ...], float]:
    """The classes that it loads as, and how far their outputs are from the run's. `run` may have fewer layers."""
    kinds = sorted({tower.encoder.modality for tower in run.assembly.towers.values() if not in_parts}, reverse=True)
    media = [Media(_probe(kind), kind) for kind in kinds]
    with run.loaded() as own:
        expected = _expected(run, own, media, in_parts)
    del own
    gc.collect()  # so that one model is in memory at a time
    layers = run.assembly.llm.depth if run.assembly.llm.depth < depth else None
    main, ids = folder / LLM if in_parts else folder, torch.tensor(expected.sample.ids)
    if media:
        model = _reload(AutoModelForImageTextToText, main, layers)
        reader = AutoProcessor.from_pretrained(main, backend="pil")
        for item in expected.sample.items:
            placeholder = reader.tokenizer.convert_tokens_to_ids(run.builder.chat.placeholders[item.kind])
            ids[item.position : item.position + item.rows] = placeholder
    else:
        model, reader = _reload(AutoModelForCausalLM, main, layers), load_tokenizer(main, str(main))
    content = [{"type": own.kind, own.kind: _picture() if own.kind == IMAGE else own.reference} for own in media]
    inputs = reader.apply_chat_template(
        [{"role": "user", "content": [*content, {"type": "text", "text": QUESTION}]}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    if inputs["input_ids"][0].tolist() != ids.tolist():
        raise ExportDiffers(f"{run.folder}: the exported tokenizer gives other tokens than training had")
    inputs.pop("token_type_ids", None)
    try:
        logits = model(**inputs, use_cache=False).logits[0, :, : expected.logits.shape[1]]
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ExportDiffers(f"{type(model).__name__} cannot run this model: {first_line(error)}") from None
    classes, differences = [type(model).__name__], [_difference(logits, expected.logits)]

    for name, features in expected.features.items():
        blueprint, model = run.assembly.towers[name].encoder, _reload(AutoModel, folder / name / "encoder")
        assert isinstance(blueprint, VisionBlueprint)
        pixels = blueprint.pixels.processor(_picture(), return_tensors="pt")
        states = model(**pixels, output_hidden_states=True).hidden_states
        classes.append(type(model).__name__)
        tapped = torch.cat([states[tap][0, blueprint.dropped :] for tap in blueprint.taps], 1)
        differences.append(_difference(tapped, features))
    return tuple(classes), float(np.max(differences))


def check_exportable(assembly: Assembly, chat: Chat) -> None:
    """Before training: writes the LLM's export without its weights, and refuses a model that would not load again."""
    question = Conversation((Turn("user", (QUESTION,)),))
    try:
        with tempfile.TemporaryDirectory(prefix="motley-") as scratch:
            describe_language_model(folder := Path(scratch), assembly, chat)
            tokenizer, config = load_tokenizer(folder, assembly.llm.source.name), AutoConfig.from_pretrained(folder)
        with torch.device("meta"):
            reloaded = AutoModelForCausalLM.from_config(config)
        messages = [{"role": "user", "content": QUESTION}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise assembly.llm.source.error(f"could not be exported after training: {first_line(error)}") from None
    if ids != chat.encode(question, prompt=True).ids:
        raise assembly.llm.source.error("could not be exported after training: saving changes what its tokenizer does")
    trained = assembly.llm.build()
    counts = [sum(weight.numel() for weight in model.parameters()) for model in (trained, reloaded)]
    if counts[0] != counts[1]:
        raise assembly.llm.source.error(
            f"could not be exported after training: it has {counts[0]:,} weights, but its saved config gives "
            f"{type(reloaded).__name__} {counts[1]:,}"
        )


def _reload(loader: Any, folder: Path, layers: int | None = None) -> Any:
    """With `layers`, the language model has only so many, and the others' weights stay on the disk."""
    try:
        own_class = AutoConfig.from_pretrained(folder).model_type == stock.OWN
        config = AutoConfig.from_pretrained(folder / LLM if own_class else folder)
        if layers:
            text = edited(config.get_text_config(), {"num_hidden_layers": layers}, LLM)
            config = edited(config, {"text_config": text.to_dict()}, LLM) if hasattr(config, "text_config") else text
        options = {"llm_config" if own_class else "config": config, "dtype": torch.float32}
        model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
    except (AttributeError, RuntimeError, ValueError) as error:
        raise ExportDiffers(f"transformers cannot load this model ({first_line(error)}); try --parts") from None
    later = [key for key in report["unexpected_keys"] if layers and _layer_of(key) >= layers]
    report["unexpected_keys"] = set(report["unexpected_keys"]).difference(later)
    for kind in ("missing", "unexpected", "mismatched"):
        if keys := sorted(report[f"{kind}_keys"]):
            raise ExportDiffers(f"{type(model).__name__} does not fit this model: {kind} weight {keys[0]}; try --parts")
    return model


def _layer_of(key: str) -> int:
    return next((int(word) for word in key.split(".") if word.isdigit()), -1)


def _difference(got: Tensor, expected: Tensor) -> float:
    return ((got - expected).abs().max() / expected.abs().max()).item()
