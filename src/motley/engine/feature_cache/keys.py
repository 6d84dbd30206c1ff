"""Digests of all that decides a frozen encoder's features: one for the encoder, and one for each image or clip."""

import hashlib
import inspect
import io
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor

from motley.data.conversation import AUDIO, IMAGE
from motley.data.media import audio, images
from motley.data.media.locations import opened
from motley.data.problems import BadSample
from motley.data.sample import Item
from motley.durable import sha256_of
from motley.engine.input.items import read_item
from motley.engine.model.part import LOADING_THREADS, Saved
from motley.engine.runtime.world import World
from motley.models import encoders
from motley.models.assembly import Assembly, PartSpec
from motley.models.blueprint import Network, whole
from motley.models.encoders.pixels import PROCESSOR_FILES
from motley.models.encoders.protocol import EncoderBlueprint

FORMAT = 1
# An encoder's settings that its features don't depend on, or only through the weights and files that are hashed.
IGNORED = {"model", "revision", "init", "modality", "train", "lr", "lora", "projector"}
IGNORED |= {"layout", "recompute", "prefetch", "cache"}
LIBRARIES = {IMAGE: ("transformers", "pillow"), AUDIO: ("transformers", "soundfile", "soxr")}
FRAME_BYTES, HEADER_BYTES = 8, 2**16  # a file with more than this for its clip holds much else


def encoder_key(assembly: Assembly, name: str, saved: Saved, world: World) -> str:
    """All ranks call this, and share the reading of the weights."""
    spec, tower, settings = assembly.parts()[f"{name}.encoder"], assembly.towers[name], assembly.recipe.encoders[name]
    network, folder = spec.skeleton(), tower.encoder.source.folder
    files = [folder / own for own in ("config.json", *PROCESSOR_FILES)]
    described = {
        "format": FORMAT,
        "dtype": str(world.dtype),
        "settings": {key: value for key, value in asdict(settings).items() if key not in IGNORED and value is not None},
        "merge": tower.projector.merge if settings.max_tokens else None,  # it decides how many patches those are
        "files": {file.name: sha256_of(file) for file in files if file.exists()},
        "code": sorted(map(sha256_of, set(_code(tower.encoder, network)))),
        "libraries": [version(library) for library in LIBRARIES[tower.encoder.modality]],
    }
    shares = world.gather((described, _weights(spec, network, saved, world)))
    weights = sorted(pair for _, share in shares for pair in share)
    return hashlib.sha256(json.dumps([shares[0][0], weights], default=repr).encode()).hexdigest()[:32]


def _code(encoder: EncoderBlueprint, network: Network) -> Iterator[Path]:
    """The files that decode and encode, with those of an encoder that a user has registered."""
    yield from Path(encoders.__file__).parent.glob("*.py")
    for owner in (audio, images, type(encoder), type(network)):
        with suppress(TypeError, OSError):  # a class from a notebook has no file
            if (file := Path(inspect.getfile(owner))).is_file():
                yield file


def _weights(spec: PartSpec, network: Network, saved: Saved, world: World) -> list[tuple[str, str]]:
    """This rank's share of the digests. They are of whole weights, with the values that `Part` gives its pieces."""
    blueprint, parameters, states = spec.blueprint, dict(network.named_parameters()), network.states()
    named = [*parameters.items(), *network.named_buffers()]
    tensors = {blueprint.stable_name(name): (name, tensor) for name, tensor in named}

    def digest(stable: str) -> tuple[str, str]:
        name, tensor = tensors[stable]
        shape, stored = tuple(tensor.shape), saved(f"{spec.name}.{stable}")
        if name in parameters:
            tensor = (stored or spec.initial(stable, shape)[0])(whole(shape)).to(world.dtype)
        elif name in states and (fill := stored or blueprint.pretrained(stable, shape)):
            tensor = fill(whole(shape)).to(tensor.dtype)
        return f"{stable} {shape}", hashlib.sha256(as_bytes(tensor)).hexdigest()

    used = sorted(stable for stable in tensors if not blueprint.unused(stable))
    with ThreadPoolExecutor(max(min(LOADING_THREADS, world.cores), 1)) as pool:
        return list(pool.map(digest, used[world.rank :: world.everyone.size]))


def as_bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def item_key(item: Item, encoder: EncoderBlueprint) -> str | None:
    """From its content, wherever that lies. None if it cannot be read."""
    try:
        with opened(item.location) as file:
            if item.kind == AUDIO and file.seek(0, io.SEEK_END) > FRAME_BYTES * item.width + HEADER_BYTES:
                content = "samples", hashlib.sha256(read_item(item, encoder)).hexdigest()
            else:
                file.seek(0)
                content = "file", hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    except (OSError, ValueError, BadSample):
        return None
    sizes = (item.start, item.width, item.height, *encoder.patches(item.width, item.height))
    return hashlib.sha256(json.dumps([content, *map(int, sizes)]).encode()).hexdigest()[:32]
