import pytest
import torch
import torch.nn.functional as F

from motley.kernels import attention, loss
from motley.kernels.activations import squared_relu
from motley.kernels.documents import Documents
from tests.oracle import error


@pytest.mark.parametrize("window", [None, 1, 5, 40])
def test_attention_equals_a_float64_softmax_under_a_mask(window, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 8)
    torch.manual_seed(0)
    lengths = [1, 30, 8, 17]
    q, k, v = (torch.randn(56, heads, 16, requires_grad=True) for heads in (6, 2, 2))
    got = attention.attention(q, k, v, Documents.of(lengths, q.device), window)

    document, behind = (
        torch.arange(4).repeat_interleave(torch.tensor(lengths)),
        torch.arange(56)[:, None] - torch.arange(56),
    )
    seen = (document[:, None] == document) & (behind >= 0) & (behind < (window or 56))
    keys, values = (x.double().repeat_interleave(3, dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), keys).div(4).masked_fill(~seen, -torch.inf)
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
    assert error(got, expected) <= 1e-6
    outer = torch.randn_like(got)
    mine, theirs = (torch.autograd.grad(out, (q, k, v), outer.to(out.dtype)) for out in (got, expected))
    assert error(*(torch.cat(parts, dim=1) for parts in (mine, theirs))) <= 1e-6


@pytest.mark.parametrize("rows", [0, 1, 50])
def test_the_chunked_loss_equals_float64_cross_entropy(rows, monkeypatch):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 700)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(count, 8, requires_grad=True) for count in (rows, 101))
    targets = torch.randint(101, (rows,))
    got = 3 * loss.head_loss(hidden, weight, targets, 0.1, lambda measures: measures, 101)
    expected = 0.3 * F.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="sum")
    assert error(got, expected) <= 1e-6
    for mine, theirs in zip(*(torch.autograd.grad(value, (hidden, weight)) for value in (got, expected)), strict=True):
        assert error(mine, theirs) <= 1e-6


def test_a_slice_of_the_vocabulary_far_behind_the_rest_still_has_its_targets_gradient():
    torch.manual_seed(0)
    hidden, weight = torch.ones(2, 1, requires_grad=True), torch.tensor([[1.0], [2.0], [500.0]], requires_grad=True)
    targets = torch.tensor([0, 2])

    def with_the_last_row(measures):
        return torch.stack([measures[0].logaddexp(torch.tensor(500.0)), measures[1] + 500 * (targets == 2)])

    got = loss.head_loss(hidden, weight[:2], targets, 1.0, with_the_last_row, 2)
    expected = F.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="sum")
    assert error(got, expected) <= 1e-6
    mine, theirs = (torch.autograd.grad(value, weight)[0][:2] for value in (got, expected))
    assert error(mine, theirs) <= 1e-6


def test_the_squared_relu_equals_float64():
    torch.manual_seed(0)
    x, outer = torch.cat([torch.randn(99), torch.zeros(1)]).requires_grad_(), torch.randn(100)
    got, expected = squared_relu(x), x.double().clamp(min=0) ** 2
    assert error(got, expected) <= 1e-6
    assert error(*(torch.autograd.grad(y, x, outer.to(y.dtype))[0] for y in (got, expected))) <= 1e-6


def test_both_halves_of_the_loss_equal_float64():
    torch.manual_seed(0)
    logits, targets = torch.randn(5, 11), torch.randint(11, (5,))
    log_sums, picked = loss.measure_logits(logits, targets)
    expected = F.cross_entropy(exact := logits.double().requires_grad_(), targets, reduction="sum")
    assert error((log_sums - picked).sum(), expected) <= 1e-6
    assert error(loss.logits_to_gradient(logits, targets, log_sums, 1.0), *torch.autograd.grad(expected, exact)) <= 1e-6
