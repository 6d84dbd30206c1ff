# mypy: disable-error-code="no-untyped-def"
"""The experts' weight gradients on Hopper, as one persistent matmul."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from motley.kernels.matmul_hopper import (
    BLOCK_K,
    BLOCK_M,
    BLOCK_N,
    MATMUL_CONFIG,
    QUARTER_N,
    block_shape,
    persistent_grid,
    split_quarters,
)


@triton.jit
def _grouped_wgrad_hopper_kernel(
    total_desc, dy_desc, x_desc, ends_ptr,
    OVERWRITE: tl.constexpr, EXPERTS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """An expert's gradient is [M outputs, N inputs]. K runs over the expert's rows."""
    num_pid_n: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tiles_per_expert: tl.constexpr = num_pid_n * ((M + BLOCK_M - 1) // BLOCK_M)
    for tile_id in tl.range(tl.program_id(0), EXPERTS * tiles_per_expert, tl.num_programs(0), flatten=True):
        expert = tile_id // tiles_per_expert
        start_m = tile_id % tiles_per_expert // num_pid_n * BLOCK_M
        start_n = tile_id % num_pid_n * BLOCK_N
        first_row = tl.load(ends_ptr + expert - 1, mask=expert > 0, other=0)
        rows = tl.load(ends_ptr + expert) - first_row

        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        k_steps = tl.maximum(tl.cdiv(rows, BLOCK_K), 1)  # an expert without rows takes one step, which loads zeros
        tl.assume(k_steps > 0)
        for step in tl.range(0, k_steps):
            dyT = load_ragged(dy_desc, first_row, rows, [step * BLOCK_K, start_m]).T
            x = load_ragged(x_desc, first_row, rows, [step * BLOCK_K, start_n])
            acc = tl.dot(dyT, x, acc)

        quarters = split_quarters(acc)
        for index in tl.static_range(4):
            quarter = quarters[index].reshape(1, BLOCK_M, QUARTER_N).to(total_desc.dtype)
            if OVERWRITE:
                total_desc.store([expert, start_m, start_n + index * QUARTER_N], quarter)
            else:  # No other program writes here. The addition is atomic so that TMA does it.
                total_desc.atomic_add([expert, start_m, start_n + index * QUARTER_N], quarter)


def grouped_wgrad(total: Tensor, dy: Tensor, x: Tensor, ends: Tensor, overwrite: bool) -> None:
    """Adds each expert's weight gradient, `dy.T @ x` over its rows, to its part of `total`; or overwrites that part."""
    experts = len(ends)
    M, N = dy.shape[1], x.shape[1]
    total_desc = TensorDescriptor.from_tensor(total.view(experts, -1, N), block_shape(1, BLOCK_M, QUARTER_N))
    dy_desc = create_ragged_descriptor(dy, block_shape(BLOCK_K, BLOCK_M))
    x_desc = create_ragged_descriptor(x, block_shape(BLOCK_K, BLOCK_N))
    _grouped_wgrad_hopper_kernel[persistent_grid(x)](
        total_desc, dy_desc, x_desc, ends, OVERWRITE=overwrite, EXPERTS=experts, M=M, N=N, **MATMUL_CONFIG
    )
