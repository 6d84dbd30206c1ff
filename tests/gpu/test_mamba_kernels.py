"""The Triton Mamba-2 kernels against float64, on the card itself."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from motley.kernels.documents import Documents
from motley.kernels.mamba.convolution import causal_convolution
from motley.kernels.mamba.gated_norm import gated_norm
from motley.kernels.mamba.scan import scan
from tests.kernels.mamba_oracles import (
    RAGGED,
    SCANS,
    ScanCase,
    assert_within,
    convolution_errors,
    norm_errors,
    recurrence,
)
from tests.oracle import BF16, error

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")
SCAN = 2 * BF16  # its matmuls round their operands too

NEMOTRON = ScanCase(heads=32, groups=2, head_dim=64, state=128)
WIDE_SCANS = {
    **{f"nemotron, {steps} steps": replace(NEMOTRON, steps=steps) for steps in ("usual", "tiny", "large", "mixed")},
    "nemotron, one document": replace(NEMOTRON, lengths=(1000,)),
    "many heads a group": ScanCase(heads=36, groups=2, head_dim=64, state=64),
    "heads of 80": ScanCase(heads=8, head_dim=80, state=128),
    "a state of 256": ScanCase(heads=8, head_dim=64, state=256),
}


@pytest.mark.parametrize("case", SCANS | WIDE_SCANS)
def test_the_scan_equals_a_float64_recurrence(case):
    assert_within((SCANS | WIDE_SCANS)[case].errors(CUDA, torch.bfloat16), SCAN)


@pytest.mark.parametrize(
    ("lengths", "channels", "width", "biased"),
    [(RAGGED, 1024, 4, True), (RAGGED, 300, 3, False), (RAGGED, 24, 2, True), ((1,), 1024, 4, True)],
)
def test_the_convolution_equals_a_float64_one_of_each_document(lengths, channels, width, biased):
    assert_within(convolution_errors(lengths, channels, width, biased, CUDA, torch.bfloat16), BF16)


@pytest.mark.parametrize(("groups", "group_width"), [(3, 20), (2, 512), (8, 960), (8, 1024), (1, 8192), (1, 16384)])
def test_the_gated_norm_equals_a_float64_one_of_each_group(groups, group_width):
    assert_within(norm_errors(131, groups, group_width, CUDA, torch.bfloat16), BF16)


@pytest.mark.parametrize(("groups", "group_width"), [(1, 128), (3, 20)])
def test_the_norm_before_the_gate_equals_a_float64_one(groups, group_width):
    assert_within(norm_errors(1031, groups, group_width, CUDA, torch.bfloat16, norm_first=True), BF16)


def test_fp32_keeps_its_precision():
    assert_within(NEMOTRON.errors(CUDA), 1e-5)
    assert_within(convolution_errors(RAGGED, 24, 4, True, CUDA), 1e-5)
    assert_within(norm_errors(50, 3, 20, CUDA), 1e-5)


def test_a_scan_reaches_beyond_32_bit_offsets():
    """The last document lies past element 2³¹ of x, y and their gradients."""
    lengths, (heads, head_dim, groups, state) = (2**18 + 40, 150), (128, 64, 8, 128)
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB")
    torch.manual_seed(0)
    normal, last = partial(torch.randn, sum(lengths), device=CUDA, dtype=torch.bfloat16), slice(lengths[0], None)
    x, dt, B, C = normal(heads, head_dim), normal(heads), normal(groups, state), normal(groups, state)
    A, D, dt_bias = -torch.logspace(-1, 1, heads).to(CUDA), torch.randn(heads).to(CUDA), torch.full([heads], -3.0)
    inputs = {"x": x, "dt": dt, "A": A, "B": B, "C": C, "D": D, "dt_bias": dt_bias.to(CUDA)}
    dy = normal(heads, head_dim)
    dy[: lengths[0]] = 0  # so that the gradients of A, D and dt_bias are the last document's too
    assert x[: lengths[0]].numel() > 2**31

    def of_last(value):
        return value[last] if value.dim() > 1 else value

    exact = [of_last(value).double().requires_grad_() for value in inputs.values()]
    y = scan(*(value.requires_grad_() for value in inputs.values()), Documents.of(lengths, CUDA))
    expected = recurrence(*exact, lengths[1:])
    got = torch.autograd.grad(y, list(inputs.values()), dy)
    wanted = torch.autograd.grad(expected, exact, dy[last].double())
    errors = {name: error(of_last(mine), theirs) for name, mine, theirs in zip(inputs, got, wanted, strict=True)}
    assert_within(errors | {"y": error(y[last], expected)}, SCAN)
    assert not got[0][: lengths[0]].any()


def mixer(projected, taps, bias, A, D, dt_bias, weight, documents):
    gate, mixed, dt = projected.split([64, 128, 8], dim=1)
    x, B, C = causal_convolution(mixed, taps, bias, documents).split([64, 32, 32], dim=1)
    y = scan(x.unflatten(1, (8, 8)), dt, A, B.unflatten(1, (2, 16)), C.unflatten(1, (2, 16)), D, dt_bias, documents)
    return gated_norm(y.flatten(1), gate, weight, 32, 1e-5)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_three_compile_once_for_all_packs_and_never_wait_for_the_host(recompute):
    torch.manual_seed(0)
    torch.compiler.reset()
    normal = partial(torch.randn, device=CUDA, dtype=torch.bfloat16)
    weights = [normal(128, 4), normal(128), -normal(8).float().exp(), normal(8).float(), normal(8).float(), normal(64)]
    compiled = torch.compile(mixer, dynamic=True, fullgraph=True)
    if recompute:
        compiled = partial(checkpoint, compiled, use_reentrant=False)

    def both_ways(function, inputs, documents, dy):
        y = function(*inputs, documents)
        return [y, *torch.autograd.grad(y, inputs, dy)]

    for turn, lengths in enumerate([RAGGED, (77,), (64, 64), (3,) * 200]):
        inputs = [value.requires_grad_() for value in (normal(sum(lengths), 200), *weights)]
        case = inputs, Documents.of(lengths, CUDA), normal(sum(lengths), 64)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            got = both_ways(compiled, *case)
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = both_ways(mixer, *case)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        for mine, theirs in zip(got, expected, strict=True):
            assert torch.equal(mine, theirs)
