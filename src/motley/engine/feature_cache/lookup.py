"""A frozen encoder's cache in the data workers: hits are read, and only the misses are decoded."""

import math
from typing import Any

import numpy as np

from motley.engine.feature_cache.keys import item_key
from motley.engine.feature_cache.store import FeatureStore
from motley.engine.input.items import HostItems, Lookup, Placed, decode_items
from motley.models.encoders.protocol import EncoderBlueprint


def look_up(
    placed: Placed, encoder: EncoderBlueprint, store: FeatureStore, fewest: int, failures: dict[int, str]
) -> HostItems:
    keys = [item_key(item, encoder) for _, item in placed]
    grids = [encoder.patches(item.width, item.height) for _, item in placed]
    entries = {at: store.read(key, math.prod(grids[at])) for at, key in enumerate(keys) if key}
    found = {at: entry for at, entry in entries.items() if entry is not None}
    features = np.frombuffer(bytearray().join(found.values()), dtype=np.uint8).reshape(-1, store.row_bytes)
    lookup = Lookup(placed, keys, list(found), features, [at for at in range(len(keys)) if at not in found], failures)
    grids = grids or [encoder.patches(*encoder.small_size())]  # a replica without items still runs its projector
    return HostItems(decode_misses(lookup, encoder, fewest), grids, lookup)


def decode_misses(lookup: Lookup, encoder: EncoderBlueprint, fewest: int) -> dict[str, Any]:
    """An item loses its key if it fails to decode, or if its file is no longer the one that the key was made from."""
    if not lookup.missed:
        return {}
    placed = [lookup.placed[at] for at in lookup.missed]
    items, intact = decode_items(placed, encoder, fewest, lookup.failures)
    for at, (_, item), decoded in zip(lookup.missed, placed, intact, strict=True):
        if not decoded or item_key(item, encoder) != lookup.keys[at]:
            lookup.keys[at] = None
    return items.arrays
