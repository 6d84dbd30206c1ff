"""Random inputs for kernels, and their float64 copies."""

import torch


def noise(*shape):
    return torch.randn(shape, device="cuda").bfloat16().requires_grad_()


def exactly(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def bytes_of_tensors():
    """`memory_allocated` counts whole blocks, and one that an earlier test has freed may be 1 MiB too large."""
    return torch.cuda.memory_stats()["requested_bytes.all.current"]
