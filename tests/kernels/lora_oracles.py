"""The operators of `kernels/lora` beside the same sums in float64, with merged weights and plain autograd."""

import torch
import torch.nn.functional as F

from motley.kernels import nf4
from motley.kernels.lora import Adapter, frozen_linear, joined_adapter
from motley.kernels.lora.gated import adapted_feed_forward
from tests.oracle import error


def joined_layers(x, weights, adapters, bias):
    return frozen_linear(x, weights, bias, joined_adapter(adapters))


def exact_joined_layers(x, merged, bias):
    return F.linear(x, torch.cat(merged), bias.double())


def feed_forward(x, weights, adapters, _bias):
    return adapted_feed_forward(x, weights, adapters)


def exact_feed_forward(x, merged, _bias):
    gate, up, down = merged
    return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T


def worst_error(operator, exact, rows, shapes, rank, packed, **like):
    """Of the result and all gradients. An adapter's term is as large as its weight's, so that its faults show."""
    torch.manual_seed(0)

    def noise(*shape):
        return (torch.randn(shape, **like) / shape[-1] ** 0.5).requires_grad_()

    x = torch.randn(rows, shapes[0][1], **like).requires_grad_()
    weights = [noise(*shape).detach() for shape in shapes]
    if packed:
        weights = [nf4.quantize(weight) for weight in weights]
    adapters = [Adapter(noise(rank, inputs), noise(outputs, rank)) for outputs, inputs in shapes]
    bias = torch.randn(sum(outputs for outputs, _ in shapes), **like)
    leaves = [x, *(matrix for adapter in adapters for matrix in adapter)]
    y = operator(x, weights, adapters, bias)
    dy = torch.randn_like(y)
    got = [y, *torch.autograd.grad(y, leaves, dy)]

    leaves = [leaf.detach().double().requires_grad_() for leaf in leaves]
    values = [nf4.dense(weight.cpu(), x.dtype).to(x.device).double() for weight in weights]
    merged = [weight + b @ a for weight, a, b in zip(values, leaves[1::2], leaves[2::2], strict=True)]
    y = exact(leaves[0], merged, bias)
    expected = [y, *torch.autograd.grad(y, leaves, dy.double())]
    return max(error(mine.double(), theirs) for mine, theirs in zip(got, expected, strict=True))
