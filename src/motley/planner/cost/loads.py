"""What a pass works on, as a few counts. Every cost is linear in them, so one product prices all packs of a step."""

import numpy as np

from motley.kernels.attention.hopper import LONG
from motley.models.assembly import Tower
from motley.schedule.packs import Pack
from motley.schedule.sizes import Sizes

Load = np.ndarray  # [..., counts]
Form = np.ndarray  # [counts]: `load @ form` is the cost

# PAIRS are those of a query and a key; LONG_PAIRS the same in a pack of one long document, which has a faster kernel;
# NEAR_PAIRS those within the model's sliding window. ROWS go through the head, or through an encoder's projector.
ONE, TOKENS, PAIRS, LONG_PAIRS, NEAR_PAIRS, ROWS, DOCUMENTS, LOGIT_CHUNKS = np.eye(8)
NOTHING = 0 * ONE


def documents_load(lengths: np.ndarray, supervised: np.ndarray, window: int | None) -> Load:
    """[documents, counts]."""
    near = np.minimum(lengths, window or 0)
    counts = (
        (lengths, TOKENS),
        (lengths * (lengths + 1) / 2, PAIRS),
        (near * (lengths - (near - 1) / 2), NEAR_PAIRS),
        (supervised, ROWS),
        (lengths > 0, DOCUMENTS),
    )
    return np.stack([count for count, _ in counts], axis=-1) @ np.stack([form for _, form in counts])


def items_load(tower: Tower, rows: np.ndarray) -> Load:
    """[items, counts], for items that take so many of the LLM's tokens."""
    projector = tower.projector
    count, length = tower.encoder.sequences(rows * projector.merge**projector.axes)
    return np.stack([count * length, count * length**2, rows], axis=-1) @ np.stack([TOKENS, PAIRS, ROWS])


def summed(load: Load, owners: np.ndarray, count: int) -> Load:
    """[count, counts]: the passes that these documents or items make up."""
    return np.stack([np.bincount(owners, column, count) for column in load.T], axis=-1) + ONE


def packs_load(sizes: Sizes, packs: tuple[tuple[Pack, ...], ...], window: int | None, padded: bool) -> Load:
    """[microbatches, replicas, counts]."""
    flat = [pack for replicas in packs for pack in replicas]
    samples = np.array([sample for pack in flat for sample in pack.samples], dtype=np.int64)
    owners = np.repeat(np.arange(len(flat)), [len(pack.samples) for pack in flat])
    lengths, fillers = sizes.tokens[samples], np.array([pack.filler for pack in flat])
    if padded:
        np.maximum.at(longest := np.zeros_like(fillers), owners, lengths)
        lengths = longest[owners]
    load = summed(documents_load(lengths, sizes.supervised[samples], window), owners, len(flat))
    load += documents_load(fillers, 0 * fillers, window)
    return with_long_pairs(load).reshape(len(packs), -1, len(ONE))


def with_long_pairs(load: Load) -> Load:
    long = (load @ DOCUMENTS < 2) & (load @ TOKENS >= LONG)
    return load + (long * (load @ PAIRS))[..., None] * (LONG_PAIRS - PAIRS)
