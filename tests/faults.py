"""Faults and interruptions to plant in a run."""

import importlib
import multiprocessing
import os
import signal
import time

import torch

from motley.engine import trainer
from motley.engine.logging.reporter import Silent
from motley.engine.runtime.world import join
from motley.engine.step.pipeline_stage import PipelineStage

train_task = importlib.import_module("motley.tasks.train")
STEPS = ["train.steps=8", "data.workers=1"]


class After(Silent):
    """Does something on the first rank after this step."""

    def __init__(self, step, action):
        self.last, self.action = step, action

    def step(self, metrics, steps):
        if metrics["step"] == self.last:
            self.action()


def fail():
    raise KeyError("the first cause")


def kill_the_worker():
    [worker] = [child for child in multiprocessing.active_children() if child.daemon]
    os.kill(worker.pid, signal.SIGKILL)


def with_a_fault(plant, *arguments):
    plant()
    return TRAIN_ON_A_RANK(*arguments)


TRAIN_ON_A_RANK = train_task._train


def run_out_of_memory(rank=None):
    """In step 3, on this rank or on all."""

    def backward(stage, *arguments, whole=PipelineStage.backward, **options):
        if watchdog and rank in (None, watchdog[0].launch_info.rank) and watchdog[0].step == 3:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has 1 GiB free. See")
        return whole(stage, *arguments, **options)

    def feed(own, whole=trainer.Trainer.feed):
        watchdog.append(own.world.watchdog)
        return whole(own)

    watchdog, PipelineStage.backward, trainer.Trainer.feed = [], backward, feed


def hanging(how, settings, launch_info):
    with join(settings, launch_info) as world:
        world.watchdog.note("dawdling" if world.rank == 1 else "summing")
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP) if how == "stopped" else time.sleep(600)
        world.gather(None)


class StopAfter(Silent):
    """Sends SIGTERM to the first rank alone, as this step begins."""

    def __init__(self, step):
        self.last = step

    def step(self, metrics, steps):
        if metrics["step"] == self.last - 1:
            os.kill(os.getpid(), signal.SIGTERM)


class Counting(Silent):
    """Writes how many pairs have been scored into a file, since it may be in another process."""

    def __init__(self, file, signal_after=0, number=signal.SIGTERM):
        self.file, self.signal_after, self.number = file, signal_after, number
        file.write_text("0")

    def progress(self, label, done, total):
        self.file.write_text(str(done))
        if done == self.signal_after:
            os.kill(os.getpid(), self.number)

    @property
    def scored(self):
        return int(self.file.read_text())


class Watching(Silent):
    """Notes each count of the progress bar, and is interrupted at one."""

    def __init__(self, stop=None):
        self.stop, self.counts = stop, []

    def progress(self, label, done, total):
        if label in ("Scoring", "Answering"):
            self.counts.append(done)
            if self.stop and done >= self.stop:
                raise KeyboardInterrupt
