"""The head and its loss, against float64."""

import pytest
import torch
import torch.nn.functional as F

from motley.kernels import loss
from motley.kernels.main_grad import MainGrad
from motley.kernels.triton_operator import on_hopper
from tests.gpu.tensors import exactly, noise
from tests.oracle import BF16, error

pytestmark = pytest.mark.gpu


@pytest.fixture
def hopper():
    if not on_hopper():
        pytest.skip("other cards round the logits to bf16")


@pytest.mark.parametrize("rows", [0, 1, 300])
def test_the_triton_loss_equals_float64(rows, monkeypatch):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cuda", 10**6)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(n, 32, device="cuda", requires_grad=True) for n in (rows, 9001))
    targets = torch.randint(9001, (rows,), device="cuda")
    got = loss.head_loss(hidden, weight, targets, 0.01, lambda measures: measures, 9001)
    expected = 0.01 * F.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="sum")
    assert error(got, expected) <= 1e-6
    for mine, theirs in zip(*(torch.autograd.grad(value, (hidden, weight)) for value in (got, expected)), strict=True):
        assert error(mine, theirs) <= 1e-5


def test_the_triton_loss_takes_logits_that_rise_along_the_row_beyond_the_range_of_exp():
    torch.manual_seed(0)
    hidden = torch.tensor([[1.0], [0.1], [-1.0]], device="cuda", requires_grad=True)
    weight = (64 * (torch.arange(20000, device="cuda") // 4000) + torch.randint(-3, 3, (20000,), device="cuda")).float()
    weight, targets = weight[:, None].requires_grad_(), torch.tensor([5, 19999, 9000], device="cuda")
    got = loss.head_loss(hidden, weight, targets, 1.0, lambda measures: measures, 20000)
    expected = F.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="sum")
    assert error(got, expected) <= 1e-6
    mine, theirs = (torch.autograd.grad(value, (hidden, weight)) for value in (got, expected))
    assert max(map(error, mine, theirs)) <= 2**-15  # fp32's step at a logit of 256


def assert_equals_float64(got, hidden, weight, targets):
    exact = exactly(hidden, weight)
    expected = F.cross_entropy(exact[0] @ exact[1].T, targets, reduction="sum")
    assert error(got, expected) <= 1e-5
    assert max(map(error, torch.autograd.grad(got, (hidden, weight)), torch.autograd.grad(expected, exact))) <= 2 * BF16


@pytest.mark.parametrize("spread", [1, 8, 200])
@pytest.mark.parametrize(
    ("rows", "size", "width"), [(1, 8, 8), (300, 9000, 200), (2500, 1152, 64), (129, 512, 2048), (200, 2000, 4096)]
)
def test_the_head_that_exponentiates_equals_float64(rows, size, width, spread, hopper):
    """Some rows' logits spread wider than the rest's: past the leeway of their shift, or past the range of exp."""
    torch.manual_seed(0)
    hidden, weight = noise(rows, width).detach() / width**0.5, noise(size, width)
    hidden[5::700] *= spread
    targets = torch.randint(size, (rows,), device="cuda")
    got = loss.head_loss(hidden.requires_grad_(), weight, targets, 1.0, lambda measures: measures, size)
    assert_equals_float64(got, hidden, weight, targets)


def test_a_vocabulary_of_248_320_equals_float64_over_several_chunks(hopper):
    """Together, the chunks have more than 2³¹ logits. Float64 takes them a few rows at a time."""
    torch.manual_seed(0)
    rows, size, width = 9000, 248320, 256
    hidden, weight = (noise(rows, width).detach() / width**0.5).requires_grad_(), noise(size, width)
    targets = torch.randint(size - 1000, size, (rows,), device="cuda")
    got = loss.head_loss(hidden, weight, targets, 1.0, lambda measures: measures, size)
    exact, expected = exactly(hidden, weight), 0
    for some_rows, their_targets in zip(exact[0].split(500), targets.split(500), strict=True):
        their_loss = F.cross_entropy(some_rows @ exact[1].T, their_targets, reduction="sum")
        their_loss.backward()
        expected += their_loss.detach()
    assert error(got, expected) <= 1e-5
    assert max(map(error, torch.autograd.grad(got, (hidden, weight)), (x.grad for x in exact))) <= 2 * BF16


def test_columns_past_the_vocabulary_do_not_count_where_all_logits_are_far_below_zero(hopper):
    torch.manual_seed(0)
    for size in (136, 384):
        hidden, weight = noise(70, 16).detach() / 4, noise(size, 16).detach()
        hidden[:, 0], weight[:, 0], targets = 1, -100, torch.randint(size, (70,), device="cuda")
        got = loss.head_loss(hidden, weight, targets, 1.0, lambda measures: measures, size)
        assert error(got, F.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="sum")) <= 1e-5


def test_a_certain_token_has_no_loss_and_no_gradient(hopper):
    torch.manual_seed(0)
    weight, targets = noise(1000, 2048), torch.randint(1000, (300,), device="cuda")
    hidden = (weight[targets].detach() / 23).requires_grad_()
    got = loss.head_loss(hidden, weight, targets, 1.0, lambda measures: measures, 1000)
    assert got == 0
    assert torch.autograd.grad(got, hidden)[0].abs().max() < 1e-20


def test_a_slice_of_the_vocabulary_takes_targets_outside_it(hopper):
    torch.manual_seed(0)
    hidden, weight, targets = noise(200, 64), noise(1200, 64), torch.randint(1200, (200,), device="cuda")
    logits = hidden.detach().double() @ weight.detach().double().T

    def share(start, end):
        others = logits.clone()
        others[:, start:end] = -torch.inf
        picked = others.gather(1, targets[:, None])[:, 0].nan_to_num(neginf=0).float()

        def combine(own):
            return torch.stack([own[0].logaddexp(others.logsumexp(dim=1).float()), own[1] + picked])

        return loss.head_loss(hidden, weight[start:end], targets - start, 1.0, combine, 600)

    first, second = share(0, 600), share(600, 1200)
    assert_equals_float64(first + second - second.detach(), hidden, weight, targets)


@pytest.mark.parametrize("incoming", [[None], [-0.5], [None, None], [2.0, -3.0], [None, 0.0, 0.25]], ids=str)
def test_a_head_with_a_main_grad_honours_each_packs_incoming_gradient(incoming, monkeypatch):
    """None stands for the unit gradient that the engine passes."""
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cuda", 10**5)
    torch.manual_seed(0)
    weight = torch.nn.Parameter(noise(1000, 64).detach())
    main_grad = MainGrad(weight)
    main_grad.single_pack = len(incoming) == 1
    (exact_weight,) = exactly(weight)
    for factor in incoming:
        hidden, targets = (noise(300, 64).detach() / 8).requires_grad_(), torch.randint(1000, (300,), device="cuda")
        got = loss.head_loss(hidden, weight, targets, 0.01, lambda statistics: statistics, 1000)
        got.backward(loss.unit_gradient(got.device) if factor is None else torch.tensor(factor, device="cuda"))
        (exact_hidden,) = exactly(hidden)
        expected = 0.01 * F.cross_entropy(exact_hidden @ exact_weight.T, targets, reduction="sum")
        (expected * (1 if factor is None else factor)).backward()
        assert error(hidden.grad, exact_hidden.grad) <= 2 * BF16
    assert main_grad.total.dtype == (torch.bfloat16 if main_grad.single_pack else torch.float32)
    assert error(main_grad.total, exact_weight.grad) <= 2 * BF16
