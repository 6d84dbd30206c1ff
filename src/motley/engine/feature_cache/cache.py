"""Frozen encoders' caches during a step: the workers have read the hits, and the encoder runs on the rest.

Each rank's workers look at the disk at a moment of their own, so ranks that share an encoder's collectives may have
found different things. They settle that between their hosts, at the encoder's place in the plan.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from motley.data.index.cache import cache_folder
from motley.engine.checkpoint.retention import checkpoint_bytes
from motley.engine.feature_cache.folders import ABOUT_BEGINS, note_use
from motley.engine.feature_cache.keys import encoder_key
from motley.engine.feature_cache.store import FeatureStore, FeatureWriter, Reserve, decode_misses
from motley.engine.input.collate import StepInputs
from motley.engine.input.items import HostItems, Lookup, decode_items
from motley.engine.job import Job
from motley.engine.logging.reporter import Reporter
from motley.engine.model.loading import Saved
from motley.engine.runtime.world import World
from motley.kernels.documents import to_device
from motley.parallel.groups import Group
from motley.recipe.schema import key_of

RESERVED_CHECKPOINTS = 2  # the next is written before the last is removed
RESERVED_BYTES = 2**28  # beside them, for logs and for what other ranks are writing


class FeatureCache:
    """One encoder's cache. Every rank makes one, also a rank that has no part of the encoder."""

    def __init__(self, job: Job, name: str, saved: Saved, reserve: Reserve, fewest_items: int, world: World) -> None:
        self.encoder = job.assembly.towers[name].encoder
        self.fewest_items = fewest_items
        self.world = world

        settings = job.recipe.encoders[name]
        assert settings.cache is not None
        self.store = FeatureStore(
            folder=Path(settings.cache) / encoder_key(job.assembly, name, saved, world),
            row_bytes=self.encoder.width * world.dtype.itemsize,
            about=f"{ABOUT_BEGINS}{settings.model} in {world.dtype}, first written by {job.recipe.output}",
        )
        self.writer = FeatureWriter(self.store, reserve, world.device)
        if world.watchdog.launch_info.local_rank == 0:  # each machine may have disks of its own
            note_use(self.store.folder, cache_folder(job.recipe.data))

        grid = job.topology.encoders[name]
        ranks = np.array(grid.ranks).reshape(grid.replicate, grid.shards, grid.tp)
        self.tp = world.groups.host_group(ranks.reshape(-1, grid.tp))
        self.shards = world.groups.host_group(ranks.swapaxes(1, 2).reshape(-1, grid.shards))

    def features(self, items: HostItems, run: Callable[[HostItems], Tensor]) -> Tensor:
        """All items' features, [features, width]. `run`, the encoder's forward pass, is given only the misses."""
        lookup = items.lookup
        assert lookup is not None
        self._agree_on_misses(items, lookup)
        rows = [math.prod(grid) for grid in items.grids]
        by_item: dict[int, Tensor] = {}
        if lookup.found:
            cached = to_device(lookup.features, self.world.device).view(self.world.dtype)
            found_rows = [rows[position] for position in lookup.found]
            by_item.update(zip(lookup.found, cached.split(found_rows), strict=True))

        # Sharded weights are gathered by all who hold them, or by none.
        misses_of_all_shards = torch.tensor([len(lookup.missed)])
        self.shards.sum_([misses_of_all_shards])
        if lookup.missed:
            missed_rows = [rows[position] for position in lookup.missed]
            encoded = run(items)[: sum(missed_rows)]  # without the blank items
            by_item.update(zip(lookup.missed, encoded.split(missed_rows), strict=True))
            if self.tp.index == 0:
                self.writer.add([lookup.keys[position] for position in lookup.missed], missed_rows, encoded)
        elif misses_of_all_shards:
            run(self._blank_items)

        if not by_item:  # this replica has no items, but its projector still runs
            return torch.zeros((sum(rows), self.encoder.width), dtype=self.world.dtype, device=self.world.device)
        return torch.cat([by_item[position] for position in range(len(rows))])

    def _agree_on_misses(self, items: HostItems, lookup: Lookup) -> None:
        """Tensor ranks encode the same items: whatever one of them lacks. It is stored only if all read it alike."""
        if self.tp.size == 1:
            return
        hit_keys = [None if position in lookup.missed else key for position, key in enumerate(lookup.keys)]
        missed = [position for position, key in enumerate(_common_keys(self.tp, hit_keys)) if key is None]
        if missed != lookup.missed:
            lookup.missed = missed
            items.arrays = decode_misses(lookup, self.encoder, self.fewest_items)
        if missed:
            lookup.keys = _common_keys(self.tp, lookup.keys)

    @cached_property
    def _blank_items(self) -> HostItems:
        items, _ = decode_items([], self.encoder, self.fewest_items, {})
        return items


