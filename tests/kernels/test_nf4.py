"""nf4 against bitsandbytes."""

import bitsandbytes.functional as bnb
import pytest
import torch

from motley.kernels import nf4
from motley.models.quantization import QuantizedFill


@pytest.fixture(scope="module")
def weight():
    torch.manual_seed(0)
    values = torch.randn(300, 640) * torch.logspace(-8, 3, 300)[:, None]
    values[0, :64] = 0
    values[1, 64:128] = -values[1, 64:128].abs()
    return values


def test_codes_scales_and_values_are_those_of_bitsandbytes(weight):
    codes, state = bnb.quantize_4bit(weight.bfloat16(), blocksize=64, quant_type="nf4")
    packed = nf4.quantize(weight)
    assert torch.equal(packed[:, :320].flatten(), codes.flatten())
    assert torch.equal(packed[:, 320:].contiguous().view(torch.bfloat16).flatten()[1:].float(), state.absmax[1:])
    for dtype in (torch.bfloat16, torch.float32):
        assert torch.equal(nf4.dequantize(packed, dtype), bnb.dequantize_4bit(codes, state).to(dtype))


def test_quantizing_its_own_values_gives_the_same_bytes(weight):
    packed = nf4.quantize(weight)
    assert torch.equal(nf4.quantize(nf4.dequantize(packed, torch.bfloat16)), packed)


def test_any_box_has_the_values_that_it_has_in_the_whole(weight):
    box = slice(7, 19), slice(70, 200)
    assert torch.equal(
        QuantizedFill(weight.__getitem__)(box), nf4.dequantize(nf4.quantize(weight), torch.bfloat16)[box]
    )
