"""Log-probabilities from the head against float64, and each objective on the tuned path against the CPU."""

import numpy as np
import pytest
import torch

from motley.kernels import loss
from motley.kernels.loss.log_probs import head_log_probs, head_top
from motley.kernels.main_grad import MainGrad
from tests import tiny
from tests.gpu.checks import GPU, assert_agrees_with_the_cpu, assert_steps_run_freely
from tests.objectives import rows
from tests.oracle import BF16, error, trainer_of

pytestmark = pytest.mark.gpu
VOCABULARY = 1000


def unsplit(statistics):
    return statistics


def head_inputs(tokens):
    torch.manual_seed(0)
    hidden = torch.randn(tokens, 64, device="cuda").bfloat16().requires_grad_()
    weight = torch.nn.Parameter((0.1 * torch.randn(VOCABULARY, 64, device="cuda")).bfloat16())
    return hidden, weight


@pytest.mark.parametrize("summed", [False, True], ids=["through autograd", "into a sum of earlier packs"])
@pytest.mark.parametrize("shape", [(0,), (300,), (0, 5), (300, 5)], ids=str)
def test_log_probs_take_any_gradient(shape, summed, monkeypatch):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cuda", 200_000)
    hidden, weight = head_inputs(shape[0])
    exact = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight)]
    targets = torch.randint(VOCABULARY, shape, device="cuda")
    incoming = torch.randn(shape, device="cuda")
    if summed:
        main_grad = MainGrad(weight)
        main_grad.single_pack = False
        main_grad.total = torch.ones_like(weight, dtype=torch.float32)

    got = head_log_probs(hidden, weight, targets, unsplit, VOCABULARY)
    columns = targets if targets.dim() == 2 else targets[:, None]
    expected = (exact[0] @ exact[1].T).log_softmax(dim=1).gather(1, columns).view(shape)
    got.backward(incoming)
    expected.backward(incoming.double())
    assert error(got.double(), expected) <= BF16
    assert error(hidden.grad.double(), exact[0].grad) <= 2 * BF16
    assert error((main_grad.total - 1 if summed else weight.grad).double(), exact[1].grad) <= 4 * BF16


def test_the_top_k_equal_float64():
    hidden, weight = head_inputs(300)
    log_probs, ids = head_top(hidden, weight, 7, unsplit, VOCABULARY)
    expected = (hidden.double() @ weight.double().T).log_softmax(dim=1)
    assert error(log_probs.double(), expected.topk(7).values) <= 1e-5
    assert error(log_probs.double(), expected.gather(1, ids)) <= 1e-5


@pytest.mark.parametrize("objective", rows.FOR)
def test_bf16_agrees_with_the_cpu_within_rounding(objective, recipe, tmp_path):
    """The step has several packs, so the head's gradient joins a sum in fp32."""
    assert_agrees_with_the_cpu(rows.FOR[objective](recipe, tmp_path), ["train.precision=bf16"], 8 * BF16, 32 * BF16)


def test_scores_in_bf16_agree_with_the_cpu(recipe, shelf):
    on_cpu, on_gpu = (rows.scores(recipe, shelf.data, *overrides, top_k=3) for overrides in ([], [GPU]))
    for name in ("logprobs", "top_logprobs"):
        got, expected = (np.concatenate([line[name] for line in lines]) for lines in (on_gpu, on_cpu))
        assert error(torch.tensor(got), torch.tensor(expected)) <= 2 * BF16


@pytest.mark.parametrize("objective", rows.FOR)
def test_later_steps_neither_recompile_nor_wait_for_the_device(objective, shelf, tmp_path):
    data = tiny.ragged(tmp_path, [1, 0, 3, 2, 0, 0, 1] * 60 + [0] * 3)
    recipe = tiny.recipe(shelf.llm(), shelf.encoder(), data, tmp_path / "run", batch_size=42)
    with trainer_of(rows.FOR[objective](recipe, tmp_path), GPU, "train.micro_tokens=800") as trainer:
        assert_steps_run_freely(trainer)
