"""A frozen encoder's features, computed ahead on a stream of their own.

There is no thread: encodes are launched at their place in the plan, so an encoder's collectives keep the global order,
and an error or the end of a run leaves nothing to stop.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from motley.engine.input.items import HostItems


class _Encoded(NamedTuple):
    items: HostItems
    features: Tensor
    done: torch.cuda.Event | None


class Prefetcher:
    def __init__(self, encode: Callable[[HostItems], Tensor], depth: int, device: torch.device) -> None:
        self.encode = encode
        self.depth = depth
        self.queue: list[_Encoded] = []
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._latest: torch.cuda.Event | None = None
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream())  # for the weights

    def fill(self, upcoming: Iterable[HostItems]) -> None:
        """Encode the first of these that are not in the queue yet, until it is full."""
        upcoming = iter(upcoming)
        while len(self.queue) < self.depth and (items := next(upcoming, None)) is not None:
            if not any(entry.items is items for entry in self.queue):
                self.queue.append(self._launch(items))

    def take(self, items: HostItems) -> Tensor:
        """Features for the main stream. Items that were never queued, as an evaluation's, leave the queue alone."""
        entry = self._pop(items) or self._launch(items)
        if entry.done:
            torch.cuda.current_stream().wait_event(entry.done)
            entry.features.record_stream(torch.cuda.current_stream())
        return entry.features

    def forget(self, unused: Iterable[HostItems]) -> None:
        """Frees the places of items that will never be taken."""
        for items in unused:
            self._pop(items)

    def _pop(self, items: HostItems) -> _Encoded | None:
        places = [place for place, entry in enumerate(self.queue) if entry.items is items]
        return self.queue.pop(places[0]) if places else None

    def _launch(self, items: HostItems) -> _Encoded:
        if not self.stream:
            return _Encoded(items, self.encode(items), None)
        if self._latest:
            self._latest.synchronize()  # at most one encode is unfinished
        with torch.cuda.stream(self.stream):
            features = self.encode(items)
        self._latest = self.stream.record_event()
        return _Encoded(items, features, self._latest)
