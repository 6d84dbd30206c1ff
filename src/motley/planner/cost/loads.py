"""The work of a pass as a vector of a few counts: tokens, attention pairs, supervised rows and so on.

Every cost in the model (seconds, bytes, FLOPs) is linear in these counts. So a cost is a vector too, with a coefficient
for each count, and one matrix product prices all the packs of a step:

    cost = 2 * width * TOKENS + 100 * ONE    # so much for each token, and so much for each pass
    counts @ cost                            # the cost of passes with these counts
    counts @ TOKENS                          # their tokens
"""

import numpy as np

from motley.kernels.attention.hopper import CUDNN_MIN_TOKENS
from motley.models.flops import Work
from motley.models.tower import Tower
from motley.schedule.packs import Packs
from motley.schedule.sizes import Sizes

Counts = np.ndarray  # [..., counts]
Form = np.ndarray  # [counts]

(
    ONE,  # 1 for each pass
    TOKENS,
    PAIRS,  # of a query and a key that it attends to
    LONG_PAIRS,  # in place of `PAIRS` where a pack is one long document, which has a faster kernel
    NEAR_PAIRS,  # the pairs within the model's sliding window
    ROWS,  # that go through the LM head, or through an encoder's projector
    DOCUMENTS,
    LOGIT_CHUNKS,  # into which the loss cuts a pack's logits
) = np.eye(8)
NOTHING = 0 * ONE


def as_form(rates: Work) -> Form:
    """FLOPs as a cost."""
    return (
        rates.tokens * TOKENS + rates.pairs * (PAIRS + LONG_PAIRS) + rates.window_pairs * NEAR_PAIRS + rates.rows * ROWS
    )


def samples_load(lengths: np.ndarray, supervised: np.ndarray, window: int | None) -> Counts:
    """[samples, counts], from the lengths of their sequences, which are [2, samples]."""
    return _documents_load(lengths, window).sum(axis=0) + supervised[:, None] * ROWS


def _documents_load(lengths: np.ndarray, window: int | None) -> Counts:
    """[..., counts], for documents of the LLM, whose attention is causal."""
    window_lengths = np.minimum(lengths, window or 0)
    pairs = lengths * (lengths + 1) / 2
    window_pairs = window_lengths * (lengths - (window_lengths - 1) / 2)
    columns = np.stack([lengths, pairs, window_pairs, lengths > 0], axis=-1)
    return columns @ np.stack([TOKENS, PAIRS, NEAR_PAIRS, DOCUMENTS])


def items_load(tower: Tower, rows: np.ndarray) -> Counts:
    """[items, counts], for an encoder's items that take so many of the LLM's tokens."""
    sequences, length = tower.sequences(rows)
    columns = np.stack([sequences * length, sequences * length**2, rows], axis=-1)
    return columns @ np.stack([TOKENS, PAIRS, ROWS])


def sum_into_passes(counts: Counts, pass_of: np.ndarray, passes: int) -> Counts:
    """[passes, counts], from the counts of documents or items, and the pass that each belongs to."""
    return np.stack([np.bincount(pass_of, column, passes) for column in counts.T], axis=-1) + ONE


def pack_counts(sizes: Sizes, packs: Packs, window: int | None, padded: bool) -> Counts:
    """[microbatches, replicas, counts]. With `padded`, every sequence is as long as the longest of its pack."""
    all_packs = [pack for by_replica in packs for pack in by_replica]
    samples = np.array([sample for pack in all_packs for sample in pack.samples], dtype=np.int64)
    pack_of = np.repeat(np.arange(len(all_packs)), [len(pack.samples) for pack in all_packs])
    fillers = np.array([pack.filler for pack in all_packs])
    lengths = sizes.sequence_lengths()[:, samples]
    if padded:
        longest = np.zeros_like(fillers)
        np.maximum.at(longest, pack_of, lengths.max(axis=0))
        lengths = np.where(lengths > 0, longest[pack_of], 0)
    counts = sum_into_passes(samples_load(lengths, sizes.supervised[samples], window), pack_of, len(all_packs))
    counts += _documents_load(fillers, window)
    return with_long_pairs(counts).reshape(len(packs), -1, len(ONE))


def with_long_pairs(counts: Counts) -> Counts:
    """The counts, with `PAIRS` moved to `LONG_PAIRS` in each pack that is one long document."""
    one_long_document = (counts @ DOCUMENTS < 2) & (counts @ TOKENS >= CUDNN_MIN_TOKENS)
    moved = np.where(one_long_document, counts @ PAIRS, 0)
    return counts + moved[..., None] * (LONG_PAIRS - PAIRS)