def _common_keys(group: Group, keys: list[str | None]) -> list[str | None]:
    """Each item's key if all ranks of the group have the same, and None if they differ."""
    by_rank = group.gather(keys)
    return [item_keys[0] if len(set(item_keys)) == 1 else None for item_keys in zip(*by_rank, strict=True)]


class FeatureCaches:
    """All caches of a job: it counts their hits, and warns of a disk that takes no more. All ranks make one."""

    def __init__(self, job: Job, saved: Saved, fewest_items: int, world: World) -> None:
        self.world = world
        self.by_encoder: dict[str, FeatureCache] = {}
        self._warned_of: set[str] = set()
        names = [name for name, settings in job.recipe.encoders.items() if settings.cache]
        if job.caching and names:
            reserved_bytes = RESERVED_CHECKPOINTS * checkpoint_bytes(job.assembly) + RESERVED_BYTES
            reserve = Reserve(Path(job.recipe.output), reserved_bytes)
            for name in names:
                self.by_encoder[name] = FeatureCache(job, name, saved, reserve, fewest_items, world)

    def counts(self, step: StepInputs) -> tuple[int, ...]:
        """This rank's hits, misses and problems, for the step's all-reduce. A job without caches has no counts."""
        if not self.by_encoder:
            return ()
        hits = misses = 0
        for name, cache in self.by_encoder.items():
            if cache.tp.index > 0 or name not in step.items:  # tensor ranks have the same items, so one counts them
                continue
            for items in step.items[name].values():
                if items.lookup:
                    misses += len(items.lookup.missed)
                    hits += len(items.lookup.placed) - len(items.lookup.missed)
        return hits, misses, len(self._new_problems())

    def report(self, totals: Sequence[int], reporter: Reporter) -> dict[str, int]:
        """All ranks call this with the sums of their `counts`. Returns the step's metrics."""
        if not totals:
            return {}
        hits, misses, problems = totals
        if problems:
            self._warn_of_problems(reporter)
        return {"cache_hits": hits, "cache_misses": misses}

    def finish(self, reporter: Reporter) -> None:
        """All ranks call this. It waits for the last entries to be written."""
        if self.by_encoder:
            for cache in self.by_encoder.values():
                cache.writer.wait()
            self._warn_of_problems(reporter)

    def _warn_of_problems(self, reporter: Reporter) -> None:
        """All ranks call this together. Each encoder's cache gets one warning at most."""
        for problems in self.world.gather(self._new_problems()):
            for name, problem in problems.items():
                if name in self._warned_of:
                    continue
                self._warned_of.add(name)
                reporter.warn(
                    f"{key_of(name)}.cache: cannot write to {self.by_encoder[name].store.folder.parent}: {problem}. "
                    "Training goes on, and encodes what the cache lacks. Name a writable folder with room"
                )

    def _new_problems(self) -> dict[str, str]:
        """By encoder, why this rank has stopped writing its features, unless that has been said."""
        return {
            name: cache.writer.problem
            for name, cache in self.by_encoder.items()
            if cache.writer.problem and name not in self._warned_of
        }
