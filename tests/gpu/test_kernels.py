"""The Triton kernels, but for Mamba's, against float64."""

import pytest
import torch
import torch.nn.functional as F

from motley.kernels import fp8
from motley.kernels.attention import attention
from motley.kernels.attention.hopper import CUDNN_MIN_TOKENS
from motley.kernels.documents import Documents
from motley.kernels.main_grad import TRITON_MIN_NUMEL, MainGrad, new_anchor
from motley.kernels.main_grad.embedding import embedding_lookup
from motley.kernels.mlp.gated import gated_feed_forward
from motley.kernels.moe import combine, dispatch, sort_by_expert, top_k_experts
from motley.kernels.norm import norm_with_residual
from motley.kernels.rotary import split_rotated
from motley.kernels.triton_operator import on_hopper
from tests.gpu.tensors import exactly, noise
from tests.oracle import BF16, error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "channels"),
    [
        ((1, 63, 64, 65, 2, 127, 128, 129, 700, 31), 6, 2, 128),
        ((300, 1, 1, 1000), 4, 4, 64),
        ((200, 3, 65), 12, 2, 64),
        ((200, 3, 65), 8, 1, 128),
        ((5,), 2, 1, 128),
        ((1, 31, 33, 64, 2, 127, 128, 129, 700, 31), 8, 2, 256),
        ((200, 3, 65), 3, 1, 256),
        ((CUDNN_MIN_TOKENS + 77,), 2, 1, 256),
        ((CUDNN_MIN_TOKENS,), 4, 2, 128),
        ((4096,), 24, 4, 128),  # shorter, with enough work for cuDNN
        ((CUDNN_MIN_TOKENS + 77,), 4, 2, 128),
    ],
)
def test_attention_equals_float64(lengths, heads, kv_heads, channels):
    torch.manual_seed(0)
    inputs = [noise(sum(lengths), count, channels) for count in (heads, kv_heads, kv_heads)]
    got, exact = attention(*inputs, Documents.of(lengths, inputs[0].device), None), exactly(*inputs)
    by_head = (x.transpose(0, 1).repeat_interleave(heads // x.shape[1], dim=0).split(lengths, dim=1) for x in exact)
    documents = [F.scaled_dot_product_attention(*own, is_causal=True) for own in zip(*by_head, strict=True)]
    expected, outer = torch.cat(documents, dim=1).transpose(0, 1), torch.randn_like(got)
    assert error(got, expected) <= BF16
    mine, theirs = torch.autograd.grad(got, inputs, outer), torch.autograd.grad(expected, exact, outer.double())
    assert max(map(error, mine, theirs)) <= 2 * BF16


@pytest.mark.parametrize(("rows", "width", "zero_centred"), [(3, 40, False), (2000, 1536, False), (300, 2048, True)])
def test_the_compiled_branch_equals_float64(rows, width, zero_centred):
    torch.manual_seed(0)
    inputs, outer = (noise(rows, width), noise(width)), (noise(rows, width), noise(rows, width))
    got = torch.compile(norm_with_residual, fullgraph=True, dynamic=False)(*inputs, 1e-6, zero_centred=zero_centred)
    exact = exactly(*inputs)
    expected = exact[0] * 1, F.rms_norm(exact[0], [width], 1 + exact[1] if zero_centred else exact[1], 1e-6)
    assert error(got[1], expected[1]) <= BF16
    mine, theirs = torch.autograd.grad(got, inputs, outer), torch.autograd.grad(expected, exact, exactly(*outer))
    assert max(map(error, mine, theirs)) <= BF16


@pytest.mark.parametrize("packs", [1, 3])
@pytest.mark.parametrize(
    "kind", ["finished", "product", "grouped", "grouped, one by one", "grouped, as on other cards"]
)
def test_a_sum_of_gradients_equals_float64(kind, packs, monkeypatch):
    """Beyond one pack it is in fp32. One expert has no rows."""
    torch.manual_seed(0)
    counts = [70, 0, 1, 229] if "grouped" in kind else [300]
    if "other cards" in kind:
        monkeypatch.setattr("motley.kernels.main_grad.on_hopper", lambda: False)
    weight = torch.nn.Parameter(noise(len(counts) * 1096, TRITON_MIN_NUMEL // 1024 + 8))
    total, expected = MainGrad(weight), 0
    total.single_pack = packs == 1
    for _ in range(packs):
        dy, x = noise(300, 1096).detach(), noise(300, weight.shape[1]).detach()
        own = torch.cat([a.T @ b for a, b in zip(dy.double().split(counts), x.double().split(counts), strict=True)])
        if kind == "finished":
            weight.backward(own := own.bfloat16())
        elif kind == "product":
            total.add_product(dy, x)
        elif "one by one" in kind:
            total.add_products(dy.split(counts), x.split(counts))
        else:
            total.add_grouped(dy, x, torch.tensor(counts, device="cuda").cumsum(0, dtype=torch.int32))
        expected += own.double()
    assert error(total.total, expected) <= (BF16 if packs == 1 else 1e-5)


def test_fp8_rounds_each_operand_once_and_alike_in_any_pack():
    """A value has three bits after its first, and a gradient two."""
    torch.manual_seed(0)
    x, weight, outer = noise(304, 272), noise(144, 272), 1e-6 * noise(304, 144)
    got, exact = fp8.fp8_linear(x, [weight], None), exactly(x, weight)
    expected = F.linear(*exact)
    assert BF16 < error(got, expected) <= 2**-4
    mine, theirs = torch.autograd.grad(got, (x, weight), outer), torch.autograd.grad(expected, exact, outer.double())
    assert max(map(error, mine, theirs)) <= 2**-3.5
    ready = fp8.quantize_weights([x, weight])[1]
    assert error(fp8.fp8_linear(torch.cat([x[:16], 7 * x[16:]]), [weight], None, ready)[:16], got[:16].double()) <= BF16


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(0, 8, 2), (1, 1, 1), (333, 128, 8), (7, 6, 6), (9, 600, 22)])
def test_the_best_experts_are_those_of_a_stable_sort(tokens, experts, top_k):
    """Among scores that are tied, ruled out, or not numbers."""
    torch.manual_seed(0)
    scores = torch.randint(-20, 20, (tokens, experts), device="cuda").float()
    scores[scores < 0], scores[scores == 7], scores[3:4] = -torch.inf, torch.nan, torch.nan
    assert torch.equal(
        top_k_experts(scores, top_k).cpu(), scores.cpu().argsort(dim=1, descending=True, stable=True)[:, :top_k]
    )


def test_rows_go_to_their_experts_and_back_as_in_float64():
    torch.manual_seed(0)
    choices = torch.rand(50, 8, device="cuda").topk(3).indices
    (order, inverse), gains = sort_by_expert(choices.flatten()), noise(8, 200).detach()
    inputs, places = (noise(50, 200), torch.rand(50, 3, device="cuda", requires_grad=True)), inverse.view(50, 3)
    got = combine(dispatch(inputs[0], order, places) * gains[choices.flatten()[order]], inputs[1], order, places)
    exact, outer = exactly(*inputs), torch.randn_like(got)
    expected = (exact[0][:, None] * gains[choices] * exact[1][:, :, None]).sum(dim=1)
    assert error(got, expected) <= BF16
    mine, theirs = torch.autograd.grad(got, inputs, outer), torch.autograd.grad(expected, exact, outer.double())
    assert max(map(error, mine, theirs)) <= BF16


@pytest.mark.parametrize("normed", [False, True])
def test_a_joint_projection_is_split_and_rotated_as_in_float64(normed):
    torch.manual_seed(0)
    inputs, turns = [noise(37, (6 + 2 * 3) * 64), noise(2, 64)][: 1 + normed], 9 * torch.rand(37, 1, 32, device="cuda")
    angles = turns.cos()[:, None], torch.stack([-turns.sin(), turns.sin()], dim=2)
    got, exact = split_rotated(inputs[0], *angles, 6, 3, *inputs[1:], eps=0.1), exactly(*inputs)
    q, k, v = exact[0].view(37, 12, 64).split([6, 3, 3], dim=1)
    if normed:
        q, k = (F.rms_norm(own, [64], gain, 0.1) for own, gain in zip((q, k), exact[1], strict=True))
    turned = (torch.complex(*own.chunk(2, dim=2)) * torch.exp(1j * turns.double()) for own in (q, k))
    expected, outer = [*(torch.cat([own.real, own.imag], dim=2) for own in turned), v], [*map(torch.randn_like, got)]
    assert max(map(error, got, expected)) <= BF16
    mine, theirs = torch.autograd.grad(got, inputs, outer), torch.autograd.grad(expected, exact, exactly(*outer))
    assert max(map(error, mine, theirs)) <= BF16


@pytest.mark.parametrize("anchored", [False, True])
@pytest.mark.parametrize(
    ("counts", "width", "inner"), [([1], 64, 80), ([2500], 520, 1192), ([70, 0, 1, 2229, 128], 264, 136)]
)
def test_a_gated_layer_equals_float64(counts, width, inner, anchored):
    """Some gates are exactly 0 and some far below, where the product holds little of `up`. Sizes fill no tile."""
    if not on_hopper():
        pytest.skip("needs a Hopper card")
    torch.manual_seed(0)
    shapes = [(inner, width), (inner, width), (width, inner)]
    x, weights = noise(sum(counts), width), [noise(len(counts) * a, b).detach() * b**-0.5 for a, b in shapes]
    if anchored:  # so that either comes first in memory
        weights[1], weights[0] = torch.stack(weights[:2])
    weights[0][:8], weights[0][8:10] = 0, 50 * weights[0][8:10]
    weights = [torch.nn.Parameter(weight) for weight in weights]
    sums, anchor = ([MainGrad(weight) for weight in weights], new_anchor(x.device)) if anchored else (None, None)
    ends = torch.tensor(counts, device="cuda").cumsum(0, dtype=torch.int32) if len(counts) > 1 else None
    got, exact = gated_feed_forward(x, *weights, ends, anchor), exactly(x, *weights)
    by_expert = zip(exact[0].split(counts), *(weight.chunk(len(counts)) for weight in exact[1:]), strict=True)
    expected = torch.cat([(F.silu(rows @ gate.T) * (rows @ up.T)) @ down.T for rows, gate, up, down in by_expert])
    assert error(got, expected) <= BF16
    got.backward(outer := torch.randn_like(got))
    mine = [x.grad, *([own.total for own in sums] if anchored else [weight.grad for weight in weights])]
    theirs = torch.autograd.grad(expected, exact, outer.double())
    assert max(map(error, mine, theirs)) <= 2 * BF16
    assert error(mine[1][:8], theirs[1][:8]) <= 2 * BF16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_table_that_is_looked_up_in_several_packs_has_the_gradient_of_float64(dtype):
    torch.manual_seed(0)
    table = torch.nn.Parameter(noise(20, 8).detach().to(dtype))
    total, (exact,) = MainGrad(table) if dtype == torch.bfloat16 else None, exactly(table)
    for ids in torch.randint(20, (4, 50), device="cuda"):
        embedding_lookup(ids, table, 3).backward(outer := noise(50, 8).detach().to(dtype))
        F.embedding(ids, exact, 3).backward(outer.double())
    assert error(total.total if total else table.grad, exact.grad) <= (BF16 if total else 1e-6)
