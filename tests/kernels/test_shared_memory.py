"""Kernels that are not for Hopper alone fit the shared memory of consumer cards. They are compiled, and not run."""

from types import SimpleNamespace

import pytest
import torch

from motley.kernels import delta
from motley.kernels.documents import Documents
from motley.kernels.lora.gated import MAX_RANK, RANK_MULTIPLE
from motley.kernels.norm import TRITON_MAX_WIDTH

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
        compiled = run(kernel, *arguments, warmup=True, **options)
        needs[kernel.__name__] = max(compiled.metadata.shared, needs.get(kernel.__name__, 0))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return needs


def rows(*shape):
    return torch.empty(TOKENS, *shape, dtype=torch.bfloat16)


def assert_fit(shared_bytes, *among_them):
    assert {f"_{name}_kernel" for name in among_them} <= shared_bytes.keys()
    assert max(shared_bytes.values()) <= CONSUMER_BYTES, shared_bytes


def test_the_delta_rule_fits(shared_bytes):
    q, k, v = rows(16, 128), rows(16, 128), rows(32, 128)
    tiles = DOCUMENTS.tiles, DOCUMENTS.first_tiles
    y, *chunks = delta._delta_rule(q, k, v, rows(32).float(), rows(32).float(), *tiles)
    delta._delta_rule_backward(y, q, k, v, *chunks, *tiles)
    assert_fit(shared_bytes, "delta_prepare", "delta_forward", "delta_both_walks", "delta_gradients")


def test_the_scan_and_its_convolution_and_norm_fit(shared_bytes):
    from motley.kernels.mamba import convolution_triton, gated_norm_triton, scan_triton, scan_triton_backward

    positions = torch.empty(TOKENS, dtype=torch.int32)
    x, by_head, grouped = rows(128, 64), torch.empty(128), rows(8, 128)
    inputs = x, rows(128), by_head, grouped, grouped, by_head, by_head, positions, 0.0, 1.0
    scan_triton_backward.backward(scan_triton.forward(*inputs), *inputs)
    x = x.flatten(1)
    inputs = x, x.new_empty(8192, 4), None, positions
    convolution_triton.backward(convolution_triton.forward(*inputs), *inputs)
    for group_width in (1024, 8192):
        inputs = x, x, x[0], group_width, 1e-5, False
        gated_norm_triton.backward(gated_norm_triton.forward(*inputs), *inputs)
    assert_fit(shared_bytes, "convolution_backward", "gated_norm_backward", "chunk_scan", "state_passing")


def test_the_other_kernels_with_matmuls_or_pipelined_loops_fit(shared_bytes):
    from motley.kernels.lora import gated_triton
    from motley.kernels.main_grad import main_grad_triton
    from motley.kernels.norm import norm_triton

    x = rows(TRITON_MAX_WIDTH)
    norm_triton.backward(x, x, x, x[0], 1e-6, is_layer_norm=True)
    ends = torch.empty(4, dtype=torch.int32)
    main_grad_triton.grouped_wgrad(torch.empty(4 * 768, 2048), rows(768), rows(2048), ends, overwrite=False)
    for rank in (RANK_MULTIPLE, MAX_RANK):
        wide = x.new_empty(3, TRITON_MAX_WIDTH, rank)
        gated_triton.swiglu(x, x, rows(2 * rank), wide)
        gated_triton.swiglu_backward(x, x, x, rows(3 * rank), wide)
    assert_fit(shared_bytes, "norm_backward", "grouped_wgrad", "adapted_swiglu", "adapted_swiglu_backward")
