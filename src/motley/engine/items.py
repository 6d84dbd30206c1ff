"""Images and clips, decoded for an encoder."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
from torch import Tensor

from motley.data.audio import Stretch, read_clip
from motley.data.conversation import AUDIO
from motley.data.images import read_image
from motley.data.locations import name_of
from motley.data.problems import BadSample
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


def decode_items(
    placed: Placed, encoder: EncoderBlueprint, fewest: int, failures: dict[int, str]
) -> tuple[HostItems, list[bool]]:
    """Also says which were intact. One that fails is noted and replaced by a blank, so no rank waits for its rows."""
    decoded, intact, sizes = [], [True] * len(placed), [(item.width, item.height) for _, item in placed]
    for at, (number, item) in enumerate(placed):
        try:
            decoded.append(read_item(item, encoder))
        except BadSample as bad:
            failures[number], intact[at] = str(bad), False
            decoded.append(blank_item(sizes[at], encoder))
    blanks = [encoder.small_size()] * (fewest - len(decoded))
    decoded += [blank_item(size, encoder) for size in blanks]
    return HostItems(dict(encoder.prepare(decoded)), [encoder.patches(*size) for size in sizes + blanks]), intact


def read_item(item: Item, encoder: EncoderBlueprint) -> Any:
    if item.kind == AUDIO:
        return read_clip(item.location, Stretch(item.start, item.width, item.height), encoder.rate)
    image = read_image(item.location)
    if encoder.patches(*image.size) != encoder.patches(item.width, item.height):
        sizes = f"{image.width} × {image.height}, but was {item.width} × {item.height}"
        raise BadSample("changed image", f"{name_of(item.location)} is {sizes}; touch the data file to index it again")
    return image


def blank_item(size: Size, encoder: EncoderBlueprint) -> Any:
    if encoder.modality == AUDIO:
        return np.zeros(Stretch(0, *size).length_at(encoder.rate), dtype=np.float32)
    return PIL.Image.new("RGB", size)
