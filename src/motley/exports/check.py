"""Reloading an export through transformers, from a prompt's text and media on, to compare it with the run.

Both sides compute in fp32. An export in another dtype is compared with the run after that has rounded its own weights
alike, so that the bound is as tight for it as for any other.
"""

import copy
import gc
import io
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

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
from motley.engine.inference import Model, Run
from motley.engine.input.processed import model_inputs
from motley.errors import MotleyError, first_line
from motley.exports import files
from motley.exports.forms import Form
from motley.exports.source_class import own_processor, source_config, source_loader
from motley.exports.weights import WeightName
from motley.models.assembly import Assembly
from motley.models.blocks.moe import Experts
from motley.models.blueprint import whole
from motley.models.conversions import Conversions, skeleton
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.encoders.vision import ImageBlueprint, VisionBlueprint
from motley.models.linear import Linear
from motley.models.lora import routed_experts, with_adapter, with_expert_adapters
from motley.models.quantization import unpack_weights
from motley.models.source import edited
from motley.models.vlms import MOTLEY_TYPE
from motley.recipe import Lora
from motley.recipe.schema import LLM

QUESTION = "What is shown here?"
SMALL_PICTURE = (24, 32)
LARGE_PICTURE = (900, 1200)  # which shows whether a processor has kept the recipe's bound


class ExportDiffers(MotleyError):
    """What was written does not load, or computes something else than the run."""


class Checked(NamedTuple):
    classes: tuple[str, ...]  # that the folder loads as
    difference: float  # between its outputs and the run's
    rounding: float  # between the run's logits with and without rounding its weights


@dataclass(frozen=True)
class _Expected:
    """What the run itself makes of the probe."""

    sample: Sample
    logits: Tensor
    rounding: float
    features: dict[str, Tensor]  # by encoder


def _picture(assembly: Assembly) -> PIL.Image.Image:
    is_bounded = own_processor(assembly) and any(encoder.max_tokens for encoder in assembly.recipe.encoders.values())
    size = LARGE_PICTURE if is_bounded else SMALL_PICTURE
    return PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))


def _probe_reference(assembly: Assembly, kind: str) -> str | None:
    """An image or a clip of noise, as a data URI."""
    if kind == AUDIO:
        return reference_of({"array": np.random.default_rng(0).uniform(-1, 1, 4000).tolist(), "sampling_rate": 8000})
    file = io.BytesIO()
    _picture(assembly).save(file, "PNG")
    return data_uri(file.getvalue())


@torch.no_grad()
def check_export(run: Run, form: Form, folder: Path, depth: int, in_parts: bool, is_adapter: bool) -> Checked:
    """`depth` is that of the exported LLM. `run` may have fewer layers."""
    if is_adapter:
        run = _unquantized(run)
    assembly = run.assembly
    kinds = set() if in_parts else {tower.encoder.modality for tower in assembly.towers.values()}
    media = [Media(_probe_reference(assembly, kind), kind) for kind in sorted(kinds, reverse=True)]
    expected = _run_outputs(run, media, form.dtypes(), in_parts)
    gc.collect()  # so that one model is in memory at a time

    layers = assembly.llm.depth if assembly.llm.depth < depth else None
    loader = AutoModelForImageTextToText if media else AutoModelForCausalLM
    model_folder = folder / LLM if in_parts else folder
    if is_adapter:
        model = _load_adapter(loader, assembly.llm.source.weights_folder, folder, layers)
    else:
        model = _reload(loader, model_folder, layers, form)
    checks = [(type(model).__name__, _logits_difference(run, model, model_folder, media, expected))]
    for name, features in expected.features.items():
        encoder = assembly.towers[name].encoder
        checks.append(_check_encoder(encoder, folder / name / "encoder", _picture(assembly), features))
    classes, differences = zip(*checks, strict=True)
    return Checked(classes, float(np.max(differences)), expected.rounding)


def _unquantized(run: Run) -> Run:
    """The run's adapters on the base as it is published, which is how the check has PEFT load them."""
    recipe = run.assembly.recipe
    plain = copy.copy(run)
    plain.assembly = replace(run.assembly, recipe=replace(recipe, llm=replace(recipe.llm, quantize="none")))
    return plain


