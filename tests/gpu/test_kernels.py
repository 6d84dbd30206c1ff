"""The Triton kernels of attention, norms, sums of gradients and fp8, against float64."""

import pytest
import torch
import torch.nn.functional as F

from motley.kernels import fp8
from motley.kernels.attention import attention
from motley.kernels.attention_hopper import LONG
from motley.kernels.documents import Documents
from motley.kernels.experts import combine, dispatch, sorting
from motley.kernels.norm import branch
from motley.kernels.rotary import split_rotated
from motley.kernels.sums import LARGE, Sum
from tests.oracle import error

pytestmark = pytest.mark.gpu
BF16 = 2**-8  # one rounding


def noise(*shape):
    return torch.randn(shape, device="cuda").bfloat16().requires_grad_()


def exactly(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "channels"),
    [
        ((1, 63, 64, 65, 2, 127, 128, 129, 700, 31), 6, 2, 128),
        ((300, 1, 1, 1000), 4, 4, 64),
        ((5,), 2, 1, 128),
        ((LONG,), 4, 2, 128),
        ((LONG + 77,), 4, 2, 128),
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


@pytest.mark.parametrize(("rows", "width"), [(3, 40), (2000, 1536)])
def test_the_compiled_branch_equals_float64(rows, width):
    torch.manual_seed(0)
    inputs, outer = (noise(rows, width), noise(width)), (noise(rows, width), noise(rows, width))
    got, exact = torch.compile(branch, fullgraph=True, dynamic=False)(*inputs, 1e-6), exactly(*inputs)
    expected = exact[0] * 1, F.rms_norm(exact[0], [width], exact[1], 1e-6)
    assert error(got[1], expected[1]) <= BF16
    mine, theirs = torch.autograd.grad(got, inputs, outer), torch.autograd.grad(expected, exact, exactly(*outer))
    assert max(map(error, mine, theirs)) <= BF16


@pytest.mark.parametrize("packs", [1, 3])
@pytest.mark.parametrize("kind", ["finished", "product", "grouped"])
def test_a_sum_of_gradients_equals_float64(kind, packs):
    """Beyond one pack it is in fp32. One expert has no rows."""
    torch.manual_seed(0)
    counts = [70, 0, 1, 229] if kind == "grouped" else [300]
    weight = torch.nn.Parameter(noise(len(counts) * 1096, LARGE // 1024 + 8))
    total, expected = Sum(weight), 0
    total.alone = packs == 1
    for _ in range(packs):
        dy, x = noise(300, 1096).detach(), noise(300, weight.shape[1]).detach()
        own = torch.cat([a.T @ b for a, b in zip(dy.double().split(counts), x.double().split(counts), strict=True)])
        if kind == "finished":
            weight.backward(own := own.bfloat16())
        elif kind == "product":
            total.add_product(dy, x)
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
    ready = fp8.narrowed_weights([x, weight])[1]
    assert error(fp8.fp8_linear(torch.cat([x[:16], 7 * x[16:]]), [weight], None, ready)[:16], got[:16].double()) <= BF16


def test_rows_go_to_their_experts_and_back_as_in_float64():
    torch.manual_seed(0)
    choices = torch.rand(50, 8, device="cuda").topk(3).indices
    (order, inverse), gains = sorting(choices.flatten()), noise(8, 200).detach()
    inputs, places = (noise(50, 200), torch.rand(50, 3, device="cuda", requires_grad=True)), inverse.view(50, 3)
    got = combine(dispatch(inputs[0], order, places) * gains[choices.flatten()[order]], inputs[1], order, places)
    exact, outer = exactly(*inputs), torch.randn_like(got)
    expected = (exact[0][:, None] * gains[choices] * exact[1][:, :, None]).sum(dim=1)
    assert error(got, expected) <= BF16
    mine, theirs = torch.autograd.grad(got, inputs, outer), torch.autograd.grad(expected, exact, outer.double())
    assert max(map(error, mine, theirs)) <= BF16


def test_a_joint_projection_is_split_and_rotated_as_in_float64():
    torch.manual_seed(0)
    joined, turns = noise(37, (6 + 2 * 3) * 64), 9 * torch.rand(37, 1, 32, device="cuda")
    angles = turns.cos()[:, None], torch.stack([-turns.sin(), turns.sin()], dim=2)
    got, (exact,) = split_rotated(joined, *angles, 6, 3), exactly(joined)
    q, k, v = exact.view(37, 12, 64).split([6, 3, 3], dim=1)
    turned = (torch.complex(*own.chunk(2, dim=2)) * torch.exp(1j * turns.double()) for own in (q, k))
    expected, outer = [*(torch.cat([own.real, own.imag], dim=2) for own in turned), v], [*map(torch.randn_like, got)]
    assert max(map(error, got, expected)) <= BF16
    assert (
        error(*torch.autograd.grad(got, joined, outer), *torch.autograd.grad(expected, exact, exactly(*outer))) <= BF16
    )
