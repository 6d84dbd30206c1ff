# mypy: disable-error-code="no-untyped-def"
"""Rounding to fp8 in both of the layouts that its matmuls need, from one reading."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILING: dict[str, Any] = {"ROWS": 128, "COLUMNS": 128, "num_warps": 8}


@triton.jit
def _round(
    x, unit, plain, turned, rows, WIDTH: tl.constexpr, TURNS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    cells, inside = row[:, None] * WIDTH + column[None, :], (row[:, None] < rows) & (column[None, :] < WIDTH)
    values = (tl.load(x + cells, mask=inside).to(tl.float32) * (1 / tl.load(unit))).to(plain.dtype.element_ty)
    tl.store(plain + cells, values, mask=inside)
    if TURNS:
        inside_turned = (column[:, None] < WIDTH) & (row[None, :] < rows)
        tl.store(turned + column[:, None] * rows + row[None, :], tl.trans(values), mask=inside_turned)


def rounded(x: Tensor, unit: Tensor, dtype: torch.dtype, turns: bool) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    plain, turned = torch.empty_like(x, dtype=dtype), x.new_empty((width * turns, rows), dtype=dtype)
    grid = (triton.cdiv(width, TILING["COLUMNS"]), triton.cdiv(rows, TILING["ROWS"]))
    _round[grid](x, unit, plain, turned if turns else plain, rows, width, turns, **TILING)
    return plain, turned
