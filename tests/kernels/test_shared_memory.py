"""Kernels that are not for Hopper alone fit the shared memory of consumer cards. They are compiled, and not run."""

from types import SimpleNamespace

import pytest
import torch

from motley.kernels import delta
from motley.kernels.documents import Documents

triton = pytest.importorskip("triton")
CONSUMER_BYTES = 99 * 1024
DOCUMENTS = Documents.of([100, 28], torch.device("cpu"))
TOKENS = sum(DOCUMENTS.lengths)


@pytest.fixture
def shared_bytes(monkeypatch):
    """By kernel, what the launches of this test would need on an RTX 3090."""
    target = triton.backends.compiler.GPUTarget("cuda", 86, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: target, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setattr(type(triton.runtime.driver), "active", driver)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 6))
    needs = {}
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        needs[kernel.__name__] = run(kernel, *arguments, warmup=True, **options).metadata.shared

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return needs


def rows(*shape):
    return torch.empty(TOKENS, *shape, dtype=torch.bfloat16)


def test_the_delta_rule_fits(shared_bytes):
    q, k, v = rows(16, 128), rows(16, 128), rows(32, 128)
    tiles = DOCUMENTS.tiles, DOCUMENTS.first_tiles
    y, *chunks = delta._delta_rule(q, k, v, rows(32).float(), rows(32).float(), *tiles)
    delta._delta_rule_backward(y, q, k, v, *chunks, *tiles)
    assert len(shared_bytes) == 4
    assert max(shared_bytes.values()) <= CONSUMER_BYTES, shared_bytes
