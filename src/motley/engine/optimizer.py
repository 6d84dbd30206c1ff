"""One AdamW step for the whole world: all ranks update, or none does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from motley import private_apis
from motley.engine.logging.gauges import Gauges, read_gauges
from motley.engine.model.part import Part
from motley.engine.model.weights import Weight
from motley.engine.runtime.world import World
from motley.kernels.adamw import AdamwSettings, AdamwTensors, adamw
from motley.kernels.documents import to_device
from motley.models.assembly import Assembly
from motley.recipe import Train
from motley.schedule.timeline import REPLICAS, UPDATE


def lr_factor(settings: Train, update: int, steps: int) -> float:
    """The share of the peak learning rate for the update with this number, counted from 0."""
    warmup = math.ceil(round(settings.warmup * steps, 6)) if settings.warmup < 1 else int(settings.warmup)
    if update < warmup:
        return (update + 1) / warmup
    progress = min((update - warmup) / max(steps - warmup, 1), 1.0)
    left = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}[settings.decay]
    return settings.decay_to + (1 - settings.decay_to) * left


class Flags(NamedTuple):
    """What one rank tells the others of a step."""

    bad_media: bool = False
    leave: bool = False
    save: bool = False


@dataclass(frozen=True)
class Verdict:
    """What all ranks agreed on."""

    loss: float
    balance_loss: float
    norms: dict[str, float]  # of each part's gradient, before clipping
    bad_media: bool
    updated: bool
    leave: bool  # a rank has been asked to stop
    save: bool  # by a rank's clock, the rolling checkpoint is due
    gauges: np.ndarray  # [ranks, gauges]
    expert_tokens: np.ndarray  # [layers with experts, experts]
    counts: tuple[int, ...] = ()  # the caller's own, summed over the ranks

    @property
    def norm(self) -> float:
        return math.hypot(*self.norms.values())


@dataclass
class Moments:
    mean: Tensor
    square: Tensor
    count: Tensor  # of updates, on the device

    @staticmethod
    def like(value: Tensor) -> "Moments":
        return Moments(torch.zeros_like(value), torch.zeros_like(value), value.new_zeros(()))


class Optimizer:
    def __init__(self, parts: Sequence[Part], assembly: Assembly, world: World) -> None:
        """`parts` are this rank's."""
        self.parts, self.settings, self.world = [p for p in parts if p.trained], assembly.recipe.train, world
        self.names = [name for name, spec in assembly.parts().items() if spec.trains]
        self.routed, self.experts = assembly.llm.routed_layers(), assembly.llm.experts()
        self.routers = [part.routers for part in parts if part.routers]
        self.moments = {weight: Moments.like(weight.value()) for part in self.parts for weight in part.trained}

    @torch.no_grad()
    def step(
        self,
        loss: Tensor,
        learners: frozenset[str],
        flags: Flags,
        factor: float,
        data_wait: float,
        counts: Sequence[int] = (),
    ) -> Verdict:
        """The device decides for itself whether to skip, so it is at work on the update while the host reads why."""
        active = [part for part in self.parts if part.spec.module in learners]
        self.world.note(REPLICAS)
        agreed, counted = self._agree(loss, active, flags, data_wait, counts)
        self.world.note(UPDATE)
        failed, all_squares = agreed[1], agreed[len(agreed) - len(self.names) :]
        stop = ~agreed.isfinite().all() | (failed > 0)
        summary = torch.cat([stop[None], agreed, counted]).to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream().record_event() if agreed.is_cuda else None

        settings, limit = self.settings, self.settings.max_grad_norm or math.inf
        divisor = ((all_squares.sum().sqrt() + 1e-6) / limit).clamp(min=1.0).float()
        for part in active:
            for decays in (True, False):
                slots = [self._slot(w) for w in part.trained if (len(w.shape) > 1) == decays and w.value().numel()]
                rule = AdamwSettings(
                    part.spec.lr * factor, settings.weight_decay * decays, settings.betas, settings.eps
                )
                adamw(slots, rule, divisor, stop.float())
            for weight in part.trained:
                weight.forget_gradient()
        for routers in self.routers:
            routers.update(stop)

        if arrived:
            arrived.synchronize()
        ends = np.cumsum([1 + len(agreed), self.world.everyone.size * len(Gauges._fields), len(counts)])
        figures, gauges, totals, tokens = np.split(summary.numpy(), ends)
        stopped, total, failures, leaving, saving, balance, *squares = figures.tolist()
        norms = {name: math.sqrt(square) for name, square in zip(self.names, squares, strict=True)}
        tables = gauges.reshape(self.world.everyone.size, -1), tokens.reshape(len(self.routed), self.experts)
        return Verdict(
            total, balance, norms, failures > 0, not stopped, leaving > 0, saving > 0, *tables, tuple(map(int, totals))
        )

    def _agree(
        self,
        loss: Tensor,
        active: Sequence[Part],
        flags: Flags,
        data_wait: float,
        counts: Sequence[int],
    ) -> tuple[Tensor, Tensor]:
        """One all-reduce: the loss, the ranks' flags, the balance loss, and squared norms.
        Apart from those, what is only logged: the ranks' gauges, the caller's counts, and the experts' tokens.
        """
        squares = dict.fromkeys(self.names, torch.zeros_like(loss))
        for part in active:
            counted = [weight.gradient_as_held() for weight in part.trained if weight.is_primary_replica]
            copies = [weight.gradient_as_held() for weight in part.trained if not weight.is_primary_replica]
            # A copy adds nothing, unless it is not finite.
            own = _squared_norm(counted, loss) + 0 * _squared_norm(copies, loss)
            squares[part.spec.name] = squares[part.spec.name] + own
        balance = torch.zeros_like(loss) + sum(routers.balance_loss() for routers in self.routers)
        raised = (torch.full_like(loss, flag) for flag in flags)
        agreed = torch.stack([loss, *raised, balance, *squares.values()])
        tokens = {layer: own for routers in self.routers for layer, own in routers.tokens().items()}
        gauges = to_device(np.append(read_gauges(self.world, data_wait), counts), loss.device)
        none = loss.new_zeros(self.experts)
        logged = torch.cat([gauges, *(tokens.get(layer, none) for layer in self.routed)])
        self.world.everyone.sum_([agreed, logged])
        return agreed, logged

    def _slot(self, weight: Weight) -> AdamwTensors:
        moments = self.moments[weight]
        gradient = weight.gradient_as_held()
        return AdamwTensors(weight.value(), gradient, moments.mean, moments.square, moments.count, weight.rounded())


def _squared_norm(tensors: list[Tensor], like: Tensor) -> Tensor:
    if not (tensors := [tensor for tensor in tensors if tensor.numel()]):
        return torch.zeros_like(like)
    if like.is_cuda:
        alike = ([tensor for tensor in tensors if tensor.dtype == dtype] for dtype in (torch.float32, torch.bfloat16))
        norms = [norm for group in alike if group for norm in private_apis.foreach_norm(group, 2, torch.float32)]
        return torch.stack(norms).double().square().sum()
    # Row by row: the CPU's fp32 norm of a large tensor is off by enough to depend on how it is sharded.
    rows = [torch.linalg.vector_norm(tensor.float(), dim=-1).flatten() for tensor in tensors]
    return torch.cat(rows).double().square().sum()
