"""The feature caches of a job: opening them, counting their hits, and telling of a disk that takes no more."""

from collections.abc import Sequence
from pathlib import Path

from motley.engine.checkpoint.retention import checkpoint_bytes
from motley.engine.feature_cache.cache import FeatureCache
from motley.engine.feature_cache.writer import Reserve
from motley.engine.input.collate import StepInputs
from motley.engine.job import Job
from motley.engine.logging.reporter import Reporter
from motley.engine.model.part import Saved
from motley.engine.runtime.world import World
from motley.recipe.schema import key_of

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
