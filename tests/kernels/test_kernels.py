import pytest
import torch
import torch.nn.functional as F

from motley.kernels import loss, main_grad
from motley.kernels.mlp.activations import squared_relu
from tests.oracle import error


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


def test_a_loss_on_each_tokens_log_probability_equals_float64(monkeypatch):
    """A clipped ratio with signed weights, cut into chunks of unlike sizes."""
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 700)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(count, 8, requires_grad=True) for count in (50, 101))
    targets, advantages = torch.randint(101, (50,)), torch.randn(50)
    exact = -F.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="none")
    before = exact.detach().float() + 0.2 * torch.randn(50)

    def clipped(log_probs, rows):
        return advantages[rows] * (log_probs - before[rows]).exp().clamp(0.8, 1.2)

    got = -2 * loss.head_loss(hidden, weight, targets, 0.1, lambda statistics: statistics, 101, clipped)
    expected = -0.2 * clipped(exact, slice(None)).sum()
    assert error(got, expected) <= 1e-5
    for mine, theirs in zip(*(torch.autograd.grad(value, (hidden, weight)) for value in (got, expected)), strict=True):
        assert error(mine, theirs) <= 1e-5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_small_gradients_that_are_added_together_equal_float64(device, monkeypatch):
    """More of them wait than may, one weight gets two in a pass, and a failed pass leaves nothing for the next."""
    monkeypatch.setattr(main_grad, "MAX_WAITING_NUMEL", 100)
    torch.manual_seed(0)
    weights = [torch.zeros(size, 5, dtype=torch.bfloat16, device=device, requires_grad=True) for size in (3, 9, 30, 1)]
    sums = [main_grad.MainGrad(weight) for weight in weights]
    expected = [torch.zeros_like(weight, dtype=torch.float64) for weight in weights]
    for _ in range(3):
        with main_grad.small_gradients_together():
            for number in (0, 0, 1, 2, 3):
                gradient = torch.randn_like(weights[number])
                expected[number] += gradient
                weights[number].backward(gradient)
        with pytest.raises(MemoryError), main_grad.small_gradients_together():
            weights[0].backward(torch.ones_like(weights[0]))
            raise MemoryError
    assert max(error(own.total, wanted) for own, wanted in zip(sums, expected, strict=True)) <= 1e-7
