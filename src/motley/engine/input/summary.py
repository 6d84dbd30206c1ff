"""A data set in figures."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from motley.data.index import notes
from motley.data.index.reader import Index
from motley.data.order import Order
from motley.errors import counted
from motley.models.assembly import Assembly
from motley.recipe import Recipe
from motley.recipe.changes import for_one_process
from motley.schedule.media_layout import VIDEO
from motley.schedule.packs import pack
from motley.schedule.topology import arrange

STEPS = 50  # that are packed, to see how full packs get
LISTED_COLUMNS = 50


@dataclass(frozen=True)
class Distribution:
    count: int
    total: int
    least: int
    median: int
    p95: int  # the 95th percentile
    most: int

    @staticmethod
    def of(values: np.ndarray) -> "Distribution":
        if not len(values):
            return Distribution(0, 0, 0, 0, 0, 0)
        percentiles = np.percentile(values, [0, 50, 95, 100], method="inverted_cdf")
        return Distribution(len(values), int(values.sum(dtype=np.int64)), *map(int, percentiles))


@dataclass(frozen=True)
class Omissions:
    """What the files hold, and the samples do not."""

    unread_columns: list[str]
    lost_share: float  # of the supervised tokens, to `data.max_length`
    dropped_thoughts: int  # that the template leaves out of earlier turns
    dropped_remarks: int  # texts that it leaves out beside tool calls

    @staticmethod
    def of(index: Index) -> "Omissions":
        noted = {note for file in index.files for note in file.findings.counts}
        unread = [note.removeprefix(notes.UNREAD_COLUMN) for note in noted if note.startswith(notes.UNREAD_COLUMN)]
        lost = index.count(notes.LOST_TOKENS)
        kept = int((Index(index.files) if index.split else index).supervised.sum(dtype=np.int64))
        return Omissions(
            unread_columns=sorted(unread),
            lost_share=lost / (lost + kept) if lost else 0.0,
            dropped_thoughts=index.count(notes.DROPPED_THOUGHTS),
            dropped_remarks=index.count(notes.DROPPED_REMARKS),
        )

    def lines(self) -> Iterator[tuple[str, str]]:
        """A label and a text for each kind of omission that there is."""
        if self.unread_columns:
            listed = ", ".join(self.unread_columns[:LISTED_COLUMNS])
            unlisted = len(self.unread_columns) - LISTED_COLUMNS
            yield "unread columns", f"{listed} and {unlisted:,} more" if unlisted > 0 else listed
        if self.lost_share:
            yield "lost to max_length", f"{max(self.lost_share, 0.001):.1%} of the supervised tokens"
        if self.dropped_thoughts:
            yield "reasoning dropped", f"from {counted(self.dropped_thoughts, 'earlier turn')}, by the template"
        if self.dropped_remarks:
            yield "text dropped", f"from {counted(self.dropped_remarks, 'turn')} with tool calls, by the template"


@dataclass(frozen=True)
class Summary:
    samples: int
    lengths: Distribution  # in tokens
    supervised: int
    items: dict[str, tuple[str, Distribution]]  # by encoder: its modality, and the tokens of an image or clip
    videos: dict[str, Distribution]  # by encoder that is given some: the tokens of a video's frames
    truncated: int
    omissions: Omissions
    skipped: dict[str, int]  # by reason
    mixture: tuple[tuple[str, float], ...]  # each data set's share of the samples drawn
    micro_tokens: int
    packs_a_step: float  # on one replica
    pack_fill: float


def summarise(index: Index, assembly: Assembly, packed_steps: int = STEPS) -> Summary:
    video_rows = {name: index.media_rows(number, VIDEO) for number, name in enumerate(assembly.towers)}
    fills = _pack_fills(index, assembly, packed_steps)
    every_fill = [fill for step in fills for fill in step]
    skipped = sum((file.findings.reasons() for file in index.files), Counter[str]())
    return Summary(
        samples=len(index),
        lengths=Distribution.of(index.tokens),
        supervised=int(index.supervised.sum(dtype=np.int64)),
        items={
            name: (tower.encoder.modality, Distribution.of(index.media_rows(number, tower.encoder.modality)))
            for number, (name, tower) in enumerate(assembly.towers.items())
        },
        videos={name: Distribution.of(rows) for name, rows in video_rows.items() if len(rows)},
        truncated=index.count(notes.TRUNCATED),
        omissions=Omissions.of(index),
        skipped=dict(skipped.most_common()),
        mixture=_shares(assembly.recipe) if index.mixture else (),
        micro_tokens=assembly.recipe.train.micro_tokens,
        packs_a_step=len(every_fill) / max(len(fills), 1),
        pack_fill=sum(every_fill) / max(len(every_fill), 1),
    )


def _pack_fills(index: Index, assembly: Assembly, steps: int) -> list[list[float]]:
    """How full each pack of the first steps would be in one process."""
    recipe = assembly.recipe
    capacity = recipe.train.micro_tokens
    order = Order.of(recipe, index.tokens, index.mixture)
    grid = arrange(for_one_process(recipe), 1).llm
    packing = assembly.packing(capacity)
    fills = []
    for batch in islice(order.batches(), steps):
        microbatches = pack(index.tokens[order.samples(batch)], packing, grid)  # each has a pack for every replica
        fills.append([min(packed.tokens - packed.filler, capacity) / capacity for (packed,) in microbatches])
    return fills


def _shares(recipe: Recipe) -> tuple[tuple[str, float], ...]:
    weights = [(entry.path, entry.weight) for entry in recipe.data.train if entry.weight]
    total = sum(weight for _, weight in weights)
    return tuple((path, weight / total) for path, weight in weights)
