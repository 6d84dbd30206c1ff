"""Hashes of what a model's results for a sample depend on.

Recipes, models and media may all be edited between two jobs. So one takes over the other's scores or answers only
where the stamps are the same.
"""

import hashlib
import json
from collections.abc import Collection

import numpy as np

from motley.data.index.reader import Index
from motley.data.media.locations import file_of, parts_of, stamp
from motley.engine.checkpoint.format import Checkpoint
from motley.engine.checkpoint.model_record import descriptions_digest, installed_libraries
from motley.engine.checkpoint.origins import origins
from motley.engine.predictions import DataRow, rows_in_order
from motley.engine.runtime.world import World
from motley.models.assembly import Assembly
from motley.recipe.changes import deciding_values
from motley.version import VERSION


def model_stamp(assembly: Assembly, checkpoint: Checkpoint | None, pretrained: Collection[str], world: World) -> str:
    """A text that changes with the model's function.

    Its weights are the `checkpoint`'s, and for the `pretrained` parts also those in the models' own files.
    """
    recipe = assembly.recipe
    described = {
        "settings": deciding_values(recipe.modules()),
        "seed": recipe.train.seed,
        "precision": [recipe.train.precision, str(world.dtype)],
        "descriptions": descriptions_digest(assembly),
        "weights": {part: origin.sha256 for part, origin in origins(assembly, pretrained).items()},
        "checkpoint": sorted(checkpoint.files.values()) if checkpoint else None,
        "code": [VERSION, recipe.plugins, installed_libraries()],
    }
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def sample_stamps(index: Index, numbers: np.ndarray, model: str, world: World) -> np.ndarray:
    """[samples], of the `model`'s stamp and the files of each one's media. All ranks share the work for `numbers`."""
    stamps = np.full(len(index), _hashed([model]), dtype=np.uint64)
    with_media = np.intersect1d(numbers, index.with_items())
    ranks = world.everyone.size
    own = [_hashed([model, *_file_stamps(index, number)]) for number in with_media[world.rank :: ranks].tolist()]
    for rank, share in enumerate(world.gather(own)):
        stamps[with_media[rank::ranks]] = np.array(share, dtype=np.uint64)
    return stamps


def row_stamps(index: Index, model: str, world: World) -> np.ndarray:
    """[rows], of each one's place and of its samples' digests and stamps. All ranks call this; the first gets it."""
    stamps = sample_stamps(index, np.arange(len(index)), model, world)
    of_samples = np.stack([stamps.view(np.int64), index.digests(), index.content_digests()], axis=1)

    def stamp_of(row: DataRow) -> int:
        return _hashed([model, row.place, row.fault, of_samples[row.samples].tobytes().hex()])

    rows = rows_in_order(index, len(index)) if world.rank == 0 else ()
    return np.fromiter(map(stamp_of, rows), dtype=np.uint64)


def _file_stamps(index: Index, number: int) -> list[str]:
    locations = {item.location for item in index.items_of(number)}
    files = {file_of(part) for location in locations for part in parts_of(location)}
    return [stamp(file) for file in sorted(files)]


def _hashed(texts: list[str]) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(texts).encode(), digest_size=8).digest())
