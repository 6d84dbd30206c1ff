"""The kernels for frozen layers with adapters, against float64."""

import pytest
import torch

from motley.kernels import nf4
from tests.kernels.lora_oracles import exact_feed_forward, exact_joined_layers, feed_forward, joined_layers, worst_error
from tests.oracle import BF16

pytestmark = pytest.mark.gpu
ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}


def mlp(inner):
    return [(inner, 256), (inner, 256), (256, inner)]


@pytest.mark.parametrize("packed", [False, True])
def test_joined_projections_with_adapters(packed):
    shapes = [(512, 256), (128, 256), (128, 256)]
    assert worst_error(joined_layers, exact_joined_layers, 333, shapes, 16, packed, **ON_GPU) < 2 * BF16


@pytest.mark.parametrize(
    ("rows", "inner", "rank", "packed"),
    [(1000, 2240, 16, False), (19, 2240, 4, False), (1000, 2240, 8, True), (333, 1100, 32, False)],
)
def test_a_gated_layer_with_adapters(rows, inner, rank, packed):
    assert worst_error(feed_forward, exact_feed_forward, rows, mlp(inner), rank, packed, **ON_GPU) < 3 * BF16


def test_a_compiled_gated_layer_with_adapters():
    compiled = torch.compile(feed_forward, fullgraph=True)
    assert worst_error(compiled, exact_feed_forward, 1000, mlp(2240), 16, False, **ON_GPU) < 3 * BF16


@pytest.mark.parametrize("shape", [(37, 192), (512, 3584)])
def test_nf4_has_the_same_bytes_and_values_as_on_the_cpu(shape):
    weight = torch.randn(shape)
    weight[0, :64] = 0
    packed = nf4.quantize(weight)
    assert torch.equal(nf4.quantize(weight.cuda()).cpu(), packed)
    for dtype in (torch.bfloat16, torch.float32):
        assert torch.equal(nf4.dequantize(packed.cuda(), dtype).cpu(), nf4.dequantize(packed, dtype))
