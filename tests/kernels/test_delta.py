"""The chunked gated delta rule against its recurrence in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from motley.kernels.delta import CHUNK, gated_delta_rule
from motley.kernels.documents import Documents
from tests.kernels.delta_oracle import recurrence
from tests.oracle import BF16, error


def inputs_for(tokens, rates, dtype=torch.float32):
    """Each head decays at its own rate."""
    torch.manual_seed(0)
    q, k = torch.randn(2, tokens, 2, 16).to(dtype)
    v = torch.randn(tokens, len(rates), 8).to(dtype)
    log_decay = -F.softplus(torch.randn(tokens, len(rates))) * torch.tensor(rates)
    return [x.requires_grad_() for x in (q, k, v, log_decay, torch.rand(tokens, len(rates)))]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, BF16)])
@pytest.mark.parametrize(
    "lengths", [(1,), (CHUNK - 1,), (CHUNK,), (CHUNK + 1,), (1, 1, CHUNK - 2, 1, 3 * CHUNK + 5, 7)]
)
def test_the_rule_and_its_gradients_equal_float64(lengths, dtype, tolerance):
    inputs = inputs_for(sum(lengths), [1e-4, 0.02, 1.0, 300.0], dtype)
    exact = [x.detach().double().requires_grad_() for x in inputs]
    got = gated_delta_rule(*inputs, Documents.of(lengths, torch.device("cpu")))
    expected = recurrence(*exact, lengths)
    assert error(got, expected) <= tolerance
    outer = torch.randn_like(got)
    mine, theirs = torch.autograd.grad(got, inputs, outer), torch.autograd.grad(expected, exact, outer.double())
    for gradient, wanted in zip(mine, theirs, strict=True):
        assert error(gradient, wanted) <= tolerance if wanted.any() else not gradient.any()


def test_memory_is_linear_in_the_tokens():
    class Allocated(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            self.elements += result.numel() if isinstance(result, torch.Tensor) else 0
            return result

    def elements(tokens):
        inputs = inputs_for(tokens, [1.0, 1.0])
        with Allocated() as allocated:
            gated_delta_rule(*inputs, Documents.of([tokens], torch.device("cpu"))).sum().backward()
        return allocated.elements

    assert elements(32 * CHUNK) <= 4.1 * elements(8 * CHUNK)
