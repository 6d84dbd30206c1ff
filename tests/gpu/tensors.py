"""Random inputs for kernels, and their float64 copies."""

import torch


def noise(*shape):
    return torch.randn(shape, device="cuda").bfloat16().requires_grad_()


def exactly(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]
