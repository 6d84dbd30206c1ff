"""Images and clips, decoded for an encoder."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
from torch import Tensor

from motley.data.conversation import AUDIO
from motley.data.media.audio import Stretch, read_clip
from motley.data.media.images import read_image
from motley.data.media.locations import file_of, name_of, slice_checksum
from motley.data.problems import BadSample, changed
from motley.data.sample import Item
from motley.models.encoders.protocol import EncoderBlueprint, Patches

Size = tuple[int, int]  # as in `Item`
Placed = list[tuple[int, Item]]  # each with the number of its sample


@dataclass
class Lookup:
    """What a feature cache holds of some items. `found` and `missed` are places among them."""

    placed: Placed
    keys: list[str | None]  # None for an item that must not be stored
    found: list[int]
    features: np.ndarray | Tensor  # of those found: [rows, a row's bytes]
    missed: list[int]  # these are encoded. Under tp, they come to include what another rank did not find
    failures: dict[int, str]  # the step's


@dataclass
class HostItems:
    """An encoder replica's items of one wave, prepared, with blank ones after them if there are too few to run."""

    arrays: dict[str, Any]  # with a lookup, only of the misses
    grids: list[Patches]
    lookup: Lookup | None = None


class OnDemand(Sequence[Any]):
    """Items that are decoded when they are asked for, so that `prepare` need hold only one at its full size."""

    def __init__(self, decode: Callable[[int], Any], count: int) -> None:
        self._decode, self._places = decode, range(count)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, at: Any) -> Any:
        return list(map(self._decode, self._places[at])) if isinstance(at, slice) else self._decode(self._places[at])


def decode_items(
    placed: Placed, encoder: EncoderBlueprint, fewest: int, failures: dict[int, str]
) -> tuple[HostItems, list[bool]]:
    """Also says which were intact. One that fails is noted and replaced by a blank, so no rank waits for its rows."""
    intact = [True] * len(placed)
    sizes = [(item.width, item.height) for _, item in placed]
    sizes += [encoder.small_size()] * (fewest - len(placed))

    def decode(at: int) -> Any:
        if at < len(placed):
            number, item = placed[at]
            try:
                return read_item(item, encoder)
            except BadSample as bad:
                failures[number], intact[at] = str(bad), False
        return blank_item(sizes[at], encoder)

    arrays = dict(encoder.prepare(OnDemand(decode, len(sizes))))
    return HostItems(arrays, [encoder.patches(*size) for size in sizes]), intact


def read_lazily(items: Sequence[Item], encoder: EncoderBlueprint) -> OnDemand:
    return OnDemand(lambda at: read_item(items[at], encoder), len(items))


def read_item(item: Item, encoder: EncoderBlueprint) -> Any:
    """An image may have changed since it was indexed, as long as it takes the same features. It is read as it is."""
    with suppress(OSError):  # decoding will say what is wrong
        if slice_checksum(item.location) != item.checksum:
            raise changed(item.kind, f"{file_of(item.location)} holds other bytes there than")
    if item.kind == AUDIO:
        return read_clip(item.location, Stretch(item.start, item.width, item.height, item.file_frames), encoder.rate)
    image = read_image(item.location)
    if encoder.patches(*image.size) != encoder.patches(item.width, item.height):
        sizes = f"{image.width} × {image.height}, but was {item.width} × {item.height}"
        raise changed(item.kind, f"{name_of(item.location)} is {sizes}")
    return image


def blank_item(size: Size, encoder: EncoderBlueprint) -> Any:
    if encoder.modality == AUDIO:
        return np.zeros(Stretch(0, *size).length_at(encoder.rate), dtype=np.float32)
    return PIL.Image.new("RGB", size)
