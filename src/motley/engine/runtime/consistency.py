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
    """All ranks call this. It names the first rank that differs from rank 0, and the first thing in which it does."""
    if world.everyone.size == 1:
        return
    summary = {
        LAYOUT: repr(job.setup().settings()),
        **dict(_settings(as_plain(job.recipe))),
        "models": descriptions_digest(job.assembly),
        "samples": _samples_digest(job.train),
        "held-out samples": _samples_digest(job.eval),
    }
    # Short digests travel first, so that a large job gathers whole summaries only after a mismatch, and only two.
    digests = world.gather(hashlib.sha256(repr(summary).encode()).digest()[:8])
    odd_rank = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if odd_rank is None:
        return
    summaries = world.gather(summary if world.rank in (0, odd_rank) else {})
    raise MotleyError(f"rank {odd_rank} has {_first_mismatch(summaries[0], summaries[odd_rank])}")


def _first_mismatch(first: dict[str, str], other: dict[str, str]) -> str:
    key = next(key for key in first | other if first.get(key) != other.get(key))
    if key in MISMATCHES:
        return MISMATCHES[key]
    values = f"{other.get(key, 'not set')}, but rank 0 has {first.get(key, 'not set')}"
    return f"{key}: {values}. Give all machines one recipe"


def _settings(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """A recipe's dotted keys and their values. Machines may keep the same files in different places."""
    for name, value in sorted(values.items()):
        key = f"{prefix}{name}"
        if isinstance(value, list):
            value = {str(position): entry for position, entry in enumerate(value)}
        if isinstance(value, dict):
            yield from _settings(value, f"{key}.")
        elif key not in BY_MACHINE:
            is_path = isinstance(value, str) and os.path.isabs(value)
            yield key, "a path" if is_path else str(value)


def _samples_digest(index: Index | None) -> str:
    """A hash of the samples' tokens, their media's sizes, and some of those media's bytes."""
    if index is None:
        return ""
    return hashlib.sha256(Fingerprint.of(index).to_bytes()).hexdigest()
