"""The experts' exchange against one process: what it computes, and what it sends."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from motley.engine.runtime.launch import launch
from motley.engine.runtime.world import join
from motley.kernels.moe.experts import expert_mlps
from motley.parallel.experts import ExpertParallelHooks
from motley.parallel.groups import Group
from motley.recipe import Train
from tests.oracle import error

RANKS, EXPERTS, TOP_K, WIDTH, INNER = 3, 12, 5, 16, 6
TOKENS = (40, 1, 23)  # by rank


def run_a_block(recompute, launch_info):
    """Returns each rank's largest error, the rows that it sent in each pass, and its pairs of a token and a rank."""
    with join(Train(device="cpu"), launch_info) as world:
        torch.manual_seed(0)
        shapes = [(sum(TOKENS), WIDTH), (sum(TOKENS), TOP_K), *[(EXPERTS, INNER, WIDTH)] * 2, (EXPERTS, WIDTH, INNER)]
        x, scores, gate, up, down = whole = [torch.randn(shape).double().requires_grad_() for shape in shapes]
        choices = torch.rand(sum(TOKENS), EXPERTS).topk(TOP_K).indices
        products = F.silu(torch.einsum("tw,tkiw->tki", x, gate[choices])) * torch.einsum("tw,tkiw->tki", x, up[choices])
        expected = torch.einsum("tki,tkwi,tk->tw", products, down[choices], scores)
        outer = torch.randn_like(expected)
        gradients = torch.autograd.grad(expected, whole, outer)

        def own(tensor):
            return (
                tensor.chunk(RANKS)[world.rank].flatten(0, 1) if tensor.dim() == 3 else tensor.split(TOKENS)[world.rank]
            )

        x, scores, *weights = pieces = [own(tensor).detach().float().requires_grad_() for tensor in whole]
        hooks = ExpertParallelHooks(SimpleNamespace(ep=world.everyone, slices=Group((0,), 0)), EXPERTS)
        sent = []

        def counted(group, outgoing, *counts):
            sent[-1] += len(outgoing) if outgoing.shape[1:] == (WIDTH,) else 0
            return all_to_all(group, outgoing, *counts)

        all_to_all = Group.all_to_all
        with patch.object(Group, "all_to_all", counted):
            sent.append(0)
            got = hooks.start_experts(expert_mlps(*weights, F.silu, True), x, own(choices), scores, recompute)()
            sent.append(0)
            mine = torch.autograd.grad(got, pieces, own(outer).float())
        largest = max(map(error, [got, *mine], map(own, [expected, *gradients])))
        pairs = sum(len(set(ranks)) for ranks in (own(choices) // (EXPERTS // RANKS)).tolist())
        return world.gather((largest, *sent, pairs))


@pytest.mark.parametrize("recompute", ["none", "selective", "blocks"])
def test_a_token_travels_once_to_each_of_its_ranks_and_the_result_is_that_of_one_process(recompute):
    errors, forward, backward, pairs = zip(*launch(partial(run_a_block, recompute), RANKS), strict=True)
    assert max(errors) <= 1e-6
    assert sum(forward) == 2 * sum(pairs) < 2 * TOP_K * sum(TOKENS)
    assert sum(backward) == (3 if recompute == "blocks" else 2) * sum(pairs)
