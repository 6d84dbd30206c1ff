"""Reading an export's encoders and projectors back, and saving them again."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor, nn

from motley.exports.hf_classes.config import MotleyConfig
from motley.exports.weights import INDEX, standalone_bundles, write_weights
from motley.models.blueprint import Blueprint, Network, from_file, whole
from motley.models.connectors.projector import ProjectorBlueprint
from motley.models.encoders import encoder_blueprint
from motley.models.encoders.layered import LayeredBlueprint
from motley.models.encoders.vision import ImageBlueprint
from motley.models.source import Source
from motley.models.tower import Tower
from motley.recipe import Encoder

HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")


def local_folder(name: str | os.PathLike[str], options: dict[str, Any]) -> Path:
    """Takes what concerns the download out of `options`."""
    hub = {option: options.pop(option) for option in HUB_OPTIONS if option in options}
    inner = options.pop("subfolder", None) or ""
    return Path(name if Path(name).is_dir() else snapshot_download(os.fspath(name), **hub), inner).absolute()


def towers_in(folder: Path, config: MotleyConfig) -> dict[str, Tower]:
    towers = {}
    for entry in map(dict, config.encoders):
        name = entry.pop("name")
        encoder_source = Source.find(name, str(folder / name / "encoder"), None)
        projector_source = Source.find(name, str(folder / name / "projector"), None)
        encoder = encoder_blueprint(encoder_source, Encoder(**entry), entry["modality"])
        shape = json.loads((projector_source.folder / "config.json").read_bytes())
        if isinstance(encoder, LayeredBlueprint):
            encoder.select_feature_layers(shape.pop("hidden_states"))
        if isinstance(encoder, ImageBlueprint):
            encoder.dropped_tokens = shape.pop("dropped_tokens")
            if shape.pop("resizing", "pil") == "torchvision":  # an export of 0.1.0 does not say
                encoder.preprocessor.use_torchvision()
        encoder.fit(shape["merge"])
        towers[name] = Tower(encoder, ProjectorBlueprint(**shape, source=projector_source))
    return towers


def loaded(blueprint: Blueprint, source: Source | None, dtype: torch.dtype) -> Network:
    """The network with the weights of an export's folder."""
    assert source is not None
    network = blueprint.build()
    values = {}
    for name, placeholder in network.named_weights():
        shape = tuple(placeholder.shape)
        fill = from_file(source, source.tensors, blueprint.stored(blueprint.stable_name(name), shape), shape)
        values[name] = fill(whole(shape)).to(dtype if isinstance(placeholder, nn.Parameter) else placeholder.dtype)
    network.load_state_dict(values, assign=True)
    return network


def read_descriptions(folder: Path, config: MotleyConfig) -> dict[Path, bytes]:
    """The towers' configs and processors, by their paths within the export."""
    files = (file for encoder in config.encoders for file in (folder / encoder["name"]).glob("*/*config.json"))
    return {file.relative_to(folder): file.read_bytes() for file in files}


def write_descriptions(folder: Path, descriptions: Mapping[Path, bytes]) -> None:
    for path, content in descriptions.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


def save_network(folder: Path, blueprint: Blueprint, weights: Mapping[str, Tensor]) -> None:
    """What `loaded` reads. `weights` is the network's state dict."""
    values = {blueprint.stable_name(name): weight.cpu() for name, weight in weights.items()}
    shapes = {name: tuple(value.shape) for name, value in values.items()}
    for stale in (*folder.glob("model*.safetensors"), folder / INDEX):
        stale.unlink(missing_ok=True)
    write_weights(
        folder, standalone_bundles(folder.name, blueprint, shapes, lambda name: values[name].__getitem__, None)
    )


def refuse_upload(options: Mapping[str, Any]) -> None:
    if options.get("push_to_hub"):
        raise ValueError("push_to_hub is not supported for Motley's class; save it, and upload the folder")
