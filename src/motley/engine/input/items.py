"""Images and clips, decoded for an encoder."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from motley.data.media.locations import file_of, slice_checksum
from motley.data.media.modalities import MODALITIES
from motley.data.problems import BadSample, changed
from motley.data.sample import Item
from motley.models.encoders.protocol import EncoderBlueprint, Patches

Placed = list[tuple[int, Item]]  # each with the number of its sample


@dataclass
class Lookup:
    """What a feature cache holds of some items. `found` and `missed` are places among them."""

    placed: Placed
    keys: list[str | None]  # None for an item that must not be stored
    found: list[int]
    features: np.ndarray | Tensor  # of those found: [rows, a row's bytes]
    missed: list[int]  # these are encoded. Under tp, they come to include what another rank did not find
    failures: dict[int, str]  # why a sample's media did not decode, by its number; shared by the whole step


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


def decode_items(
    placed: Placed, encoder: EncoderBlueprint, fewest: int, failures: dict[int, str]
) -> tuple[HostItems, list[bool]]:
    """Prepares the items, with blanks after them up to `fewest`, and says which of them were intact.

    One that fails is replaced by a blank, so that no rank waits for its rows, and noted in `failures` under its sample.
    """
    intact = [True] * len(placed)
    sizes = [(item.width, item.height) for _, item in placed]
    sizes += [encoder.small_size()] * (fewest - len(placed))

    def decode(number: int) -> Any:
        if number < len(placed):
            sample_number, item = placed[number]
            try:
                return read_item(item, encoder)
            except BadSample as bad:
                failures[sample_number] = str(bad)
                intact[number] = False
        return MODALITIES[encoder.modality].blank(sizes[number], encoder)

    arrays = dict(encoder.prepare(OnDemand(decode, len(sizes))))
    return HostItems(arrays, [encoder.patches(*size) for size in sizes]), intact


def read_lazily(items: Sequence[Item], encoder: EncoderBlueprint) -> OnDemand:
    return OnDemand(lambda number: read_item(items[number], encoder), len(items))


def read_item(item: Item, encoder: EncoderBlueprint) -> Any:
    """Decodes an item as the encoder's `prepare` takes it. Raises `BadSample` if it is damaged or has changed."""
    with suppress(OSError):  # decoding will say what is wrong
        if slice_checksum(item.location) != item.checksum:
            raise changed(item.kind, f"{file_of(item.location)} holds other bytes there than")
    return MODALITIES[item.kind].decode(item.location, item.header, encoder)
