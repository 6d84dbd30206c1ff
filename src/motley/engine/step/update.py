"""The end of a step, once the gradients are finished: the ranks agree, and then weights and routers are updated."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from motley.engine.rank import Rank
from motley.engine.step.consensus import Consensus, Flags, RankReport, Verdict
from motley.engine.step.optimizer import Optimizer
from motley.kernels.documents import to_device
from motley.schedule.timeline import REPLICAS, UPDATE

EXPERT_TOKENS = "expert tokens"  # among the verdict's statistics: [layers with experts, experts]


class Updater:
    def __init__(self, rank: Rank, optimizer: Optimizer) -> None:
        assembly = rank.job.assembly
        self._world = rank.world
        self._optimizer = optimizer
        self._routers = [part.routers for part in rank.parts.values() if part.routers]
        self._trained_parts = [name for name, spec in assembly.parts().items() if spec.trains]  # on any rank
        self._routed_layers = assembly.llm.routed_layers()
        self._experts = assembly.llm.experts()

    @torch.no_grad()
    def agree_and_update(
        self,
        loss: Tensor,
        modules: Collection[str],
        lr_factor: float,
        flags: Flags,
        statistics: Mapping[str, np.ndarray],
    ) -> Verdict:
        """`loss` is this rank's share, and `modules` learn in this step. `statistics` are summed over the ranks."""
        self._world.note(REPLICAS)
        consensus = Consensus(self._report(loss, modules, flags, statistics), self._world.everyone)
        self._world.note(UPDATE)
        self._optimizer.step(modules, lr_factor, consensus.squared_norm, consensus.skip)
        for routers in self._routers:
            routers.update(consensus.skip)
        return consensus.verdict()

    def _report(
        self, loss: Tensor, modules: Collection[str], flags: Flags, statistics: Mapping[str, np.ndarray]
    ) -> RankReport:
        zero = torch.zeros_like(loss)
        squared_norms = self._optimizer.squared_norms(modules)
        on_device = {name: to_device(values.astype(np.float64), loss.device) for name, values in statistics.items()}
        return RankReport(
            loss=loss,
            balance_loss=zero + sum(routers.balance_loss() for routers in self._routers),
            squared_norms={part: squared_norms.get(part, zero) for part in self._trained_parts},
            flags=flags,
            statistics={**on_device, EXPERT_TOKENS: self._expert_tokens(zero)},
        )

    def _expert_tokens(self, zero: Tensor) -> Tensor:
        """[layers with experts, experts], with zeros for the layers that other ranks report."""
        if not self._routed_layers:
            return zero.new_zeros((0, self._experts))
        reported = {layer: tokens for routers in self._routers for layer, tokens in routers.tokens().items()}
        no_tokens = zero.new_zeros(self._experts)
        return torch.stack([reported.get(layer, no_tokens) for layer in self._routed_layers])
