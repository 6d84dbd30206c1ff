"""Under torchrun each rank reads the recipe, the data and the models by itself. They must all have read the same."""

import hashlib
import os
from collections.abc import Iterator
from typing import Any

from motley.data.index.fingerprint import Fingerprint
from motley.data.index.reader import Index
from motley.engine.checkpoint.model_record import descriptions_digest
from motley.engine.job import Job
from motley.engine.runtime.world import World
from motley.errors import MotleyError
from motley.recipe.files import as_plain

BY_MACHINE = ("data.workers", "data.cache")  # keys that may differ
LAYOUT = "layout"
STALE = "A machine may hold a stale copy; give them all the same files"
MISMATCHES = {
    LAYOUT: "another layout than rank 0. Give all machines one recipe, and with layout: auto on unlike GPUs, set "
    "train.hardware",
    "samples": f"other samples in data.train than rank 0. {STALE}",
    "held-out samples": f"other samples in data.eval than rank 0. {STALE}",
    "models": f"another config, tokenizer or processor than rank 0. {STALE}",
}


def check_ranks_alike(job: Job, world: World) -> None:
    """All ranks call this."""
    if world.everyone.size == 1:
        return
    own = {
        LAYOUT: repr(job.setup().settings()),
        **dict(_settings(as_plain(job.recipe))),
        "models": descriptions_digest(job.assembly),
        "samples": _digest(job.train),
        "held-out samples": _digest(job.eval),
    }
    digests = world.gather(hashlib.sha256(repr(own).encode()).digest()[:8])
    odd = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if odd is None:
        return
    everyones = world.gather(own if world.rank in (0, odd) else {})
    first, other = everyones[0], everyones[odd]
    key = next(key for key in {**first, **other} if first.get(key) != other.get(key))
    values = f"{other.get(key, 'not set')}, but rank 0 has {first.get(key, 'not set')}"
    mismatch = MISMATCHES.get(key, f"{key}: {values}. Give all machines one recipe")
    raise MotleyError(f"rank {odd} has {mismatch}")


def _settings(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """By key. Machines may keep the same files in different places, so paths do not count."""
    for name, value in sorted(values.items()):
        key = f"{prefix}{name}"
        if isinstance(value, list):
            value = {str(at): entry for at, entry in enumerate(value)}
        if isinstance(value, dict):
            yield from _settings(value, f"{key}.")
        elif key not in BY_MACHINE:
            yield key, "a path" if isinstance(value, str) and os.path.isabs(value) else str(value)


def _digest(index: Index | None) -> str:
    """Of the samples' tokens, their media's sizes, and some of those media's bytes."""
    if index is None:
        return ""
    return hashlib.sha256(Fingerprint.of(index).to_bytes()).hexdigest()
