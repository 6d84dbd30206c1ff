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

from motley.data.conversation import Conversation, Media, Turn
from motley.data.media.locations import data_uri
from motley.data.media.modality import AUDIO, IMAGE
from motley.data.rows.references import reference_of
from motley.data.sample import Sample
from motley.data.text.chat import Chat, load_tokenizer
from motley.engine.inference import Run
from motley.errors import MotleyError, first_line
from motley.exports.files import describe_language_model
from motley.exports.stock_class import has_own_processor
from motley.models.assembly import Assembly
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.encoders.vision import VisionBlueprint
from motley.models.source import edited
from motley.models.vlms import MOTLEY_TYPE
from motley.recipe.schema import LLM

QUESTION = "What is shown here?"


class ExportDiffers(MotleyError):
    """What was written does not load, or computes something else than the run."""


@dataclass(frozen=True)
class _Expected:
    """What the run itself makes of the probe."""

    sample: Sample
    logits: Tensor
    features: dict[str, Tensor]  # by encoder


def _picture() -> PIL.Image.Image:
    return PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8))


def _probe_reference(kind: str) -> str | None:
    """A small image or clip of noise, as a data URI."""
    if kind == AUDIO:
        return reference_of({"array": np.random.default_rng(0).uniform(-1, 1, 4000).tolist(), "sampling_rate": 8000})
    file = io.BytesIO()
    _picture().save(file, "PNG")
    return data_uri(file.getvalue())


@torch.no_grad()
def check_export(run: Run, folder: Path, in_parts: bool, depth: int) -> tuple[tuple[str, ...], float]:
    """The classes that it loads as, and how far their outputs are from the run's. `run` may have fewer layers."""
    kinds = set() if in_parts else {tower.encoder.modality for tower in run.assembly.towers.values()}
    media = [Media(_probe_reference(kind), kind) for kind in sorted(kinds, reverse=True)]
    expected = _run_outputs(run, media, in_parts)
    gc.collect()  # so that one model is in memory at a time

    layers = run.assembly.llm.depth if run.assembly.llm.depth < depth else None
    checks = [_check_logits(run, folder / LLM if in_parts else folder, media, expected, layers)]
    for name, features in expected.features.items():
        checks.append(_check_encoder(run.assembly.towers[name].encoder, folder / name / "encoder", features))
    classes, differences = zip(*checks, strict=True)
    return classes, float(np.max(differences))


def _run_outputs(run: Run, media: list[Media], with_features: bool) -> _Expected:
    sample = run.builder.sample(Conversation((Turn("user", (*media, QUESTION)),)), Path(), prompt=True)
    features = {}
    with run.loaded() as model:
        for name, tower in run.assembly.towers.items():
            if with_features and isinstance(tower.encoder, VisionBlueprint):
                pixels = torch.as_tensor(tower.encoder.preprocessor.squares([_picture()]))
                features[name] = model.rank.parts[f"{name}.encoder"].network(pixels)
        return _Expected(sample, model.logits(sample), features)


def _check_logits(
    run: Run, folder: Path, media: list[Media], expected: _Expected, layers: int | None
) -> tuple[str, float]:
    ids = torch.tensor(expected.sample.ids)
    if media:
        model = _reload(AutoModelForImageTextToText, folder, layers)
        reader = AutoProcessor.from_pretrained(folder, backend="pil")
        for item in expected.sample.items:
            placeholder = reader.tokenizer.convert_tokens_to_ids(run.builder.chat.placeholders[item.kind])
            ids[item.position : item.position + item.rows] = placeholder
    else:
        model = _reload(AutoModelForCausalLM, folder, layers)
        reader = load_tokenizer(folder, str(folder))

    parts = [{"type": item.kind, item.kind: _picture() if item.kind == IMAGE else item.reference} for item in media]
    inputs = reader.apply_chat_template(
        [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}],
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
    return type(model).__name__, _difference(logits, expected.logits)


def _check_encoder(blueprint: EncoderBlueprint, folder: Path, expected: Tensor) -> tuple[str, float]:
    assert isinstance(blueprint, VisionBlueprint)
    model = _reload(AutoModel, folder)
    pixels = blueprint.preprocessor.image_processor(_picture(), return_tensors="pt")
    states = model(**pixels, output_hidden_states=True).hidden_states
    features = torch.cat([states[tap][0, blueprint.dropped_tokens :] for tap in blueprint.feature_layers], dim=1)
    return type(model).__name__, _difference(features, expected)


def check_exportable(assembly: Assembly, chat: Chat) -> None:
    """Before training: writes the LLM's export without its weights, and refuses a model that would not load again."""
    if has_own_processor(assembly):
        return
    question = Conversation((Turn("user", (QUESTION,)),))
    try:
        with tempfile.TemporaryDirectory(prefix="motley-") as scratch:
            folder = Path(scratch)
            describe_language_model(folder, assembly, chat)
            tokenizer = load_tokenizer(folder, assembly.llm.source.name)
            config = AutoConfig.from_pretrained(folder)
        with torch.device("meta"):
            reloaded = AutoModelForCausalLM.from_config(config)
        messages = [{"role": "user", "content": QUESTION}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise assembly.llm.source.error(f"could not be exported after training: {first_line(error)}") from None
    if ids != chat.encode(question, prompt=True).ids:
        raise assembly.llm.source.error("could not be exported after training: saving changes what its tokenizer does")
    trained_count = sum(weight.numel() for weight in assembly.llm.build().parameters())
    reloaded_count = sum(weight.numel() for weight in reloaded.parameters())
    if trained_count != reloaded_count:
        raise assembly.llm.source.error(
            f"could not be exported after training: it has {trained_count:,} weights, but its saved config gives "
            f"{type(reloaded).__name__} {reloaded_count:,}"
        )


def _reload(loader: Any, folder: Path, layers: int | None = None) -> Any:
    """With `layers`, the language model has only so many, and the others' weights stay on the disk."""
    try:
        is_motley_class = AutoConfig.from_pretrained(folder).model_type == MOTLEY_TYPE
        config = AutoConfig.from_pretrained(folder / LLM if is_motley_class else folder)
        if layers:
            text = edited(config.get_text_config(), {"num_hidden_layers": layers}, LLM)
            config = edited(config, {"text_config": text.to_dict()}, LLM) if hasattr(config, "text_config") else text
        options = {"llm_config" if is_motley_class else "config": config, "dtype": torch.float32}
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
