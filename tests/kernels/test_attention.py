"""Attention on the CPU, against one masked softmax over the whole pack in float64."""

import pytest
import torch

from motley.kernels import attention as kernel
from motley.kernels.documents import Documents
from tests.oracle import error

PACKS = [(9,), (7, 7, 7), (1, 1, 12, 12, 12, 3, 12, 5, 5), (4, 11, 6), (3, 0, 0, 3)]


def assert_equals_float64(attend, lengths, kv_heads, sees):
    """`sees` says, from how far a key is behind its query, whether it counts."""
    torch.manual_seed(0)
    inputs = [torch.randn(sum(lengths), heads, 8, requires_grad=True) for heads in (4, kv_heads, kv_heads)]
    q, k, v = (x.double().repeat_interleave(4 // x.shape[1], dim=1) for x in inputs)
    rows, owner = torch.arange(sum(lengths)), torch.repeat_interleave(torch.tensor(lengths))
    seen = (owner[:, None] == owner) & sees(rows[:, None] - rows)
    scores = torch.einsum("qhc,khc->hqk", q, k).masked_fill(~seen, -torch.inf) / 8**0.5
    expected = torch.einsum("hqk,khc->qhc", scores.softmax(-1), v)
    got, outer = attend(*inputs, Documents.of(lengths, torch.device("cpu"))), torch.randn(expected.shape)
    mine, theirs = ((y, *torch.autograd.grad((y * outer).sum(), inputs)) for y in (got, expected))
    assert max(map(error, mine, theirs)) <= 1e-6


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("lengths", PACKS)
def test_a_token_sees_only_the_past_of_its_own_document(lengths, window, monkeypatch):
    monkeypatch.setattr(kernel, "QUERY_BLOCK", 4)
    assert_equals_float64(
        lambda *given: kernel.attention(*given, window), lengths, 2, lambda back: (back >= 0) & (back < (window or 99))
    )


@pytest.mark.parametrize("lengths", PACKS)
def test_an_encoders_token_sees_all_of_its_own_item(lengths):
    assert_equals_float64(kernel.attention_both_ways, lengths, 4, lambda back: True)
