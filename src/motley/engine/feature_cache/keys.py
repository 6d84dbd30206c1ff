"""Digests of all that decides a frozen encoder's features: one for the encoder, and one for each item."""

import hashlib
import inspect
import io
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from motley.data.media.locations import file_of, frame_list_of, opened, stamp
from motley.data.media.modality import AUDIO, IMAGE, VIDEO
from motley.data.problems import BadSample
from motley.data.sample import Item
from motley.durable import sha256_of
from motley.engine.input.items import read_lazily
from motley.engine.model.loading import LOADING_THREADS, Saved
from motley.engine.runtime.world import World
from motley.models.assembly import Assembly
from motley.models.blueprint import Network, whole
from motley.models.encoders.layered import LayeredBlueprint
from motley.models.encoders.pixels import PROCESSOR_FILES
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.encoders.vision import ImageBlueprint
from motley.models.part_spec import PartSpec
from motley.version import VERSION

FORMAT = 1  # of the entries on disk
# Raise a modality's version whenever Motley gives an encoder other values for the same file: by a change to decoding
# (`data/media/`), or to the preprocessing that encoders share (`models/encoders/`). Its features are then made again.
MEDIA_VERSIONS = {IMAGE: 1, AUDIO: 1}
LIBRARIES = {IMAGE: ("transformers", "pillow", "torchvision", "av"), AUDIO: ("transformers", "soundfile", "soxr")}
# An encoder's settings that its features don't depend on, or only through the weights and files that are hashed.
IGNORED_SETTINGS = {
    "model", "revision", "init", "modality", "train", "lr", "lora", "projector",
    "layout", "recompute", "prefetch", "cache",
}  # fmt: skip
VIDEO_PROCESSOR = "video_preprocessor_config.json"
KEY_DIGITS = 32
# A file that is larger than this for each frame of a clip, and this for a header, holds much besides that clip.
FRAME_BYTES = 8
HEADER_BYTES = 2**16
REMEMBERED_VIDEOS = 2**16  # whose hashes a worker keeps


def encoder_key(assembly: Assembly, name: str, saved: Saved, world: World) -> str:
    """The name of the folder for this encoder's features. All ranks call this, and share the reading of the weights."""
    spec = assembly.parts()[f"{name}.encoder"]
    network = spec.skeleton()
    description = _description(assembly, name, network, world.dtype)
    shares = world.gather((description, _weight_digests(spec, network, saved, world)))
    description, _ = shares[0]  # the first rank's, so that all use one folder even if their libraries differ
    weights = sorted(digest for _, digests in shares for digest in digests)
    return _key([description, weights])


def _description(assembly: Assembly, name: str, network: Network, dtype: torch.dtype) -> dict[str, Any]:
    """All that an encoder's features depend on, apart from its weights and the item."""
    tower = assembly.towers[name]
    encoder = tower.encoder
    settings = assembly.recipe.encoders[name]
    files = [encoder.source.folder / file_name for file_name in ("config.json", VIDEO_PROCESSOR, *PROCESSOR_FILES)]
    return {
        "format": FORMAT,
        "dtype": str(dtype),
        "settings": {
            key: value for key, value in asdict(settings).items() if key not in IGNORED_SETTINGS and value is not None
        },
        "merge": tower.projector.merge if settings.max_tokens else None,  # it decides how many patches those are
        "files": {file.name: sha256_of(file) for file in files if file.exists()},
        "code": encoder.code_version() or _users_code(encoder, network),
        "resizing": encoder.preprocessor.backend if isinstance(encoder, ImageBlueprint) else None,
        "media": MEDIA_VERSIONS[encoder.modality],
        "libraries": [version(library) for library in LIBRARIES[encoder.modality]],
    }


def _users_code(encoder: EncoderBlueprint, network: Network) -> dict[str, Any]:
    """What stands for a version in an encoder that a user has registered: above all, the hash of its source.

    It may build on any of Motley's code, for which Motley's release stands.
    """
    definitions: list[Any] = [type(encoder), type(network)]
    family = {}
    if isinstance(encoder, LayeredBlueprint):  # a user's family may run on built-in classes
        for field, value in vars(encoder.family).items():
            if callable(value):
                definitions.append(value)
                value = getattr(value, "__qualname__", None)  # its `repr` holds an address
            family[field] = value
    return {"motley": VERSION, "sources": sorted(map(sha256_of, _users_files(definitions))), "family": family}