def _run_outputs(
    run: Run, media: list[Media], dtypes: Mapping[WeightName, torch.dtype], with_features: bool
) -> _Expected:
    sample = run.builder.sample(Conversation((Turn("user", (*media, QUESTION)),)), Path(), prompt=True)
    narrow_dtypes = {weight: dtype for weight, dtype in dtypes.items() if dtype.itemsize < torch.float32.itemsize}
    features = {}
    with run.loaded() as model:
        logits = as_trained = model.logits(sample)
        if narrow_dtypes:
            _round_weights(model, narrow_dtypes)
            logits = model.logits(sample)
        for name, tower in run.assembly.towers.items():
            if with_features and isinstance(tower.encoder, VisionBlueprint):
                pixels = torch.as_tensor(tower.encoder.preprocessor.squares([_picture(run.assembly)]))
                features[name] = model.rank.parts[f"{name}.encoder"].network(pixels)
    rounding = _difference(logits, as_trained) if narrow_dtypes else 0.0
    return _Expected(sample, logits, rounding, features)


def _round_weights(model: Model, dtypes: Mapping[WeightName, torch.dtype]) -> None:
    """Rounds these weights of the loaded run. One that has an adapter takes it in first, as it does in an export."""
    for part_name, spec in model.rank.job.assembly.parts().items():
        network = model.rank.parts[part_name].network
        unpack_weights(network, torch.float32)

        def dtype_of(name: str) -> torch.dtype | None:
            return dtypes.get(WeightName(part_name, spec.blueprint.stable_name(name)))  # noqa: B023

        for path, layer in network.named_modules():
            if not isinstance(layer, Linear) or layer.lora_a is None or layer.lora_b is None:
                continue
            if dtype_of(f"{path}.weight"):
                merged = with_adapter(layer.weight, layer.lora_a, layer.lora_b, layer.lora_scale, layer.transposed)
                layer.weight.copy_(merged)
                layer.lora_b.zero_()
        for path, experts in routed_experts(network).items():
            for name in experts.weight_names:
                if spec.lora and experts.has_adapters and dtype_of(f"{path}.{name}"):
                    _merge_into_experts(experts, name, spec.lora)
        for name, weight in network.named_weights():
            if (dtype := dtype_of(name)) and weight.is_floating_point():
                weight.copy_(weight.to(dtype))


def _merge_into_experts(experts: Experts, name: str, lora: Lora) -> None:
    weight = experts.get_parameter(name)
    a, b, _ = experts.adapter(name)
    outputs = len(weight) // experts.count
    weight.copy_(with_expert_adapters(weight, whole(weight.shape), a.__getitem__, b.__getitem__, lora, outputs))
    b.zero_()


