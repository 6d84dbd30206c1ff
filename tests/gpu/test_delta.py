"""The delta rule's Triton kernels against its recurrence in float64, on the card itself."""

import pytest
import torch
import torch.nn.functional as F

from motley.kernels.delta import CHUNK, TRITON_HEAD_DIM, gated_delta_rule
from motley.kernels.documents import Documents
from tests.gpu.tensors import exactly, noise
from tests.kernels.delta_oracle import recurrence
from tests.oracle import BF16, error

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")
RULE = 2 * BF16  # its matmuls round their operands too
RAGGED = (1, 1, CHUNK - 1, CHUNK, CHUNK + 1, 2, 5 * CHUNK + 7, 30)
NAMES = ("y", "dq", "dk", "dv", "d_log_decay", "d_beta")


def inputs_for(tokens, key_heads, heads):
    """The heads range from slow decays to fast ones."""
    torch.manual_seed(0)
    q, k, v = (noise(tokens, count, TRITON_HEAD_DIM).detach() for count in (key_heads, key_heads, heads))
    log_decay = -F.softplus(torch.randn(tokens, heads, device=CUDA)) * torch.logspace(-3, 1, heads, device=CUDA)
    return [q, k, v, log_decay, torch.rand(tokens, heads, device=CUDA)]


def both_ways(rule, inputs, dy):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = rule(*inputs)
    return y, *torch.autograd.grad(y, inputs, dy.to(y.dtype))


def in_triton(inputs, dy, lengths):
    return both_ways(lambda *inputs: gated_delta_rule(*inputs, Documents.of(lengths, CUDA)), inputs, dy)


def in_float64(inputs, dy, lengths):
    return both_ways(lambda *inputs: recurrence(*inputs, lengths), exactly(*inputs), dy)


def assert_equal_by_head(got, expected):
    for name, mine, theirs in zip(NAMES, got, expected, strict=True):
        errors = [error(*pair) for pair in zip(mine.unbind(1), theirs.unbind(1), strict=True)]
        assert all(size <= RULE for size in errors), (name, errors)


@pytest.mark.parametrize(
    ("lengths", "key_heads", "heads"),
    [
        *(((length,), 2, 4) for length in (1, CHUNK - 1, CHUNK, CHUNK + 1, 20 * CHUNK)),
        *((RAGGED, key_heads, heads) for key_heads, heads in [(2, 4), (16, 16), (16, 32), (2, 6), (1, 4)]),
    ],
)
def test_the_rule_and_its_gradients_equal_float64(lengths, key_heads, heads):
    inputs = inputs_for(sum(lengths), key_heads, heads)
    dy = torch.randn_like(inputs[2])
    assert_equal_by_head(in_triton(inputs, dy, lengths), in_float64(inputs, dy, lengths))


@pytest.mark.parametrize("kind", ["like keys", "betas of 0 and 1", "keys of 0", "sudden forgetting"])
def test_extreme_inputs_equal_float64(kind):
    inputs = _, k, v, log_decay, beta = inputs_for(sum(RAGGED), 2, 4)
    if kind == "like keys":  # as after SiLU, or where a word repeats
        k += 1
    if kind == "betas of 0 and 1":
        beta.round_()
    if kind == "keys of 0":
        k[::5] = 0
    if kind == "sudden forgetting":
        log_decay[::17] = -1e6
    dy = torch.randn_like(v)
    assert_equal_by_head(in_triton(inputs, dy, RAGGED), in_float64(inputs, dy, RAGGED))


def test_a_document_gives_the_same_bits_wherever_it_stands():
    inputs = inputs_for(sum(RAGGED), 2, 4)
    dy = torch.randn_like(inputs[2])
    rows = slice(sum(RAGGED[:6]), sum(RAGGED[:7]))
    alone = in_triton([x[rows].clone() for x in inputs], dy[rows], RAGGED[6:7])
    assert all(torch.equal(packed[rows], own) for packed, own in zip(in_triton(inputs, dy, RAGGED), alone, strict=True))


def test_the_rule_reaches_beyond_32_bit_offsets():
    """The last document lies past element 2³¹ of v, of the result, of their gradients and of all that is kept."""
    if torch.cuda.mem_get_info()[0] < 60 * 2**30:
        pytest.skip("needs 60 GiB")
    lengths = (2**19 + 3, 150)
    last = slice(lengths[0], None)
    inputs = inputs_for(sum(lengths), 16, 32)
    dy = torch.randn_like(inputs[2])
    assert dy[: lengths[0]].numel() > 2**31
    got = [x[last] for x in in_triton(inputs, dy, lengths)]
    assert_equal_by_head(got, in_float64([x[last] for x in inputs], dy[last], lengths[1:]))
