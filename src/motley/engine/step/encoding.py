"""An encoder's and its projector's share of a step, on one rank."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from motley.engine.feature_cache.cache import FeatureCache
from motley.engine.input.items import HostItems
from motley.engine.model.part import Part
from motley.engine.runtime.world import World
from motley.engine.step.prefetch import Prefetcher
from motley.models.tower import TowerModel


class Encoding:
    def __init__(
        self, encoder: Part, projector: Part, prefetch: int, world: World, cache: FeatureCache | None = None
    ) -> None:
        self.encoder = encoder
        self.tower = TowerModel(encoder.network, projector.network)
        self.device = world.device
        self.cache = cache
        self.prefetcher = Prefetcher(self._features_of, prefetch, world.device) if prefetch else None
        self._features: dict[int, Tensor] = {}  # by wave, as the next
        self._projected: dict[int, Tensor] = {}

    def _run_encoder(self, items: HostItems) -> Tensor:
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.encoder.spec.trains):
            return self.tower.encode(items.arrays, self.device)

    def _features_of(self, items: HostItems) -> Tensor:
        return self.cache.features(items, self._run_encoder) if self.cache else self._run_encoder(items)

    def encode(self, wave: int, items: HostItems) -> None:
        self._features[wave] = self.prefetcher.take(items) if self.prefetcher else self._features_of(items)

    def prefetch(self, upcoming: Iterable[HostItems]) -> None:
        assert self.prefetcher is not None
        self.prefetcher.fill(upcoming)

    def project(self, wave: int, items: HostItems, sent: np.ndarray) -> None:
        """Only the rows that this rank sends are projected, in the order that it sends them. Blank items' never are."""
        self._projected[wave] = self.tower.project(self._features.pop(wave), items.grids, sent)

    def outgoing(self, wave: int) -> Tensor:
        """The projected rows. They are kept here only if their gradient is to come back."""
        rows = self._projected[wave]
        return rows.detach() if rows.requires_grad else self._projected.pop(wave)

    def backward(self, wave: int, gradient: Tensor, last: bool) -> None:
        with self.encoder.backward_pass(last):
            self._projected.pop(wave).backward(gradient)
