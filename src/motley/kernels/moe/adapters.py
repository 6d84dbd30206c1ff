"""LoRA on routed experts, from the general grouped matmuls. Rows are sorted by expert."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from motley.kernels.moe import grouped_linear
from motley.kernels.moe.experts import ExpertMlps, GradientFactors, RowGradients, Runs, expert_matmul

RANK_MULTIPLE = 8  # the grouped kernels take only rows of a multiple of 16 bytes


class ExpertAdapter(NamedTuple):
    """Each expert's adapter on one of its weights. A and B are stacked by rows, as that weight is."""

    a: Tensor  # [experts × rank, inputs]
    b: Tensor  # [experts × outputs, rank]
    scale: float

    @property
    def rank(self) -> int:
        return self.b.shape[1]

    def padded(self) -> tuple[Tensor, Tensor]:
        """A and B, filled up with zeros to a rank that the grouped kernels take."""
        padding = -self.rank % RANK_MULTIPLE
        if not padding:
            return self.a, self.b
        a = F.pad(self.a.unflatten(0, (-1, self.rank)), (0, 0, 0, padding))
        return a.flatten(0, 1), F.pad(self.b, (0, padding))

    def outputs(self, rows: Tensor, counts: Tensor) -> Tensor:
        """What it adds to the outputs of `grouped_linear`, under autograd."""
        a, b = self.padded()
        return grouped_linear(grouped_linear(rows, a, counts) * self.scale, b, counts)


@dataclass(frozen=True)
class AdaptedExpertMlps(ExpertMlps):
    """Frozen experts with an adapter on each weight, in single steps. They keep no more than those without."""

    adapters: Mapping[Tensor, ExpertAdapter]  # by weight

    def trainable(self) -> tuple[Tensor, ...]:
        adapters = [self.adapters[weight] for weight in super().trainable()]
        return tuple(matrix for adapter in adapters for matrix in (adapter.a, adapter.b))

    def gradient_factors(
        self, rows: Tensor, d_outputs: Tensor, gradients: RowGradients, runs: Runs
    ) -> list[GradientFactors]:
        """The narrow values between A and B are recomputed here, while the rows' gradients are on their way."""
        of_weights = super().gradient_factors(rows, d_outputs, gradients, runs)
        factors = []
        for weight, (dy, x) in zip(super().trainable(), of_weights, strict=True):
            adapter = self.adapters[weight]
            a, b = adapter.padded()
            narrow = expert_matmul(x, a, runs, transposed=True) * adapter.scale
            d_narrow = expert_matmul(dy, b, runs, transposed=False) * adapter.scale
            factors.append(GradientFactors(d_narrow[:, : adapter.rank], x))
            factors.append(GradientFactors(dy, narrow[:, : adapter.rank]))
        return factors

    def _linear(self, x: Tensor, weight: Tensor, runs: Runs) -> Tensor:
        adapter = self.adapters[weight]
        a, b = adapter.padded()
        narrow = expert_matmul(x, a, runs, transposed=True) * adapter.scale
        return super()._linear(x, weight, runs).add_(expert_matmul(narrow, b, runs, transposed=True))

    def _linear_backward(self, dy: Tensor, weight: Tensor, runs: Runs) -> Tensor:
        adapter = self.adapters[weight]
        a, b = adapter.padded()
        d_narrow = expert_matmul(dy, b, runs, transposed=False) * adapter.scale
        return super()._linear_backward(dy, weight, runs).add_(expert_matmul(d_narrow, a, runs, transposed=False))
