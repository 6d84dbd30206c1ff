"""Images and clips, decoded for an encoder."""

from typing import Any

import numpy as np
import PIL.Image

from motley.data.audio import Stretch, read_clip
from motley.data.conversation import AUDIO
from motley.data.images import read_image
from motley.data.locations import name_of
from motley.data.problems import BadSample
from motley.data.sample import Item
from motley.models.encoders.protocol import EncoderBlueprint

Size = tuple[int, int]  # as in `Item`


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
