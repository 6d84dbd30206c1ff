"""Where a rank's time goes. On a GPU the marks are events in its stream, so taking them makes nobody wait."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from time import perf_counter

import torch
from torch import Tensor

from motley.parallel.groups import InFlight
from motley.schedule.actions import Action
from motley.schedule.timeline import TimeSpan

Mark = float | torch.cuda.Event  # a moment: on the host's clock, or in the device's stream
Interval = tuple[Action | str, Mark, Mark]  # what the rank did or waited for, its start and its end


class Stopwatch:
    """Times a rank's waits for communication in every step, and all of its actions in a step that is traced."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self._waits: deque[tuple[str, Mark, Mark]] = deque()  # that `waited` has not counted yet
        self._tracing = False
        self._traced_waits: list[Interval] = []
        self._traced_starts: list[tuple[Action | str, Mark]] = []

    def _mark(self) -> Mark:
        if not self.on_gpu:
            return perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def waiting(self, cause: str, flight: InFlight) -> Tensor:
        """Waits for a transfer and returns its rows. The time counts under `cause`."""
        if flight.work is not None:
            start = self._mark()
            flight.wait()
            self._waits.append((cause, start, self._mark()))
            if self._tracing:
                self._traced_waits.append(self._waits[-1])
        return flight.rows

    def waited(self) -> dict[str, float]:
        """Seconds by cause, since this was last asked.

        A wait that the device is not past yet counts the next time. Only in a traced step does the host wait for it.
        """
        totals: dict[str, float] = {}
        while self._waits and (self._tracing or _has_passed(self._waits[0][2])):
            cause, start, end = self._waits.popleft()
            totals[cause] = totals.get(cause, 0.0) + _seconds_between(start, end)
        return totals

    def forget_waits(self) -> None:
        self._waits.clear()

    def begin(self, what: Action | str) -> None:
        """Marks the start of an action, which lasts until the next begins."""
        if self._tracing:
            self._traced_starts.append((what, self._mark()))

    @contextmanager
    def tracing(self) -> Iterator[list[TimeSpan]]:
        """Traces the step that runs inside. The list is filled on the way out.

        Times count from the step's last action, the update, since all ranks begin that at once.
        """
        spans: list[TimeSpan] = []
        self._traced_starts = []
        self._traced_waits = []
        self._tracing = True
        try:
            yield spans
            step_end = self._mark()
        finally:
            self._tracing = False

        starts = self._traced_starts
        actions: list[Interval] = [
            (what, start, end) for (what, start), (_, end) in pairwise([*starts, ("", step_end)])
        ]
        _, step_start = starts[0]
        _, update_start = starts[-1]
        zero = _seconds_between(step_start, update_start)
        for what, start, end in actions + self._traced_waits:
            start_seconds = _seconds_between(step_start, start) - zero
            end_seconds = _seconds_between(step_start, end) - zero
            spans.append(TimeSpan(what, start_seconds, end_seconds))


def _has_passed(mark: Mark) -> bool:
    return isinstance(mark, float) or mark.query()


def _seconds_between(start: Mark, end: Mark) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return end - start
    assert isinstance(start, torch.cuda.Event) and isinstance(end, torch.cuda.Event)
    end.synchronize()
    return start.elapsed_time(end) / 1e3
