"""Counts the collectives of real ranks where they enter torch's process groups, knowing nothing of Motley's."""

import json
from collections import Counter
from functools import partial

import torch.distributed as dist

from motley.engine.logging.reporter import Silent
from motley.engine.runtime.launch import launch
from motley.engine.runtime.world import join
from motley.engine.trainer import Trainer

# Each method's collective, and which of its arguments holds what the rank hands in.
METHODS = {
    **dict.fromkeys(["_allgather_base", "all_gather_single", "allgather"], ("all_gather", 1)),
    **dict.fromkeys(["_reduce_scatter_base", "reduce_scatter_single", "reduce_scatter"], ("reduce_scatter", 1)),
    **dict.fromkeys(["allgather_into_tensor_coalesced", "all_gather_single_coalesced"], ("all_gather", 1)),
    **dict.fromkeys(["reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"], ("reduce_scatter", 1)),
    **dict.fromkeys(["alltoall_base", "all_to_all_single", "alltoall"], ("all_to_all", 1)),
    **dict.fromkeys(["allreduce", "allreduce_coalesced"], ("all_reduce", 0)),
}


def counted_traffic(job, folder):
    """Trains the job on two or more ranks. Returns the sums over ranks and steps, by keys like "all_gather bytes"."""
    launch(partial(_train_and_count, job, folder), job.topology.world)
    total = Counter()
    for rank in range(job.topology.world):
        total.update(json.loads((folder / f"traffic-{rank}.json").read_text()))
    return dict(total)


def _train_and_count(job, folder, launch_info):
    """One rank. It is a process of its own, so nothing needs undoing."""
    counts = Counter()
    for name in METHODS.keys() & dir(dist.ProcessGroup):
        setattr(dist.ProcessGroup, name, _counting(getattr(dist.ProcessGroup, name), *METHODS[name], counts))

    in_steps = Counter()
    with join(job.recipe.train, launch_info) as world:
        trainer = Trainer(job, world, Silent())
        with trainer.feed() as feed:
            for inputs in feed:
                counts.clear()
                trainer.step(inputs, feed)
                in_steps.update(counts)
        (folder / f"traffic-{world.rank}.json").write_text(json.dumps(in_steps))


def _counting(method, collective, input_index, counts):
    def counted(group, *arguments):
        if group.size() > 1:
            given = arguments[input_index]
            tensors = given if isinstance(given, list) else [given]
            counts[f"{collective} calls"] += 1
            counts[f"{collective} bytes"] += sum(tensor.nbytes for tensor in tensors)
        return method(group, *arguments)

    return counted
