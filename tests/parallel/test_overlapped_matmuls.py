"""Tensor parallelism's overlapped matmuls. Only compiled blocks call them, so no layout on the CPU does."""

import pytest
import torch

from motley.engine.runtime.launch import launch
from motley.engine.runtime.world import join
from motley.parallel import collectives
from motley.parallel.overlapped_matmuls import gather_and_project, project_and_scatter
from motley.recipe import Train
from tests.oracle import error


def errors_of_a_gated_layer(launch_info):
    with join(Train(device="cpu"), launch_info) as world:
        ranks, group = launch_info.size, collectives.name_of(world.everyone)
        torch.manual_seed(0)
        shapes = [(5 * ranks, 8), (4 * ranks, 8), (4 * ranks, 8), (8, 4 * ranks)]
        whole = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        outer = torch.randn(5 * ranks, 8, dtype=torch.float64)
        x, gate, up, down = whole
        expected = ((x @ gate.T).tanh() * (x @ up.T)) @ down.T
        theirs = [expected, *torch.autograd.grad(expected, whole, outer)]

        def own(tensors, axes):
            return [tensor.chunk(ranks, axis)[world.rank] for tensor, axis in zip(tensors, axes, strict=True)]

        x, gate, up, down = pieces = [piece.detach().requires_grad_() for piece in own(whole, [0, 0, 0, 1])]
        gates, ups = gather_and_project(x, [gate, up], None, group)
        got = project_and_scatter(gates.tanh() * ups, down, None, group)
        mine = [got, *torch.autograd.grad(got, pieces, own([outer], [0]))]
        return world.gather(max(map(error, mine, own(theirs, [0, 0, 0, 0, 1]))))


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_split_layer_and_its_gradients_equal_the_whole_one(ranks):
    assert max(launch(errors_of_a_gated_layer, ranks)) <= 1e-12
