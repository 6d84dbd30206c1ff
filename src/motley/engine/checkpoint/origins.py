"""Frozen weights are not copied into checkpoints, so the files that hold them are identified by their hash."""

import hashlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from motley import durable
from motley.data.index.indexer import cache_folder
from motley.data.media.locations import stamp
from motley.engine.checkpoint.format import THREADS, Origin
from motley.models.assembly import Assembly, PartSpec
from motley.models.source import Source


def frozen_origins(assembly: Assembly) -> dict[str, Origin]:
    """By part, for those whose checkpoints lack some pretrained weights."""
    return origins(assembly, [name for name, spec in assembly.parts().items() if spec.train != "full"])


def origins(assembly: Assembly, parts: Collection[str]) -> dict[str, Origin]:
    """Of those among these parts that start from a model's files."""
    found, digest = {}, partial(_digest, cache_folder(assembly.recipe.data))
    for name, spec in assembly.parts().items():
        if name in parts and _reads_files(spec):
            source: Source = getattr(spec.blueprint, "source")  # noqa: B009
            with ThreadPoolExecutor(THREADS) as pool:
                digests = list(pool.map(digest, sorted({tensor.file for tensor in source.tensors.values()})))
            joint = digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
            found[name] = Origin(source.name, source.revision, joint)
    return found


def changed_origins(before: Mapping[str, Origin], now: Mapping[str, Origin]) -> dict[str, tuple[Origin, Origin]]:
    return {part: (old, now[part]) for part, old in before.items() if now.get(part, old).sha256 != old.sha256}


def _reads_files(spec: PartSpec) -> bool:
    weights = spec.skeleton().named_parameters()
    return any(spec.initial(spec.blueprint.stable_name(name), tuple(weight.shape))[1] for name, weight in weights)


def _digest(cache: Path, file: Path) -> str:
    """Remembered until the file is touched."""
    key = repr((str(file.resolve()), stamp(file)))
    note = cache / f"{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:32]}.sha256"
    with suppress(OSError):
        if len(known := note.read_text()) == 64:
            return known
    digest = durable.sha256_of(file)
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest
