"""Images, clips and videos, decoded for an encoder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from motley.data.media.locations import file_of, slice_checksum
from motley.data.media.modalities import MODALITIES
from motley.data.problems import BadSample, changed
from motley.data.sample import Item
from motley.models.encoders.protocol import EncoderBlueprint, Patches

Placed = list[tuple[int, Item]]  # each with the number of its sample
Failures = dict[int, str]  # why a sample's media did not decode, by its number in the index


@dataclass
class Lookup:
    """What a feature cache holds of some items. `found` and `missed` are places among them."""

    placed: Placed
    keys: list[str | None]  # None for an item that must not be stored
    found: list[int]
    features: np.ndarray | Tensor  # of those found: [rows, a row's bytes]
    missed: list[int]  # these are encoded. Under tp, they come to include what another rank did not find
    failures: Failures  # shared by the whole step


@dataclass
class HostItems:
    """An encoder replica's items of one wave, prepared, with blank ones after them if there are too few to run."""

    arrays: dict[str, Any]  # with a lookup, only of the misses
    grids: list[Patches]  # of each item's features
    lookup: Lookup | None = None


class OnDemand(Sequence[Any]):
    """Items that are decoded when they are asked for, so that `prepare` need hold only one at its full size."""

    def __init__(self, decode: Callable[[int], Any], count: int) -> None:
        self._decode = decode
        self._numbers = range(count)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return [self._decode(number) for number in self._numbers[key]]
        return self._decode(self._numbers[key])


class _PieceReader:
    """Decodes items in their order. Those of one medium that follow each other share one pass over its file."""

    def __init__(self, items: Sequence[Item], encoder: EncoderBlueprint) -> None:
        self._items = items
        self._encoder = encoder
        self._pieces: Iterator[Any] = iter(())
        self._waiting = range(0)  # the items that `_pieces` has yet to give

    def read(self, number: int) -> Any:
        if not self._waiting or self._waiting[0] != number:
            self._waiting = range(number, self._end_of_run(number))
            self._pieces = _read_pieces(self._items[number : self._waiting.stop], self._encoder)
        waiting, self._waiting = self._waiting, range(0)  # after a failure, the next item starts anew
        piece = next(self._pieces)
        self._waiting = waiting[1:]
        if not self._waiting:
            self._pieces = iter(())  # which frees the decoded medium, and closes its file
        return piece

    def _end_of_run(self, number: int) -> int:
        for later in range(number + 1, len(self._items)):
            before, item = self._items[later - 1], self._items[later]
            if (item.location, item.header) != (before.location, before.header) or item.piece <= before.piece:
                return later
        return len(self._items)


def decode_items(
    placed: Placed, encoder: EncoderBlueprint, fewest: int, failures: Failures
) -> tuple[HostItems, list[bool]]:
    """Prepares the items, with blanks after them up to `fewest`, and says which of them were intact.

    One that fails is replaced by a blank, so that no rank waits for its rows, and noted in `failures` under its sample.
    """
    items = [item for _, item in placed]
    reader = _PieceReader(items, encoder)
    intact = [True] * len(items)
    blanks = max(fewest - len(items), 0)

    def decode(number: int) -> Any:
        if number >= len(items):
            return _smallest_piece(encoder)
        sample_number, item = placed[number]
        try:
            if sample_number not in failures:  # else the sample is lost already, and its video may be slow to fail
                return reader.read(number)
        except BadSample as bad:
            failures[sample_number] = str(bad)
        intact[number] = False
        return _blank_piece(item, encoder)

    arrays = dict(encoder.prepare(OnDemand(decode, len(items) + blanks)))
    grids = [item.patches for item in items] + [encoder.patches(*encoder.small_size())] * blanks
    return HostItems(arrays, grids), intact


def read_lazily(items: Sequence[Item], encoder: EncoderBlueprint) -> OnDemand:
    """The items as the encoder's `prepare` takes them. One that is damaged or has changed raises `BadSample`."""
    return OnDemand(_PieceReader(items, encoder).read, len(items))


def _read_pieces(items: Sequence[Item], encoder: EncoderBlueprint) -> Iterator[Any]:
    """The items are of one medium."""
    first = items[0]
    modality = MODALITIES[first.kind]
    with suppress(OSError):  # decoding will say what is wrong
        if slice_checksum(first.location) != first.checksum:
            raise changed(first.kind, f"{file_of(first.location)} holds other bytes there than")
    if not first.frames:
        pieces = encoder.cut(modality.decode(first.location, first.header, encoder))
        yield from (pieces[item.piece] for item in items)
        return
    frames = modality.decode_frames(first.location, first.header, [frame for item in items for frame in item.frames])
    for item in items:
        count = len(item.frames)
        yield encoder.join_frames([encoder.reduce_frame(frame, count) for frame in islice(frames, count)], item.patches)


def _blank_piece(item: Item, encoder: EncoderBlueprint) -> Any:
    blank = MODALITIES[item.kind].blank((item.width, item.height), encoder)
    if item.frames:
        return encoder.join_frames([blank] * len(item.frames), item.patches)
    return encoder.cut(blank)[item.piece]


def _smallest_piece(encoder: EncoderBlueprint) -> Any:
    blank = MODALITIES[encoder.modality].blank(encoder.small_size(), encoder)
    return encoder.cut(blank)[0]
