"""The one all-reduce that ends a step. From it all ranks learn the same: all update or none does, and so on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from motley.parallel.groups import Group


class Flags(NamedTuple):
    """Each holds for the whole job if any rank raises it."""

    bad_media: bool = False  # an item did not decode, so the step is to be planned again
    bad_media_ahead: bool = False  # the same, of a step to come
    stop: bool = False  # the job is to save and end
    save: bool = False  # the rolling checkpoint is due


@dataclass(frozen=True)
class RankReport:
    """One rank's terms of the sums. All tensors are float64, on the device, and alike in shape on all ranks."""

    loss: Tensor
    balance_loss: Tensor
    squared_norms: Mapping[str, Tensor]  # of each part that trains
    flags: Flags
    statistics: Mapping[str, Tensor]  # these are only logged


@dataclass(frozen=True)
class Verdict:
    """The sums over all ranks, on the host."""

    loss: float
    balance_loss: float
    norms: dict[str, float]  # of each part's gradient, before clipping
    flags: Flags
    updated: bool
    statistics: dict[str, np.ndarray]

    @property
    def norm(self) -> float:
        return math.hypot(*self.norms.values())


class Consensus:
    """Making one starts the all-reduce.

    `skip` and `squared_norm` stay on the device, so the update can be launched at once. It then runs while the host
    waits for `verdict`.
    """

    def __init__(self, report: RankReport, everyone: Group) -> None:
        self._report = report
        losses = torch.stack([report.loss, report.balance_loss])
        flags = torch.stack([torch.full_like(report.loss, flag) for flag in report.flags])
        squared_norms = torch.stack(list(report.squared_norms.values()))
        sums = [losses, flags, squared_norms, *(values.flatten() for values in report.statistics.values())]
        self._sizes = [len(values) for values in sums]
        everyone.sum_(sums)

        is_finite = torch.cat([losses, squared_norms]).isfinite().all()
        has_bad_media = flags[Flags._fields.index("bad_media")] > 0
        self.skip = ~is_finite | has_bad_media
        self.squared_norm = squared_norms.sum()

        self._on_host = torch.cat([self.skip[None], *sums]).to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if losses.is_cuda else None

    def verdict(self) -> Verdict:
        """The one place in a step where the host waits for the device."""
        if self._copied:
            self._copied.synchronize()
        skipped = self._on_host[0].item()
        losses, flags, squared_norms, *statistics = self._on_host[1:].split(self._sizes)
        parts = zip(self._report.squared_norms, squared_norms.tolist(), strict=True)
        tables = zip(self._report.statistics.items(), statistics, strict=True)
        return Verdict(
            loss=losses[0].item(),
            balance_loss=losses[1].item(),
            norms={part: math.sqrt(square) for part, square in parts},
            flags=Flags._make((flags > 0).tolist()),
            updated=not skipped,
            statistics={name: summed.view(reported.shape).numpy() for (name, reported), summed in tables},
        )
