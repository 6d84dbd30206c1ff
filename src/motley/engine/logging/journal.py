"""What a run writes down about its steps: metrics, the experts' load and timelines. The first rank does the writing."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from motley import durable
from motley.engine.job import Job
from motley.engine.logging.metrics import EXPERTS, SCORES, TRACES, MetricsLog, step_file_name
from motley.engine.runtime.world import World
from motley.hardware.calibration import matmul_tflops
from motley.hardware.machine import card_preset, read_hardware
from motley.models.flops import ModelFlops
from motley.schedule.timeline import trace_text

# Unless the recipe names steps to trace, a job with at most so many ranks traces this one, or a shorter run's last.
DEFAULT_TRACED_STEP = 5
MOST_RANKS_TRACED = 64
EXPERTS_EVERY = 50  # steps


class Journal:
    """A run's logs and traces. All ranks make one and call it alike."""

    def __init__(self, job: Job, world: World, run: Path, done: int, steps: int) -> None:
        """The run has `done` so many of its `steps`. What an earlier job wrote about later ones is dropped."""
        self.job = job
        self.world = world
        self.run = run
        self.steps = steps
        self.traced_steps = _traced_steps(job, steps)
        self.log: MetricsLog | None = None  # only on the first rank
        self._unwritten: list[tuple[dict[str, Any], np.ndarray]] = []  # each step's metrics and experts' loads
        self._writing = threading.Lock()
        if world.rank == 0:
            self._count_flops = ModelFlops(job.assembly)
            self._sustained_tflops = _sustained_tflops(job, world)
            for file in (*(run / TRACES).glob("step-*.json"), *(run / SCORES).glob("step-*.json")):
                if file.name > step_file_name(done) or not done:  # that step is about to run again
                    file.unlink()
            self.log = MetricsLog(run, done, job.recipe, () if job.train is None else job.train.skipped())

    @contextmanager
    def timing(self, step: int) -> Iterator[None]:
        """Writes the timeline of the step that runs inside, if it is one to trace. All ranks run each step in this."""
        if step not in self.traced_steps:
            yield
            return
        with self.world.stopwatch.tracing() as spans:
            yield
        spans_by_rank = self.world.gather_on_first(spans)
        if self.world.rank == 0:
            (self.run / TRACES).mkdir(exist_ok=True)
            text = trace_text(spans_by_rank, self.job.topology, f"Step {step}, measured")
            durable.replace(self.run / TRACES / step_file_name(step), text)

    def rates(self, samples: np.ndarray, tokens: int, seconds: float) -> dict[str, float]:
        """A step's throughput, and each GPU's model TFLOP/s and their share of a matmul's. Only on the first rank."""
        if not self.log:
            return {}
        assert self.job.train is not None
        flops = self._count_flops(self.job.train.sizes(samples))
        tflops = flops / seconds / self.job.topology.world / 1e12
        return {
            "tokens_per_s": tokens / seconds,
            "model_tflops": tflops,
            "utilisation": tflops / self._sustained_tflops,
        }

    def record(self, metrics: dict[str, Any], expert_tokens: np.ndarray) -> None:
        """Notes a finished step. Its evaluation may still add to `metrics`, until `flush` writes them."""
        self._unwritten.append((metrics, expert_tokens))

    def flush(self) -> None:
        """Writes the steps that have been noted. A thread that saves after a failure may call this too."""
        with self._writing:
            while self._unwritten:
                self._write(*self._unwritten.pop(0))

    def _write(self, metrics: dict[str, Any], expert_tokens: np.ndarray) -> None:
        if not self.log:
            return
        self.log.write(metrics)
        step = metrics["step"]
        experts_are_due = step % EXPERTS_EVERY == 1 or step == self.steps
        if experts_are_due and expert_tokens.any():  # [layers, experts]
            layers = dict(zip(self.job.assembly.llm.routed_layers(), expert_tokens.astype(int).tolist(), strict=True))
            durable.replace(self.run / EXPERTS, json.dumps({"step": step, "tokens": layers}))

    def close(self) -> None:
        if self.log:
            self.log.close()


def _traced_steps(job: Job, steps: int) -> Sequence[int]:
    if job.recipe.train.trace_steps is not None:
        return job.recipe.train.trace_steps
    if job.topology.world > MOST_RANKS_TRACED:
        return ()
    return (min(DEFAULT_TRACED_STEP, steps),)


def _sustained_tflops(job: Job, world: World) -> float:
    """What the device sustains in a large matmul: the hardware's figure, or else a quick measurement."""
    on_gpu = world.device.type == "cuda"
    hardware = job.recipe.train.hardware or (card_preset() if on_gpu else None)
    if hardware:
        return read_hardware(hardware).tflops(world.dtype.itemsize)
    seconds = 0.5 if on_gpu else 0.01
    return matmul_tflops(world.device, world.dtype, seconds)
