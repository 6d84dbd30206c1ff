"""Where a rank's time goes. On a GPU the marks are events in its stream, so taking them makes nobody wait."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from time import perf_counter

import torch
from torch import Tensor

from motley.parallel.groups import InFlight
from motley.schedule.actions import Action
from motley.schedule.timeline import Span

Mark = float | torch.cuda.Event


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.on_gpu, self._tracing = device.type == "cuda", False
        self._waits: list[tuple[str, Mark, Mark]] = []
        self._traced_waits: list[tuple[str, Mark, Mark]] = []
        self._begun: list[tuple[Action | str, Mark]] = []

    def _mark(self) -> Mark:
        if not self.on_gpu:
            return perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def waiting(self, cause: str, flight: InFlight) -> Tensor:
        """The rows, once they are here."""
        if flight.work is not None:
            before = self._mark()
            flight.wait()
            self._waits.append((cause, before, self._mark()))
        return flight.rows

    def waited(self) -> dict[str, float]:
        """Seconds by cause, since this was last asked. The host waits until the device is past the last of them."""
        totals: dict[str, float] = {}
        for cause, before, after in reversed(self._waits):
            totals[cause] = totals.get(cause, 0.0) + _between(before, after)
        if self._tracing:
            self._traced_waits += self._waits
        self._waits.clear()
        return totals

    def begin(self, what: Action | str) -> None:
        """It lasts until the next begins."""
        if self._tracing:
            self._begun.append((what, self._mark()))

    @contextmanager
    def tracing(self) -> Iterator[list[Span]]:
        """The list is filled on the way out. Times count from the update, which all ranks begin at once."""
        spans: list[Span] = []
        self._tracing, self._begun, self._traced_waits = True, [], []
        try:
            yield spans
            marks = [*self._begun, ("", self._mark())]
        finally:
            self._tracing = False
        first = marks[0][1]
        zero = _between(first, marks[-2][1])
        stretches = [(what, start, end) for (what, start), (_, end) in pairwise(marks)] + self._traced_waits
        for what, start, end in stretches:
            spans.append(Span(what, _between(first, start) - zero, _between(first, end) - zero))


def _between(start: Mark, end: Mark) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return end - start
    assert isinstance(start, torch.cuda.Event) and isinstance(end, torch.cuda.Event)
    end.synchronize()
    return start.elapsed_time(end) / 1e3
