"""The local device's rates, measured."""

import os
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

import torch

from motley.hardware.machine import Hardware
from motley.kernels.attention import attention
from motley.kernels.documents import Documents

SECONDS = {"cuda": 1.5, "cpu": 0.2}  # for each figure, after as long again for a card to reach its power limit


def calibrated(base: Hardware, device: torch.device) -> Hardware:
    """`base` with the device's own memory and rates. One device cannot tell those of links."""
    gpu, seconds = device.type == "cuda", SECONDS[device.type]
    dtype = torch.bfloat16 if gpu else torch.float32
    if gpu:
        card = torch.cuda.get_device_properties(device)
        name, memory = card.name, card.total_memory
    else:
        name, memory = "CPU", os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return replace(
        base,
        name=name,
        device="cuda" if gpu else "cpu",
        memory_gib=round(memory / 2**30, 1),
        matmul_tflops=_rounded(matmul_tflops(device, dtype, seconds)),
        fp32_tflops=_rounded(matmul_tflops(device, torch.float32, seconds / 4)),
        attention_tflops=_rounded(_attention_tflops(device, dtype, seconds / 4)),
        memory_gbps=_rounded(_memory_gbps(device, seconds / 4)),
    )


def matmul_tflops(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    size = (8192 if dtype == torch.bfloat16 else 4096) if device.type == "cuda" else 256
    a, b = _noise((2, size, size), device, dtype)
    return 2 * size**3 * _per_second(lambda: a @ b, device, seconds) / 1e12


def _attention_tflops(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """Forward and backward, on a pack of two documents."""
    length, heads = (16384, 16) if device.type == "cuda" else (512, 2)
    inputs = [x.requires_grad_() for x in _noise((3, 2 * length, heads, 128), device, dtype)]
    documents = Documents.of([length] * 2, device)

    def both_ways() -> None:
        q, k, v = inputs
        torch.autograd.grad(attention(q, k, v, documents, None), inputs, v)

    return 14 * length**2 * heads * 128 * _per_second(both_ways, device, seconds) / 1e12


def _memory_gbps(device: torch.device, seconds: float) -> float:
    source, target = _noise((2, 2**28 if device.type == "cuda" else 2**24), device, torch.float32)
    return 2 * source.nbytes * _per_second(lambda: target.copy_(source), device, seconds) / 1e9


def _noise(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Zeros would draw less power, and run faster than real data."""
    return torch.randn(shape, device=device, dtype=dtype, generator=torch.Generator(device))


def _per_second(work: Callable[[], object], device: torch.device, seconds: float) -> float:
    def timed(repeats: int) -> float:
        started = perf_counter()
        for _ in range(repeats):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (perf_counter() - started) / repeats

    timed(1)
    repeats = max(round(seconds / timed(2)), 1)
    timed(repeats)
    return 1 / timed(repeats)


def _rounded(figure: float) -> float:
    return float(f"{figure:.3g}")
