"""Groups of CPU ranks."""

from pathlib import Path

import pytest
import torch

from motley.engine.runtime.launch import launch
from motley.engine.runtime.world import join
from motley.recipe import Train


def sums_and_workers(launch_info):
    with join(Train(device="cpu"), launch_info) as world:
        group = world.groups.group([[0, 1]])
        running = [group.all_reduce([torch.full([3], float(number + world.rank))]) for number in range(8)]
        sums = [pending.wait()[0][0].item() for pending in running]
        threads = [name.read_text().strip() for name in Path("/proc/self/task").glob("*/comm")]
        return sums, threads.count("pt_gloo_runloop")


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="counts threads as Linux lists them")
def test_each_group_runs_its_collectives_on_one_thread():
    """Two would race for a string of torch's, and corrupt the heap about once in a few thousand steps."""
    sums, workers = launch(sums_and_workers, 2)
    assert sums == [2 * number + 1 for number in range(8)]
    assert workers == 2  # of the world, and of the group
