"""What a run writes down about its steps: metrics, the experts' load and timelines. The first rank does the writing."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from motley import durable
from motley.engine.job import Job
from motley.engine.logging.metrics import EXPERTS, TRACES, MetricsLog
from motley.engine.runtime.world import World
from motley.planner.cost.anatomy import Anatomy
from motley.planner.cost.calibration import matmul_tflops
from motley.planner.flops import Flops
from motley.planner.hardware import card_preset, read_hardware
from motley.schedule.timeline import trace_text

TRACED_UNASKED = (5, 64)  # this step, or the last of a shorter run, of a job with at most so many ranks
EXPERTS_EVERY = 50  # steps


class Journal:
    def __init__(self, job: Job, world: World, run: Path, done: int, steps: int) -> None:
        assert job.train is not None
        self.job, self.index, self.world, self.run, self.steps = job, job.train, world, run, steps
        settings, (usual, most_ranks) = job.recipe.train, TRACED_UNASKED
        unasked = (min(usual, steps),) if job.topology.world <= most_ranks else ()
        self.traced = unasked if settings.trace_steps is None else settings.trace_steps
        self.log = None
        self._unwritten: list[tuple[dict[str, Any], np.ndarray]] = []
        self._writing = threading.Lock()
        if world.rank == 0:
            self.flops, self.tflops = Flops(Anatomy(job.assembly)), _sustained_tflops(job, world)
            for file in (run / TRACES).glob("step-*.json"):
                if file.name > _trace_name(done):  # that step is about to run again
                    file.unlink()
            self.log = MetricsLog(run, done, job.recipe, self.index.skipped())

    @contextmanager
    def timing(self, step: int) -> Iterator[None]:
        """All ranks run each step in this."""
        if step not in self.traced:
            yield
            return
        with self.world.stopwatch.tracing() as spans:
            yield
        if everyones := self.world.gather_on_first(spans):
            (self.run / TRACES).mkdir(exist_ok=True)
            text = trace_text(everyones, self.job.topology, f"Step {step}, measured")
            durable.replace(self.run / TRACES / _trace_name(step), text)

    def rates(self, samples: np.ndarray, tokens: int, seconds: float) -> dict[str, float]:
        if not self.log:
            return {}
        tflops = self.flops(self.index.sizes(samples)) / seconds / self.job.topology.world / 1e12
        return {"tokens_per_s": tokens / seconds, "model_tflops": tflops, "utilisation": tflops / self.tflops}

    def record(self, metrics: dict[str, Any], expert_tokens: np.ndarray) -> None:
        """A finished step. Its evaluation may still add to `metrics`, until `flush` writes them."""
        self._unwritten.append((metrics, expert_tokens))

    def flush(self) -> None:
        """A thread that saves after a failure may call this too."""
        with self._writing:
            while self._unwritten:
                self._write(*self._unwritten.pop(0))

    def _write(self, metrics: dict[str, Any], expert_tokens: np.ndarray) -> None:
        if not self.log:
            return
        self.log.write(metrics)
        if expert_tokens.any() and ((step := metrics["step"]) % EXPERTS_EVERY == 1 or step == self.steps):
            layers = dict(zip(self.job.assembly.llm.routed_layers(), expert_tokens.astype(int).tolist(), strict=True))
            durable.replace(self.run / EXPERTS, json.dumps({"step": step, "tokens": layers}))

    def close(self) -> None:
        if self.log:
            self.log.close()


def _trace_name(step: int) -> str:
    return f"step-{step:08}.json"


def _sustained_tflops(job: Job, world: World) -> float:
    """The hardware's, or for a device without a preset a quick measurement."""
    gpu = world.device.type == "cuda"
    if name := job.recipe.train.hardware or (gpu and card_preset()):
        return read_hardware(name).tflops(world.dtype.itemsize)
    return matmul_tflops(world.device, world.dtype, 0.5 if gpu else 0.01)