def _users_files(definitions: Iterable[Any]) -> set[Path]:
    """The source files of those classes and functions that are not Motley's."""
    files = set()
    for definition in definitions:
        if getattr(definition, "__module__", "").startswith("motley."):
            continue
        try:
            file = Path(inspect.getfile(definition))
        except (TypeError, OSError):  # a class from a notebook has no file
            continue
        if file.is_file():
            files.add(file)
    return files


def _weight_digests(spec: PartSpec, network: Network, saved: Saved, world: World) -> list[tuple[str, str]]:
    """This rank's share of the digests. They are of whole weights, with the values that `Part` gives its pieces."""
    blueprint = spec.blueprint
    parameters = dict(network.named_parameters())
    states = network.states()
    tensors = parameters | dict(network.named_buffers())
    names = {blueprint.stable_name(name): name for name in tensors}

    def digest(stable_name: str) -> tuple[str, str]:
        name = names[stable_name]
        tensor = tensors[name]  # a buffer that no file holds keeps the values that the network was built with
        shape = tuple(tensor.shape)
        fill = saved(f"{spec.name}.{stable_name}")
        if name in parameters:
            if fill is None:
                fill, _ = spec.initial(stable_name, shape)
            tensor = fill(whole(shape)).to(world.dtype)
        elif name in states:
            fill = fill or blueprint.pretrained(stable_name, shape)
            if fill:
                tensor = fill(whole(shape)).to(tensor.dtype)
        return f"{stable_name} {shape}", hashlib.sha256(as_bytes(tensor)).hexdigest()

    used = sorted(stable_name for stable_name in names if not blueprint.unused(stable_name))
    threads = max(min(LOADING_THREADS, world.cores), 1)
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(digest, used[world.rank :: world.everyone.size]))


def as_bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def item_key(item: Item, encoder: EncoderBlueprint) -> str | None:
    """The name of an item's entry. It follows from the content, wherever that lies. None if unreadable."""
    try:
        content = _content_digest(item, encoder)
    except (OSError, ValueError, BadSample):
        return None
    sizes = [int(size) for size in (item.start, item.width, item.height, *item.patches, item.piece, *item.frames)]
    return _key([content, *sizes])


def _content_digest(item: Item, encoder: EncoderBlueprint) -> tuple[str, str]:
    """The hash of the item's file; or of a clip's samples, where hashing the whole recording would cost far more."""
    if item.kind == VIDEO:
        return _video_digest(item)
    with opened(item.location) as file:
        if item.kind == AUDIO:
            frames = item.width
            if file.seek(0, io.SEEK_END) > FRAME_BYTES * frames + HEADER_BYTES:
                return "samples", hashlib.sha256(read_lazily([item], encoder)[0]).hexdigest()
        file.seek(0)
        return "file", _hash_of(file)


def _video_digest(item: Item) -> tuple[str, str]:
    """The hashes of the item's own frames in a list; or that of its file, which is made once for all its items."""
    if frames := frame_list_of(item.location):
        return "frames", " ".join(_file_hash(frames.images[item.start + number]) for number in item.frames)
    if item.location.startswith("data:"):
        return "video", _data_uri_hash(item.location)
    return "video", _remembered_hash(item.location, stamp(file_of(item.location)))


@lru_cache(maxsize=REMEMBERED_VIDEOS)
def _remembered_hash(location: str, _stamp: str) -> str:
    return _file_hash(location)


@lru_cache(maxsize=1)  # it holds the whole video
def _data_uri_hash(location: str) -> str:
    return _file_hash(location)


def _file_hash(location: str) -> str:
    with opened(location) as file:
        return _hash_of(file)


def _hash_of(file: BinaryIO) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def _key(values: list[Any]) -> str:
    return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()[:KEY_DIGITS]
