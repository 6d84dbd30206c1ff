"""Measures the local device's sustained rates, for `motley plan --calibrate`."""

import os
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

import torch

from motley.hardware.machine import Hardware
from motley.kernels.attention import attention
from motley.kernels.documents import Documents

SECONDS = {"cuda": 1.5, "cpu": 0.2}  # for each figure, after as long again for a card to reach its power limit
HEAD_DIM = 128


def calibrated(base: Hardware, device: torch.device) -> Hardware:
    """`base` with the device's own memory and rates. The links keep theirs, which one device cannot measure."""
    on_gpu = device.type == "cuda"
    seconds = SECONDS[device.type]
    dtype = torch.bfloat16 if on_gpu else torch.float32
    if on_gpu:
        card = torch.cuda.get_device_properties(device)
        name = card.name
        memory_bytes = card.total_memory
    else:
        name = "CPU"
        memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return replace(
        base,
        name=name,
        device="cuda" if on_gpu else "cpu",
        memory_gib=round(memory_bytes / 2**30, 1),
        matmul_tflops=_three_digits(matmul_tflops(device, dtype, seconds)),
        fp32_tflops=_three_digits(matmul_tflops(device, torch.float32, seconds / 4)),
        attention_tflops=_three_digits(_attention_tflops(device, dtype, seconds / 4)),
        memory_gbps=_three_digits(_memory_gbps(device, seconds / 4)),
    )


def matmul_tflops(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """The rate of a product of two square matrices."""
    size = 256
    if device.type == "cuda":
        size = 8192 if dtype == torch.bfloat16 else 4096
    a, b = _noise((2, size, size), device, dtype)
    return 2 * size**3 * _calls_per_second(lambda: a @ b, device, seconds) / 1e12


def _attention_tflops(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """The rate of causal attention's forward and backward passes, on a pack of two documents."""
    length = 16384 if device.type == "cuda" else 512
    heads = 16 if device.type == "cuda" else 2
    inputs = [x.requires_grad_() for x in _noise((3, 2 * length, heads, HEAD_DIM), device, dtype)]
    documents = Documents.of([length] * 2, device)

    def forward_and_backward() -> None:
        q, k, v = inputs
        torch.autograd.grad(attention(q, k, v, documents, None), inputs, v)

    pairs = length**2  # of a query and a key: half of a square in each document
    flops = 14 * pairs * heads * HEAD_DIM  # two matmuls forward and five backward
    return flops * _calls_per_second(forward_and_backward, device, seconds) / 1e12


def _memory_gbps(device: torch.device, seconds: float) -> float:
    """The bandwidth of a copy, with its reads and writes counted together."""
    values = 2**28 if device.type == "cuda" else 2**24
    source, target = _noise((2, values), device, torch.float32)
    return 2 * source.nbytes * _calls_per_second(lambda: target.copy_(source), device, seconds) / 1e9


def _noise(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Random inputs, since zeros would draw less power, and run faster than real data."""
    return torch.randn(shape, device=device, dtype=dtype, generator=torch.Generator(device))


def _calls_per_second(work: Callable[[], object], device: torch.device, seconds: float) -> float:
    def seconds_per_call(repeats: int) -> float:
        started = perf_counter()
        for _ in range(repeats):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (perf_counter() - started) / repeats

    seconds_per_call(1)  # the first call compiles and allocates
    repeats = max(round(seconds / seconds_per_call(2)), 1)
    seconds_per_call(repeats)  # a card slows down once it reaches its power limit
    return 1 / seconds_per_call(repeats)


def _three_digits(figure: float) -> float:
    return float(f"{figure:.3g}")
