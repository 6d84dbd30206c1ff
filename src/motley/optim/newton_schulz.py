"""The Newton-Schulz iteration, which moves a matrix's singular values to about 1 and keeps its singular vectors."""

import torch
from torch import Tensor

A, B, C = 3.4445, -4.7750, 2.0315  # each iteration turns a singular value s into A s + B s³ + C s⁵
SMALLEST_NORM = 1e-7

# There are five iterations. The next Gram matrix follows from the last, so the second of a pair need not touch the
# matrix itself. That saves work if one side is much the longer. More than two in a row would add to bf16's rounding.
ONE_BY_ONE = (1, 1, 1, 1, 1)
IN_PAIRS = (2, 2, 1)
OBLONG = 1.5  # the ratio of the sides at which both take equal work


def orthogonalise(matrices: Tensor) -> Tensor:
    """Each of [matrices, rows, columns] by itself, in their dtype. The argument is overwritten."""
    _, rows, columns = matrices.shape
    is_tall = rows > columns
    is_oblong = max(rows, columns) > OBLONG * min(rows, columns)
    x = matrices.div_(_norms(matrices).clamp(min=SMALLEST_NORM))  # so that no singular value is above 1
    for iterations in IN_PAIRS if is_oblong else ONE_BY_ONE:
        gram = x.mT @ x if is_tall else x @ x.mT  # the smaller of the two
        factor = _factor(gram)
        if iterations == 2:
            factor = _factor(factor @ gram @ factor) @ factor
        x = x @ factor if is_tall else factor @ x
    return x


def _factor(gram: Tensor) -> Tensor:
    """`A + B G + C G²`: what one iteration multiplies a matrix by, whose Gram matrix is G."""
    factor = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
    diagonal = factor.diagonal(dim1=1, dim2=2)
    diagonal.copy_(diagonal.double() + A)  # in bf16, the CPU would round A first
    return factor


def _norms(matrices: Tensor) -> Tensor:
    """Frobenius norms, row by row: the CPU's sum over a whole large matrix is inexact, and depends on the batch."""
    wide_dtype = torch.promote_types(matrices.dtype, torch.float32)
    by_row = torch.linalg.vector_norm(matrices, dim=2, keepdim=True, dtype=wide_dtype)
    return torch.linalg.vector_norm(by_row, dim=1, keepdim=True)
