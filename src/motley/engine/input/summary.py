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
from motley.recipe.changes import for_one_process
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
        marks = np.percentile(values, [0, 50, 95, 100], method="inverted_cdf") if len(values) else [0] * 4
        return Distribution(len(values), int(values.sum(dtype=np.int64)), *map(int, marks))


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
        unread = sorted(
            note.removeprefix(notes.UNREAD_COLUMN) for note in noted if note.startswith(notes.UNREAD_COLUMN)
        )
        lost = index.count(notes.LOST_TOKENS)
        share = lost / (lost + int(index.supervised.sum(dtype=np.int64)))
        return Omissions(unread, share, index.count(notes.DROPPED_THOUGHTS), index.count(notes.DROPPED_REMARKS))

    def lines(self) -> Iterator[tuple[str, str]]:
        """A label and a text for each that there is."""
        if self.unread_columns:
            more = len(self.unread_columns) - LISTED_COLUMNS
            yield (
                "unread columns",
                ", ".join(self.unread_columns[:LISTED_COLUMNS]) + (f" and {more:,} more" if more > 0 else ""),
            )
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
    items: dict[str, tuple[str, Distribution]]  # by encoder: its modality, and the tokens of an item
    truncated: int
    omissions: Omissions
    skipped: dict[str, int]  # by reason
    mixture: tuple[tuple[str, float], ...]  # each data set's share of the samples drawn
    micro_tokens: int
    packs_a_step: float  # on one replica
    pack_fill: float


def summarise(index: Index, assembly: Assembly, packed_steps: int = STEPS) -> Summary:
    recipe, sizes = assembly.recipe, index.sizes(np.arange(len(index)))
    order, room = Order.of(recipe, index.tokens, index.mixture), recipe.train.micro_tokens
    grid, packing = arrange(for_one_process(recipe), 1).llm, assembly.packing(room)
    steps = [pack(index.tokens[order.samples(batch)], packing, grid) for batch in islice(order.batches(), packed_steps)]
    filled = [min(own.tokens - own.filler, room) / room for step in steps for (own,) in step]
    weights = [(entry.path, entry.weight) for entry in recipe.data.train if entry.weight and index.mixture]
    return Summary(
        samples=len(index),
        lengths=Distribution.of(index.tokens),
        supervised=int(sizes.supervised.sum()),
        items={
            name: (tower.encoder.modality, Distribution.of(sizes.item_rows[sizes.item_encoder == number]))
            for number, (name, tower) in enumerate(assembly.towers.items())
        },
        truncated=index.count(notes.TRUNCATED),
        omissions=Omissions.of(index),
        skipped=dict(Counter(reason for file in index.files for _, reason, _ in file.findings.skipped).most_common()),
        mixture=tuple((path, weight / sum(other for _, other in weights)) for path, weight in weights),
        micro_tokens=room,
        packs_a_step=len(filled) / max(len(steps), 1),
        pack_fill=sum(filled) / max(len(filled), 1),
    )
