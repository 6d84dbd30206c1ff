"""One encoder's features on their way to the LLM, and their gradients on the way back."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from motley.kernels.documents import take_rows, to_device
from motley.models.llm.inputs import Features
from motley.parallel.groups import Group, InFlight
from motley.schedule.routes import Route


class FeatureExchange:
    """A rank may send, receive or both; what it doesn't do has no rows."""

    def __init__(self, group: Group, no_rows: Tensor, wait: Callable[[InFlight], Tensor]) -> None:
        """`no_rows` is [0, width], of the features' dtype and device. `wait` awaits a transfer, and may time that."""
        self.group = group
        self._no_rows = no_rows
        self._wait = wait
        self._arrivals: dict[int, InFlight] = {}  # by wave, as the next
        self._returns: dict[int, InFlight] = {}

    def send(self, wave: int, rows: Tensor | None, route: Route, keep_earlier: bool) -> None:
        """Earlier waves have all been used by now; they are kept only if their gradients are to go back."""
        self._settle()
        if not keep_earlier:
            self._arrivals.clear()
        outgoing = self._no_rows if rows is None else rows
        self._arrivals[wave] = self.group.all_to_all(outgoing, route.send_counts, route.receive_counts)

    def features(self, wave: int, microbatch: int, route: Route, learns: bool) -> Features:
        """One pack's rows. Their gradients gather in the wave's buffer."""
        buffer = self._wait(self._arrivals[wave]).requires_grad_(learns)
        taken = np.flatnonzero(route.microbatch == microbatch)
        return Features(to_device(route.position[taken], buffer.device), take_rows(buffer, taken))

    def send_back(self, wave: int, route: Route) -> None:
        buffer = self._wait(self._arrivals.pop(wave))
        self._settle()
        gradient = torch.zeros_like(buffer) if buffer.grad is None else buffer.grad
        self._returns[wave] = self.group.all_to_all(gradient, route.receive_counts, route.send_counts)

    def gradient(self, wave: int) -> Tensor:
        return self._wait(self._returns.pop(wave))

    def _settle(self) -> None:
        """Let go of what was sent before, so that a rank that never reads its arrivals doesn't pile up its sends."""
        for flight in (*self._arrivals.values(), *self._returns.values()):
            self._wait(flight)

    def close_step(self) -> None:
        self._settle()
        self._arrivals.clear()
        self._returns.clear()
