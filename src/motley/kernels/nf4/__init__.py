"""QLoRA's 4-bit NormalFloat, with the same codes and scales as bitsandbytes gives a bf16 weight.

Each block of 64 values in a row is divided by its largest magnitude, its scale, and each value becomes the number of
the nearest of 16 levels. A packed weight is one tensor of bytes. A row holds its codes, two to a byte with the first in
the high half, and then its scales. So whatever moves or cuts weights by rows needs to know nothing of the format.

A scale is one of the weight's own bf16 values, so bf16 holds it exactly. That makes 4.25 bits a value, without the
second, lossy quantization of the scales that bitsandbytes offers.
"""

from functools import cache

import torch
from torch import Tensor

BLOCK = 64
CODE_BYTES = BLOCK // 2  # of a block
BLOCK_BYTES = CODE_BYTES + torch.bfloat16.itemsize
LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


@cache
def _levels(device: torch.device) -> Tensor:
    return torch.tensor(LEVELS, dtype=torch.float32, device=device)


def packed_columns(inputs: int) -> int:
    return inputs // BLOCK * BLOCK_BYTES


def is_packed(weight: Tensor) -> bool:
    return weight.dtype == torch.uint8


def count_inputs(weight: Tensor) -> int:
    """Of a weight that may be packed."""
    return weight.shape[1] // BLOCK_BYTES * BLOCK if is_packed(weight) else weight.shape[1]


def dense(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of a weight that may be packed."""
    return dequantize(weight, dtype) if is_packed(weight) else weight


def quantize(weight: Tensor) -> Tensor:
    """Packs [rows, inputs], after rounding them to bf16. Every device gives the same bytes."""
    blocks = weight.bfloat16().float().unflatten(1, (-1, BLOCK))
    scales = blocks.abs().amax(dim=2, keepdim=True)
    normed = blocks * scales.clamp(min=torch.finfo(torch.float32).tiny).reciprocal()
    levels = _levels(weight.device)
    codes = torch.bucketize(normed.contiguous(), (levels[:-1] + levels[1:]) / 2, out_int32=True)
    codes = codes.to(torch.uint8).flatten(1)
    pairs = codes[:, 0::2] << 4 | codes[:, 1::2]
    return torch.cat([pairs, scales.bfloat16().view(torch.uint8).flatten(1)], dim=1)


def dequantize(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Each level times its scale, rounded to bf16. So a weight has the same values in every `dtype`."""
    inputs = count_inputs(packed)
    levels = _levels(packed.device)
    if packed.is_cuda:
        from motley.kernels.nf4 import nf4_triton  # Triton comes only with torch's GPU builds

        return nf4_triton.dequantize(packed.contiguous(), levels, inputs, dtype)
    pairs, scales = packed.tensor_split([inputs // 2], dim=1)
    by_byte = torch.cartesian_prod(levels, levels)  # [256, 2]
    blocks = by_byte[pairs.int()].view(len(packed), inputs // BLOCK, BLOCK)
    return blocks.mul_(scales.view(torch.bfloat16)[:, :, None]).flatten(1).bfloat16().to(dtype)
