"""Generation with the decoder, for a pack of prompts at once."""

from collections.abc import Collection
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from motley.models.cache import Cache
from motley.models.llm.inputs import PackInputs
from motley.models.llm.sampling import Sampler


class NextLogits(Protocol):
    def __call__(self, ids: Tensor, pack: PackInputs, cache: Cache, rows: Tensor) -> Tensor:
        """Runs these tokens behind those in the cache, and returns the logits of `rows`."""


@torch.no_grad()
def generate_greedily(
    next_logits: NextLogits,
    ids: Tensor,
    pack: PackInputs,
    limit: int,
    stop: Collection[int],
    sampler: Sampler | None = None,
) -> list[list[int]]:
    """Takes the largest logit each time. With a sampler's noise on the logits, that is a draw."""
    lengths = np.array(pack.documents.lengths)
    cache = Cache(lengths.tolist(), limit, ids.device)
    last_rows = pack.documents.starts[1:].long() - 1
    every_row = torch.arange(len(lengths), device=ids.device)
    logits = next_logits(ids, pack, cache, last_rows)

    rotary_starts = _next_rotary_positions(pack)
    answers: list[list[int]] = [[] for _ in lengths]
    unfinished = set(range(len(lengths)))
    for generated in range(1, limit + 1):
        if sampler:
            logits = sampler.with_noise(logits)
        chosen = logits.argmax(dim=-1)
        for prompt, token in enumerate(chosen.tolist()):
            if token in stop:
                unfinished.discard(prompt)
            elif prompt in unfinished:
                answers[prompt].append(token)
        if not unfinished or generated == limit:
            break
        positions = torch.as_tensor(lengths + generated - 1, device=ids.device)
        step = PackInputs(
            pack.documents, positions, lengths + generated, rotary_positions=rotary_starts + generated - 1
        )
        logits = next_logits(chosen, step, cache, every_row)
    return answers


def _next_rotary_positions(pack: PackInputs) -> Tensor:
    """[prompts]: one more than each prompt's largest position on any axis."""
    positions = pack.positions if pack.rotary_positions is None else pack.rotary_positions
    return torch.stack([prompt.max() + 1 for prompt in positions.split(list(pack.documents.lengths))])
