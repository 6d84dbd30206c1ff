"""Expert parallelism's kernels and its written-out backward pass, against float64."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from motley.kernels.main_grad import MainGrad
from motley.kernels.mlp.activations import squared_relu
from motley.kernels.moe.experts import expert_mlps
from motley.kernels.moe.rows import collect_rows, spread_rows
from motley.models.blocks.mlp import MlpShape
from motley.models.blocks.moe import Experts
from motley.parallel.experts import ExpertParallelHooks
from motley.parallel.groups import Group
from tests.gpu.tensors import exactly, noise
from tests.oracle import BF16, error

pytestmark = pytest.mark.gpu
ALONE = Group((0,), 0)
KINDS = {"swiglu": (F.silu, True), "squared relu": (squared_relu, False), "gated gelu": (F.gelu, True)}


@pytest.mark.parametrize("width", [8, 200, 2688])
def test_rows_go_to_their_places_and_back_as_in_float64(width):
    """Half of the places lie past the buffer."""
    torch.manual_seed(0)
    places = torch.randperm(300, device="cuda").view(50, 6).int()
    rows, weights = noise(50, width).detach(), torch.rand(50, 6, device="cuda")
    buffer = spread_rows(rows, places, 150)
    assert torch.equal(buffer, rows[places.flatten().argsort()[:150] // 6])
    expected = rows.double() * (weights * (places < 150)).sum(dim=1, keepdim=True)
    assert error(collect_rows(buffer, places, weights), expected) <= BF16


@pytest.mark.parametrize("recompute", ["none", "selective", "blocks"])
@pytest.mark.parametrize(("tokens", "width", "inner"), [(1, 64, 80), (1500, 264, 136), (40, 36, 20)])
@pytest.mark.parametrize("kind", KINDS)
def test_routed_experts_equal_float64(kind, tokens, width, inner, recompute):
    """The last expert has no rows. The narrowest sizes fit no kernel."""
    torch.manual_seed(0)
    experts, top_k = 6, 3
    activation, gated = KINDS[kind]
    shapes = [(inner, width)] * (2 if gated else 1) + [(width, inner)]
    weights = [torch.nn.Parameter(noise(experts * rows, columns).detach() * columns**-0.5) for rows, columns in shapes]
    sums = [MainGrad(weight) for weight in weights]
    for total in sums:
        total.single_pack = False
    x, scores = noise(tokens, width), torch.rand(tokens, top_k, device="cuda", requires_grad=True)
    choices = torch.rand(tokens, experts - 1, device="cuda").topk(top_k).indices

    mlps = expert_mlps(weights[0] if gated else None, *weights[-2:], activation, is_silu=activation is F.silu)
    hooks = ExpertParallelHooks(SimpleNamespace(ep=ALONE, slices=ALONE), experts)
    got = hooks.start_experts(mlps, x, choices, scores, recompute)()
    got.backward(outer := torch.randn_like(got))

    exact = exactly(x, scores, *weights)
    *projections, down = (weight.unflatten(0, (experts, -1)) for weight in exact[2:])
    first, *up = (torch.einsum("tw,eiw->tei", exact[0], weight) for weight in projections)
    products = activation(first) * up[0] if gated else first.relu().square()
    results = torch.einsum("tei,ewi->tew", products, down)[torch.arange(tokens)[:, None], choices]
    expected = (results * exact[1][:, :, None]).sum(dim=1)
    assert error(got, expected) <= 2 * BF16
    theirs = torch.autograd.grad(expected, exact, outer.double())
    assert max(map(error, [x.grad, scores.grad, *(total.total for total in sums)], theirs)) <= 2 * BF16


@pytest.mark.parametrize("path", ["autograd", "exchange"])
@pytest.mark.parametrize("rank", [3, 16])
def test_experts_with_adapters_equal_float64(rank, path):
    """The last expert has no rows. A rank of 3 fits no kernel as it is."""
    torch.manual_seed(0)
    count, tokens, width, scale = 6, 1500, 264, 0.5
    experts = Experts(MlpShape(136, "silu", gated=True), count, width)
    experts.add_adapters(rank, scale)
    for name, empty in list(experts.named_parameters()):
        values = noise(*empty.shape).detach() * empty.shape[1] ** -0.5
        setattr(experts, name, torch.nn.Parameter(values, requires_grad="lora" in name))
    sums = {name: MainGrad(weight) for name, weight in experts.named_parameters() if weight.requires_grad}
    for total in sums.values():
        total.single_pack = False
    x = noise(tokens, width)
    choices = torch.randint(count - 1, (tokens,), device="cuda").sort().values

    if path == "autograd":
        got = experts(x, choices.bincount(minlength=count))
    else:
        hooks = ExpertParallelHooks(SimpleNamespace(ep=ALONE, slices=ALONE), count)
        got = hooks.start_experts(experts.mlps(), x, choices[:, None], torch.ones(tokens, 1, device="cuda"), "none")()
    got.backward(outer := torch.randn_like(got))

    exact_x, *weights = exactly(x, *experts.parameters())
    exact = dict(zip(dict(experts.named_parameters()), weights, strict=True))

    def linear(name, rows):
        weight, a, b = (exact[name + suffix].unflatten(0, (count, -1)) for suffix in ("", "_lora_a", "_lora_b"))
        return torch.einsum("ti,eoi->teo", rows, weight + scale * b @ a)[torch.arange(tokens), choices]

    expected = linear("down", F.silu(linear("gate", exact_x)) * linear("up", exact_x))
    assert error(got, expected) <= 2 * BF16
    theirs = torch.autograd.grad(expected, [exact_x, *(exact[name] for name in sums)], outer.double())
    assert max(map(error, [x.grad, *(total.total for total in sums.values())], theirs)) <= 2 * BF16
