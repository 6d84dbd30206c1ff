"""The plain Mamba-2 kernels against float64. The GPU tests use the same oracles and cases."""

import pytest
import torch

from motley.kernels.documents import Documents
from motley.kernels.mamba.scan import scan
from tests.kernels.mamba_oracles import (
    RAGGED,
    SCANS,
    ScanCase,
    assert_within,
    convolution_errors,
    norm_errors,
)


@pytest.mark.parametrize("case", SCANS)
def test_the_scan_equals_a_float64_recurrence(case):
    assert_within(SCANS[case].errors(), 1e-5)


def test_the_scan_of_bf16_is_within_one_rounding():
    assert_within(ScanCase().errors(dtype=torch.bfloat16), 2**-8)


def test_autocast_leaves_the_scan_in_fp32():
    inputs, documents = ScanCase().inputs("cpu", torch.float32), Documents.of(RAGGED, torch.device("cpu"))
    with torch.autocast("cpu", torch.bfloat16):
        got = scan(**inputs, documents=documents)
    assert torch.equal(got, scan(**inputs, documents=documents))


@pytest.mark.parametrize("lengths", [RAGGED, (1,), (2, 1)])
@pytest.mark.parametrize(("width", "biased"), [(1, True), (2, False), (3, True), (4, True), (4, False), (6, True)])
def test_the_convolution_equals_a_float64_one_of_each_document(lengths, width, biased):
    assert_within(convolution_errors(lengths, 24, width, biased), 1e-6)


@pytest.mark.parametrize(("tokens", "groups", "group_width"), [(50, 1, 64), (50, 3, 20), (1, 2, 960)])
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_gated_norm_equals_a_float64_one_of_each_group(tokens, groups, group_width, norm_first):
    assert_within(norm_errors(tokens, groups, group_width, norm_first=norm_first), 1e-6)
