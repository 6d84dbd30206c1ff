"""The kernels of the encoders' layers, against float64."""

import pytest
import torch
import torch.nn.functional as F

from motley.kernels.attention import bidirectional_attention, rotary_bidirectional_attention
from motley.kernels.documents import Documents
from motley.kernels.mlp.gelu import gelu_feed_forward
from motley.kernels.norm import norm_with_residual
from motley.kernels.triton_operator import on_hopper
from motley.models.rotary import angles_of
from tests.gpu.tensors import exactly, noise
from tests.oracle import BF16, error

pytestmark = pytest.mark.gpu


LENGTHS = (1, 63, 64, 65, 2, 0, 127, 128, 129, 700, 31)


def exact_attention(qkv, lengths):
    """`qkv` is [tokens, 3, heads, head_dim]."""
    documents = (document.permute(1, 2, 0, 3) for document in qkv.split(lengths))
    scale = qkv.shape[-1] ** -0.5
    return torch.cat([F.softmax(q @ k.mT * scale, dim=-1) @ v for q, k, v in documents], dim=1).transpose(0, 1)


def gradient_error(got, qkv, expected, exact, channels=slice(None)):
    """The largest of those of q, k and v."""
    outer = torch.randn_like(got)
    (mine,), (theirs,) = torch.autograd.grad(got, qkv, outer), torch.autograd.grad(expected, exact, outer.double())
    return max(map(error, mine[..., channels].unbind(1), theirs[..., channels].unbind(1)))


@pytest.mark.parametrize("head_dim", [64, 72, 80])
@pytest.mark.parametrize("lengths", [LENGTHS, (5,)])
def test_attention_equals_float64(lengths, head_dim):
    torch.manual_seed(0)
    qkv = noise(sum(lengths), 3, 3, head_dim)
    (exact,) = exactly(qkv)
    got = bidirectional_attention(*qkv.unbind(1), Documents.of(lengths, qkv.device))
    expected = exact_attention(exact, lengths)
    assert error(got, expected) <= BF16
    assert gradient_error(got, qkv, expected, exact) <= 2 * BF16


@pytest.mark.parametrize("head_dim", [64, 72])
@pytest.mark.parametrize("rise", [-300, 30, 50, 300])
def test_attention_takes_later_scores_far_from_the_first(rise, head_dim):
    """One channel moves the scores of all keys after the first 150. An exponential overflows from 89 on."""
    torch.manual_seed(0)
    lengths = (300, 100)
    qkv = noise(sum(lengths), 3, 3, head_dim).detach()
    qkv[:, 0, :, 0] = 8
    qkv[:, 1, :, 0] = 0
    qkv[150:300, 1, :, 0] = rise * head_dim**0.5 / 8
    (exact,) = exactly(qkv.requires_grad_())
    got = bidirectional_attention(*qkv.unbind(1), Documents.of(lengths, qkv.device))
    expected = exact_attention(exact, lengths)
    assert error(got, expected) <= BF16
    # In the moved channel, the gradient of q is a sum of large terms that cancel, which bf16 cannot resolve.
    assert gradient_error(got, qkv, expected, exact, channels=slice(1, None)) <= 2 * BF16


def test_attention_with_a_rotary_embedding_equals_float64():
    """q and k are rounded once more, after their rotation."""
    torch.manual_seed(0)
    qkv, radians = noise(sum(LENGTHS), 3, 3, 64), 9 * torch.rand(sum(LENGTHS), 32, device="cuda")
    (exact,) = exactly(qkv)
    got = rotary_bidirectional_attention(qkv.flatten(1), *angles_of(radians), Documents.of(LENGTHS, qkv.device))
    turned = torch.complex(*exact[:, :2].chunk(2, dim=3)) * torch.exp(1j * radians.double()[:, None, None])
    rotated = torch.cat([turned.real, turned.imag], dim=3)
    expected = exact_attention(torch.cat([rotated, exact[:, 2:]], dim=1), LENGTHS)
    assert error(got, expected) <= 2 * BF16
    assert gradient_error(got, qkv, expected, exact) <= 2 * BF16


@pytest.mark.parametrize(("rows", "width"), [(3, 40), (2000, 1152)])
def test_the_compiled_layer_norm_equals_float64(rows, width):
    torch.manual_seed(0)
    x, weight, bias = inputs = (noise(rows, width).detach() + 3).requires_grad_(), noise(width), noise(width)
    got = torch.compile(norm_with_residual, fullgraph=True, dynamic=False)(x, weight, 1e-6, bias)
    exact = exactly(*inputs)
    expected = exact[0] * 1, F.layer_norm(exact[0], [width], *exact[1:], 1e-6)
    assert error(got[1], expected[1]) <= BF16
    outer = noise(rows, width), noise(rows, width)
    mine, theirs = torch.autograd.grad(got, inputs, outer), torch.autograd.grad(expected, exact, exactly(*outer))
    assert max(map(error, mine, theirs)) <= BF16


@pytest.mark.parametrize(("rows", "width", "inner"), [(1, 64, 80), (4500, 520, 1192)])
def test_a_gelu_layer_equals_float64(rows, width, inner):
    """Some of GELU's inputs lie far out on either side. Sizes fill no tile."""
    if not on_hopper():
        pytest.skip("needs a Hopper card")
    torch.manual_seed(0)
    up, down = (noise(*shape).detach() * shape[1] ** -0.5 for shape in ((inner, width), (width, inner)))
    up[:2] *= 20
    inputs = noise(rows, width), up.requires_grad_(), noise(inner), down.requires_grad_(), noise(width)
    got, exact = gelu_feed_forward(*inputs), exactly(*inputs)
    expected = F.linear(F.gelu(F.linear(*exact[:3]), approximate="tanh"), *exact[3:])
    assert error(got, expected) <= BF16
    with torch.no_grad():
        assert error(gelu_feed_forward(*inputs), expected) <= BF16
    outer = torch.randn_like(got)
    mine, theirs = torch.autograd.grad(got, inputs, outer), torch.autograd.grad(expected, exact, outer.double())
    assert max(map(error, mine, theirs)) <= 2 * BF16
