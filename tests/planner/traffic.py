"""Counts the collectives of real ranks where they enter torch's process groups, knowing nothing of Motley's."""

import json
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch.distributed as dist

from motley.engine.auto_layout import Planning
from motley.engine.trainer import Trainer
from motley.models.encoders.wav2vec2 import WaveBlueprint
from motley.planner.hardware import read_hardware
from motley.verification import replay

# Each method's collective, and which of its arguments holds what the rank hands in.
METHODS = {
    **dict.fromkeys(["_allgather_base", "all_gather_single", "allgather"], ("all_gather", 1)),
    **dict.fromkeys(["_reduce_scatter_base", "reduce_scatter_single", "reduce_scatter"], ("reduce_scatter", 1)),
    **dict.fromkeys(["alltoall_base", "all_to_all_single", "alltoall"], ("all_to_all", 1)),
    "allreduce": ("all_reduce", 0),
}


def counting(record, counts, job, folder, launch_info):
    """One rank of `verify`. It is a process of its own, so nothing needs undoing."""
    steps, now = [], {}

    def counter(method, name, at):
        def count(group, *arguments):
            given = arguments[at]
            if group.size() > 1:
                calls, size = now.get(name, (0, 0))
                now[name] = calls + 1, size + sum(own.nbytes for own in (given if isinstance(given, list) else [given]))
            return method(group, *arguments)

        return count

    def step(trainer, *arguments, plain=Trainer.step):
        now.clear()
        metrics = plain(trainer, *arguments)
        steps.append(dict(now))
        return metrics

    if launch_info.size > 1:
        Trainer.step = step
        for method in METHODS.keys() & dir(dist.ProcessGroup):
            setattr(dist.ProcessGroup, method, counter(getattr(dist.ProcessGroup, method), *METHODS[method]))
    metrics = record(job, folder, launch_info)
    (counts / f"{launch_info.rank}.json").write_text(json.dumps(steps))
    return metrics


def real_record(*arguments):
    return RECORD(*arguments)


RECORD = replay.record


class Counted:
    def assert_predicted(self):
        """Sizes count an item in the LLM's tokens, so merging hides up to `merge - 1` of wav2vec2's frames."""
        towers, grids = self.job.assembly.towers, self.job.topology.encoders
        rounded = any(isinstance(towers[name].encoder, WaveBlueprint) and grids[name].tp > 1 for name in towers)
        predictor = Planning(self.job.assembly, self.job.train, read_hardware("cpu")).predictor
        prediction = predictor.predict(self.job.setup(), mid_run=False)
        wrong = {}
        for name, predicted in prediction.traffic.items():
            counted = np.sum([(0, 0), *(step.get(name, (0, 0)) for steps in self.ranks for step in steps)], axis=0)
            calls, size = (predicted := len(prediction.steps) * np.array(predicted)).round() - counted
            if calls or (size < 0 if rounded and name == "all_reduce" else size):
                wrong[name] = f"predicted {predicted.tolist()}, counted {counted.tolist()}"
        assert not wrong, wrong


@contextmanager
def counted_traffic():
    counted, plain = Counted(), replay.compare

    def compare(job, *arguments):
        counted.job = job
        return plain(job, *arguments)

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(replay, "record", partial(counting, real_record, Path(folder))),
        patch.object(replay, "compare", compare),
    ):
        yield counted
        counted.ranks = [json.loads(file.read_text()) for file in Path(folder).iterdir()]