def _logits_difference(run: Run, model: Any, folder: Path, media: list[Media], expected: _Expected) -> float:
    if media:
        reader = AutoProcessor.from_pretrained(folder, **_image_backend(run.assembly))
    else:
        reader = load_tokenizer(folder, str(folder))

    picture = _picture(run.assembly)
    parts = [{"type": item.kind, item.kind: picture if item.kind == IMAGE else item.reference} for item in media]
    inputs = reader.apply_chat_template(
        [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    if inputs["input_ids"][0].tolist() != _ids_with_features(run, expected.sample, reader):
        raise ExportDiffers(f"{run.folder}: the exported tokenizer gives other tokens than training had")
    if not own_processor(run.assembly):  # a tokenizer's own mean something else than a published processor's
        inputs.pop("token_type_ids", None)
    try:
        logits = model(**inputs, use_cache=False).logits[0, :, : expected.logits.shape[1]]
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ExportDiffers(f"{type(model).__name__} cannot run this model: {first_line(error)}") from None
    return _difference(logits, expected.logits)


def _ids_with_features(run: Run, sample: Sample, reader: Any) -> list[int]:
    """The sample's ids as a processor gives them, which has a token of its own where Motley leaves room."""
    if encoder := run.assembly.inline_encoder:
        return model_inputs(sample.ids, sample.items, encoder)["input_ids"][0].tolist()
    ids = list(sample.ids)
    for item in sample.items:
        feature_id = reader.tokenizer.convert_tokens_to_ids(run.builder.chat.media_tokens[item.kind].repeated)
        ids[item.position : item.position + item.rows] = [feature_id] * item.rows
    return ids


def _image_backend(assembly: Assembly) -> dict[str, str]:
    """The option that has a processor resize with the library that the run used. A published one has its default."""
    for tower in assembly.towers.values():
        if isinstance(tower.encoder, ImageBlueprint) and tower.encoder.processor is None:
            return {"backend": tower.encoder.preprocessor.backend}
    return {}


def _check_encoder(
    blueprint: EncoderBlueprint, folder: Path, picture: PIL.Image.Image, expected: Tensor
) -> tuple[str, float]:
    assert isinstance(blueprint, VisionBlueprint)
    model = _reload(AutoModel, folder)
    pixels = blueprint.preprocessor.image_processor(picture, return_tensors="pt")["pixel_values"]
    states = model(pixel_values=pixels, output_hidden_states=True).hidden_states
    features = torch.cat([states[tap][0, blueprint.dropped_tokens :] for tap in blueprint.feature_layers], dim=1)
    return type(model).__name__, _difference(features, expected)


def check_exportable(assembly: Assembly, chat: Chat) -> None:
    """Before training: writes the LLM's export without its weights, and refuses a model that would not load again.

    A published VLM is written whole.
    """
    source = assembly.llm.source
    if own_processor(assembly):
        describe, loader, trained_config = files.describe_source, source_loader(assembly), source_config(assembly)
    else:
        describe, loader, trained_config = files.describe_language_model, AutoModelForCausalLM, None
    try:
        with tempfile.TemporaryDirectory(prefix="motley-") as scratch:
            folder = Path(scratch)
            describe(folder, assembly, chat, torch.float32)
            tokenizer = load_tokenizer(folder, source.name)
            reloaded = skeleton(loader, AutoConfig.from_pretrained(folder))
        messages = [{"role": "user", "content": QUESTION}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise source.error(f"could not be exported after training: {first_line(error)}") from None
    if ids != chat.encode(Conversation((Turn("user", (QUESTION,)),)), prompt=True).ids:
        raise source.error("could not be exported after training: saving changes what its tokenizer does")
    trained = assembly.llm.build() if trained_config is None else skeleton(loader, trained_config)
    trained_count = sum(weight.numel() for weight in trained.parameters())
    reloaded_count = sum(weight.numel() for weight in reloaded.parameters())
    if trained_count != reloaded_count:
        raise source.error(
            f"could not be exported after training: it has {trained_count:,} weights, but its saved config gives "
            f"{type(reloaded).__name__} {reloaded_count:,}"
        )


def _load(loader: Any, folder: Path, layers: int | None) -> tuple[Any, dict[str, Any]]:
    """With `layers`, the language model has only so many, and the others' weights stay on the disk."""
    try:
        is_motley_class = AutoConfig.from_pretrained(folder).model_type == MOTLEY_TYPE
        config = AutoConfig.from_pretrained(folder / LLM if is_motley_class else folder)
        if layers and hasattr(config, "text_config"):
            config.text_config = edited(config.text_config, {"num_hidden_layers": layers}, LLM)
        elif layers:
            config = edited(config, {"num_hidden_layers": layers}, LLM)
        options = {"llm_config" if is_motley_class else "config": config, "dtype": torch.float32}
        return loader.from_pretrained(folder, output_loading_info=True, use_safetensors=True, **options)
    except (AttributeError, RuntimeError, ValueError) as error:
        raise ExportDiffers(f"transformers cannot load this model ({first_line(error)}); try --parts") from None


def _reload(loader: Any, folder: Path, layers: int | None = None, form: Form | None = None) -> Any:
    """The model, if its weights are those of the folder, but for what the form has carried over or left out."""
    model, report = _load(loader, folder, layers)
    later = [key for key in report["unexpected_keys"] if layers and _layer_of(key) >= layers]
    excused = {
        "missing": _names_in_memory(model, form.left_out() if form else ()),
        "unexpected": _names_in_memory(model, form.carried() if form else ()).union(later),
        "mismatched": set(),
    }
    for kind, names in excused.items():
        if keys := sorted(set(report[f"{kind}_keys"]) - names):
            raise ExportDiffers(f"{type(model).__name__} does not fit this model: {kind} weight {keys[0]}; try --parts")
    return model


def _names_in_memory(model: Any, keys: Sequence[str]) -> set[str]:
    if not keys:
        return set()
    conversions = Conversions(model.language_model if model.config.model_type == MOTLEY_TYPE else model)
    return {name for key in keys for name in (key, *conversions.loading(key).names)}


def _load_adapter(loader: Any, base: Path, folder: Path, layers: int | None) -> Any:
    from peft import PeftModel  # slow to import

    model, _ = _load(loader, base, layers)
    try:
        with warnings.catch_warnings():
            if layers:
                warnings.simplefilter("ignore")  # of the adapter's modules in the other layers
            return PeftModel.from_pretrained(model, folder, torch_device="cpu").eval()
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ExportDiffers(f"--adapter: PEFT cannot load this one ({first_line(error)}); export it whole") from None


def _layer_of(key: str) -> int:
    return next((int(word) for word in key.split(".") if word.isdigit()), -1)


def _difference(got: Tensor, expected: Tensor) -> float:
    return ((got - expected).abs().max() / expected.abs().max()).item()
