"""Copying rows to their places in a buffer, and summing them back from there.

`places` is [rows, choices]. An entry at or past the buffer's length stands for no place.
"""

import torch
from torch import Tensor


def spread_rows(rows: Tensor, places: Tensor, length: int) -> Tensor:
    """A buffer with a copy of each row at each of its places."""
    if rows.is_cuda and len(rows):
        from motley.kernels.moe import moe_triton

        return moe_triton.spread_rows(rows.contiguous(), places.contiguous(), length)
    row, choice = (places < length).nonzero(as_tuple=True)
    buffer = rows.new_empty((length, rows.shape[1]))
    buffer[places[row, choice]] = rows[row]
    return buffer


def collect_rows(buffer: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each row, the sum in fp32 of what the buffer holds at its places, times `weights` of the same shape."""
    if buffer.is_cuda and len(places):
        from motley.kernels.moe import moe_triton

        return moe_triton.collect_rows(buffer, places.contiguous(), weights)
    with_zeros = torch.cat([buffer.float(), buffer.new_zeros((1, buffer.shape[1]), dtype=torch.float32)])
    terms = with_zeros[places.clamp(max=len(buffer))]  # [rows, choices, width]
    if weights is not None:
        terms = terms * weights[:, :, None]
    return terms.sum(dim=1).to(buffer.dtype)
