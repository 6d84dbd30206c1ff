"""The log-probability of each supervised token, under the job's own layout."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from motley.data.index.reader import Index
from motley.engine.evaluation import batches_of, forward_passes
from motley.engine.input.collate import StepInputs
from motley.engine.rank import Rank
from motley.objectives.scoring import Scoring

TokenValues = dict[str, np.ndarray]  # by name, each [supervised tokens, ...]


@dataclass(frozen=True)
class Scored:
    number: int  # of the sample in the index
    values: TokenValues  # `logprobs`, and with a top k also `top_ids` and `top_logprobs`
    fault: str = ""  # why its media did not decode; then it has no values


def token_scores(rank: Rank, index: Index, numbers: np.ndarray | None = None) -> Iterator[Scored]:
    """Of these samples, or of all, in order. All ranks call this, and all get every result."""
    numbers = np.arange(len(index)) if numbers is None else numbers
    for batch in scored_batches(rank, index, batches_of(rank, index, numbers)):
        yield from batch


def scored_batches(rank: Rank, index: Index, batches: list[np.ndarray], top_k: int = 0) -> Iterator[list[Scored]]:
    """The same, a batch at a time."""
    for step, _ in forward_passes(rank, index, batches, Scoring(top_k)):
        by_sample = iter(_gathered(rank, step, index))
        yield [
            Scored(number, {}, step.left_out[number]) if number in step.left_out else Scored(number, next(by_sample))
            for number in step.drawn.tolist()
        ]


def _gathered(rank: Rank, step: StepInputs, index: Index) -> list[TokenValues]:
    """What the ranks have logged of the step that has just run, for each of its samples."""
    counts = index.supervised[step.samples]
    ends = counts.cumsum()
    pieces = []
    for microbatch, logged in rank.executor.logged().items():
        pack = step.packs[microbatch]
        places = [np.arange(ends[sample] - counts[sample], ends[sample]) for sample in pack.samples]
        if places:
            values = {name: tensor.cpu().numpy() for name, tensor in logged.items()}
            pieces.append((np.concatenate(places)[pack.own_targets], values))

    whole: TokenValues = {}
    for pieces_of_a_rank in rank.world.gather(pieces):
        for places_in_step, values in pieces_of_a_rank:
            for name, array in values.items():
                if name not in whole:
                    whole[name] = np.empty((counts.sum(), *array.shape[1:]), array.dtype)
                whole[name][places_in_step] = array
    return [
        {name: array[end - count : end] for name, array in whole.items()}
        for count, end in zip(counts, ends, strict=True)
    ]
