"""Frozen layers with adapters: their values, and what a compiled layer keeps and recomputes."""

from collections import Counter

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from motley.kernels import nf4
from motley.kernels.lora import Adapter, frozen_linear
from tests.kernels.lora_oracles import exact_feed_forward, exact_joined_layers, feed_forward, joined_layers, worst_error

QKV = [(96, 64), (32, 64), (32, 64)]
MLP = [(192, 64), (192, 64), (64, 192)]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("rank", [3, 16])
def test_results_and_gradients_are_those_of_merged_weights(rank, packed):
    assert worst_error(joined_layers, exact_joined_layers, 37, QKV, rank, packed) < 1e-6
    assert worst_error(feed_forward, exact_feed_forward, 37, MLP, rank, packed) < 1e-6


def test_a_packed_weight_without_an_adapter_takes_inputs_of_any_shape():
    weight = nf4.quantize(torch.randn(8, 64))
    x = torch.randn(2, 5, 64, requires_grad=True)
    y = frozen_linear(x, [weight], None)
    expected = x @ nf4.dequantize(weight, torch.float32).T
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(
        torch.autograd.grad(y.square().sum(), x), torch.autograd.grad(expected.square().sum(), x)
    )


def test_an_input_that_was_cast_to_a_packed_weights_dtype_is_refused():
    weight = nf4.quantize(torch.randn(8, 64))
    with pytest.raises(TypeError, match=r"leave llm\.quantize out"):
        frozen_linear(torch.randn(2, 64).to(weight.dtype), [weight], None)


def test_a_recomputed_layer_keeps_only_its_input_and_skips_its_activation_and_last_matmul():
    graphs = []

    def note(graph, _inputs):
        graphs.append(graph.graph)
        return make_boxed_func(graph)

    weights = [nf4.quantize(torch.randn(shape)) for shape in MLP]
    adapters = [Adapter(torch.randn(4, inputs), torch.randn(outputs, 4).requires_grad_()) for outputs, inputs in MLP]
    backend = aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition)

    @torch.compile(backend=backend, fullgraph=True)
    def layer(x):
        return checkpoint(lambda x: x + feed_forward(x, weights, adapters, None), x, use_reentrant=False)

    layer(torch.randn(37, 64, requires_grad=True)).sum().backward()
    forward, backward = graphs
    _result, *kept = forward.output_node().args[0]
    assert {node.op for node in kept} == {"placeholder"}
    calls = Counter(str(node.target) for node in backward.nodes)
    assert calls["motley.frozen_outputs.default"] == 2
    assert calls["motley.adapted_swiglu.default"] == 0
