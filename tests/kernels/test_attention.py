"""Attention on the CPU, against one masked softmax over the whole pack in float64."""

import pytest
import torch

from motley.kernels import attention as kernel
from motley.kernels.documents import Documents
from tests.oracle import error

PACKS = [(9,), (7, 7, 7), (1, 1, 12, 12, 12, 3, 12, 5, 5), (4, 11, 6), (3, 0, 0, 3)]


def beside_float64(lengths, heads, kv_heads, channels, window=None, causal=True):
    """Motley's result and its three gradients, then the oracle's."""
    torch.manual_seed(0)
    inputs = [torch.randn(sum(lengths), count, channels, requires_grad=True) for count in (heads, kv_heads, kv_heads)]
    documents = Documents.of(lengths, torch.device("cpu"))
    got = kernel.attention(*inputs, documents, window) if causal else kernel.bidirectional_attention(*inputs, documents)

    q, k, v = (x.double().repeat_interleave(heads // x.shape[1], dim=1) for x in inputs)
    rows, owner = torch.arange(sum(lengths)), torch.repeat_interleave(torch.tensor(lengths))
    seen, behind = owner[:, None] == owner, rows[:, None] - rows
    if causal:
        seen &= (behind >= 0) & (behind < (window or len(rows)))
    scores = torch.einsum("qhc,khc->hqk", q, k).masked_fill(~seen, -torch.inf) / channels**0.5
    expected, outer = torch.einsum("hqk,khc->qhc", scores.softmax(-1), v), torch.randn_like(got)
    return [(y, *torch.autograd.grad(y, inputs, outer.to(y.dtype))) for y in (got, expected)]


@pytest.mark.parametrize("window", [None, 1, 5, 40])
def test_attention_equals_a_float64_softmax_under_a_mask(window, monkeypatch):
    monkeypatch.setattr(kernel, "QUERY_BLOCK", 8)
    (got, *mine), (expected, *theirs) = beside_float64([1, 30, 8, 17], 6, 2, 16, window)
    assert error(got, expected) <= 1e-6
    assert error(*(torch.cat(parts, dim=1) for parts in (mine, theirs))) <= 1e-6


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("lengths", PACKS)
def test_a_token_sees_only_the_past_of_its_own_document(lengths, window, monkeypatch):
    monkeypatch.setattr(kernel, "QUERY_BLOCK", 4)
    assert max(map(error, *beside_float64(lengths, 4, 2, 8, window))) <= 1e-6


@pytest.mark.parametrize("lengths", PACKS)
def test_an_encoders_token_sees_all_of_its_own_item(lengths):
    assert max(map(error, *beside_float64(lengths, 4, 4, 8, causal=False))) <= 1e-6
