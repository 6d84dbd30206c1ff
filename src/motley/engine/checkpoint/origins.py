"""Frozen weights are not copied into checkpoints, so the files that hold them are identified by their hash.

A part's origin is the model that its pretrained weights are read from: a name, a revision, and that hash.
"""

import hashlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from motley import durable
from motley.data.index.cache import cache_folder
from motley.data.media.locations import stamp
from motley.engine.checkpoint.format import Origin
from motley.engine.checkpoint.pieces import THREADS
from motley.models.assembly import Assembly
from motley.models.part_spec import PartSpec
from motley.models.source import Source

SHA256_DIGITS = 64


def frozen_origins(assembly: Assembly) -> dict[str, Origin]:
    """The origin of each part that is frozen or has LoRA, whose pretrained weights a checkpoint therefore lacks."""
    return origins(assembly, [name for name, spec in assembly.parts().items() if spec.train != "full"])


def origins(assembly: Assembly, parts: Collection[str]) -> dict[str, Origin]:
    """The origin of each of these parts, leaving out those that read no weight from a model's files."""
    cache = cache_folder(assembly.recipe.data)
    by_part = {}
    for name, spec in assembly.parts().items():
        if name in parts and _reads_files(spec):
            source: Source = getattr(spec.blueprint, "source")  # noqa: B009
            by_part[name] = Origin(source.name, source.revision, _weights_digest(source, cache))
    return by_part


def changed_origins(before: Mapping[str, Origin], now: Mapping[str, Origin]) -> dict[str, tuple[Origin, Origin]]:
    """The old and the new origin of each part whose files have another hash now."""
    return {part: (old, now[part]) for part, old in before.items() if part in now and now[part].sha256 != old.sha256}


def _reads_files(spec: PartSpec) -> bool:
    for name, weight in spec.skeleton().named_parameters():
        _, is_pretrained = spec.initial(spec.blueprint.stable_name(name), tuple(weight.shape))
        if is_pretrained:
            return True
    return False


def _weights_digest(source: Source, cache: Path) -> str:
    """The SHA-256 of a model's one weight file, or of its several files' digests."""
    files = sorted({tensor.file for tensor in source.tensors.values()})
    with ThreadPoolExecutor(THREADS) as pool:
        digests = list(pool.map(partial(_file_digest, cache=cache), files))
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _file_digest(file: Path, cache: Path) -> str:
    """A file's SHA-256. Hashing a large model is slow, so `cache` remembers it until the file is touched."""
    key = repr((str(file.resolve()), stamp(file)))
    cached = cache / f"{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:32]}.sha256"
    with suppress(OSError):
        digest = cached.read_text()
        if len(digest) == SHA256_DIGITS:  # another process may be half-way through writing it
            return digest
    digest = durable.sha256_of(file)
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        cached.write_text(digest)
    return digest
