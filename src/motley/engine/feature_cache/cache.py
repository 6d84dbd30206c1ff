"""A frozen encoder's cache during a step: the workers have read the hits, and the encoder runs on the rest.

Each rank's workers look at the disk at a moment of their own, so ranks that share an encoder's collectives may have
found different things. They settle that between their hosts, at the encoder's place in the plan.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from motley.engine.checkpoint.retention import checkpoint_bytes
from motley.engine.feature_cache.keys import encoder_key
from motley.engine.feature_cache.store import FeatureStore, FeatureWriter, Reserve, decode_misses
from motley.engine.input.collate import StepInputs
from motley.engine.input.items import HostItems, Lookup, decode_items
from motley.engine.job import Job
from motley.engine.logging.reporter import Reporter
from motley.engine.model.part import Saved
from motley.engine.runtime.world import World
from motley.kernels.documents import to_device
from motley.parallel.groups import Group
from motley.recipe.schema import key_of


class FeatureCache:
    def __init__(self, job: Job, name: str, saved: Saved, reserve: Reserve, fewest_items: int, world: World) -> None:
        """Every rank makes one, also a rank that has no part of the encoder."""
        settings, grid = job.recipe.encoders[name], job.topology.encoders[name]
        assert settings.cache is not None
        self.encoder, self.fewest_items, self.world = job.assembly.towers[name].encoder, fewest_items, world
        folder = Path(settings.cache) / encoder_key(job.assembly, name, saved, world)
        about = f"Features of {settings.model} in {world.dtype}, first written by {job.recipe.output}"
        self.store = FeatureStore(folder, self.encoder.width * world.dtype.itemsize, about)
        self.writer = FeatureWriter(self.store, reserve, world.device)
        ranks = np.array(grid.ranks).reshape(grid.replicate, grid.shards, grid.tp)
        self.tp = _host_group(ranks.reshape(-1, grid.tp), world)
        self.shards = _host_group(ranks.swapaxes(1, 2).reshape(-1, grid.shards), world)

    def features(self, items: HostItems, run: Callable[[HostItems], Tensor]) -> Tensor:
        """What `run` would give if all items had been decoded."""
        lookup, device, dtype = items.lookup, self.world.device, self.world.dtype
        assert lookup is not None
        self._agree(items, lookup)
        rows, pieces = [math.prod(grid) for grid in items.grids], dict[int, Tensor]()
        if lookup.found:
            found = to_device(lookup.features, device).view(dtype)
            pieces |= zip(lookup.found, found.split([rows[at] for at in lookup.found]), strict=True)

        # Sharded weights are gathered by all who hold them, or by none.
        self.shards.sum_([needed := torch.tensor([len(lookup.missed)])])
        if lookup.missed:
            counts = [rows[at] for at in lookup.missed]
            fresh = run(items)[: sum(counts)]  # without the blank items
            pieces |= zip(lookup.missed, fresh.split(counts), strict=True)
            if self.tp.index == 0:
                self.writer.add([lookup.keys[at] for at in lookup.missed], counts, fresh)
        elif needed:
            run(self._blank)
        if not pieces:
            return torch.zeros((sum(rows), self.encoder.width), dtype=dtype, device=device)
        return torch.cat([pieces[at] for at in range(len(rows))])

    def _agree(self, items: HostItems, lookup: Lookup) -> None:
        """Tensor ranks encode the same items: whatever one of them lacks. It is stored only if all read it alike."""
        if self.tp.size == 1:
            return
        hits = _common(self.tp, [None if at in lookup.missed else key for at, key in enumerate(lookup.keys)])
        if (missed := [at for at, key in enumerate(hits) if key is None]) != lookup.missed:
            lookup.missed = missed
            items.arrays = decode_misses(lookup, self.encoder, self.fewest_items)
        if missed:
            lookup.keys = _common(self.tp, lookup.keys)

    @cached_property
    def _blank(self) -> HostItems:
        return decode_items([], self.encoder, self.fewest_items, {})[0]


def _common(group: Group, keys: list[str | None]) -> list[str | None]:
    """None where the ranks differ."""
    everyones = [keys] * group.size
    dist.all_gather_object(everyones, keys, group.handle)
    return [own[0] if len(set(own)) == 1 else None for own in zip(*everyones, strict=True)]


def _host_group(partition: np.ndarray, world: World) -> Group:
    """As `GroupFactory.group`, but over gloo, so that a host can read the answer without waiting for its device."""
    mine = Group((world.rank,), 0)
    for ranks in partition.tolist() if partition.shape[1] > 1 else ():
        handle = dist.new_group(ranks, world.group_factory().timeout, backend="gloo")
        if world.rank in ranks:
            mine = Group(tuple(ranks), ranks.index(world.rank), handle)
    return mine


RESERVED_CHECKPOINTS = 2  # the next is written before the last is removed
RESERVED_BYTES = 2**28  # beside them, for logs and for what other ranks are writing


class FeatureCaches:
    def __init__(self, job: Job, saved: Saved, fewest_items: int, world: World) -> None:
        """All ranks call this."""
        self.world, self.by_encoder, self._told = world, dict[str, FeatureCache](), set[str]()
        if names := [name for name, settings in job.recipe.encoders.items() if settings.cache and job.caching]:
            checkpoint = checkpoint_bytes(job.assembly)
            reserve = Reserve(Path(job.recipe.output), RESERVED_CHECKPOINTS * checkpoint + RESERVED_BYTES)
            self.by_encoder = {name: FeatureCache(job, name, saved, reserve, fewest_items, world) for name in names}

    def counts(self, step: StepInputs) -> tuple[int, ...]:
        """This rank's hits, misses and problems, for the step's all-reduce. Of tensor ranks, the first counts items."""
        if not self.by_encoder:
            return ()
        counting = [name for name, cache in self.by_encoder.items() if cache.tp.index == 0 and name in step.items]
        lookups = [items.lookup for name in counting for items in step.items[name].values() if items.lookup]
        misses = sum(len(lookup.missed) for lookup in lookups)
        return sum(len(lookup.placed) for lookup in lookups) - misses, misses, len(self._problems())

    def report(self, totals: Sequence[int], reporter: Reporter) -> dict[str, int]:
        """All ranks call this with the sums of their `counts`. Returns the step's metrics."""
        if not totals:
            return {}
        hits, misses, problems = totals
        if problems:
            self._tell(reporter)
        return {"cache_hits": hits, "cache_misses": misses}

    def _tell(self, reporter: Reporter) -> None:
        """All ranks call this once they know that one has a problem. Each encoder's is told once."""
        for name, problem in (pair for problems in self.world.gather(self._problems()) for pair in problems.items()):
            if name not in self._told:
                self._told.add(name)
                reporter.warn(
                    f"{key_of(name)}.cache: cannot write to {self.by_encoder[name].store.folder.parent}: {problem}. "
                    "Training goes on, and encodes what the cache lacks. Name a writable folder with room"
                )

    def finish(self, reporter: Reporter) -> None:
        """All ranks call this. It waits for the last entries to be written."""
        if self.by_encoder:
            for cache in self.by_encoder.values():
                cache.writer.wait()
            self._tell(reporter)

    def _problems(self) -> dict[str, str]:
        problems = {name: cache.writer.problem for name, cache in self.by_encoder.items() if name not in self._told}
        return {name: problem for name, problem in problems.items() if problem}
