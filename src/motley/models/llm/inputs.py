"""A pack on the device, as a language model takes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from motley.kernels.documents import Documents
from motley.objectives.objective import Objective

ModelInputs = dict[str, Any]  # the arguments of a transformers model's forward pass, as its processor makes them


@dataclass(frozen=True)
class Features:
    """An encoder's rows, which take the place of tokens' embeddings."""

    positions: Tensor  # [rows], in this rank's slice of the pack
    rows: Tensor  # [rows, width]; or wider, with the sets that are added after the first layers beside that


@dataclass(frozen=True)
class Sequences:
    """A pack's documents without its filler, whose tokens the context ranks share out."""

    ends: np.ndarray  # [sequences], in the whole pack
    first_row: int  # of this rank's part of the pack
    ranks: int
    sum_over_ranks: Callable[[Tensor], Tensor]  # its backward pass is the same sum


@dataclass(frozen=True)
class Targets:
    rows: Tensor  # [supervised], of the tokens that predict them
    ids: Tensor  # [supervised]
    objective: Objective
    scale: float  # one over the objective's denominator for the whole step
    sequences: Sequences
    values: Mapping[str, Tensor]  # each [supervised, ...]
    logged: dict[str, Tensor]  # the objective fills it


class TokenCounts(NamedTuple):
    """What the balance loss is normalised by."""

    in_pack: int  # without its filler
    in_step: int


@dataclass(frozen=True)
class PackInputs:
    """Under context parallelism `documents` describes the whole pack, and the rest this rank's part of it."""

    documents: Documents
    positions: Tensor  # [tokens], within the document
    document_lengths: np.ndarray  # [tokens], on the host
    features: tuple[Features, ...] = ()
    targets: Targets | None = None
    token_counts: TokenCounts | None = None  # in training
    rotary_positions: Tensor | None = None  # [tokens, 3] or [tokens], where they are not just `positions`
    model_inputs: tuple[ModelInputs, ...] = ()  # of each document, for a model that runs its own tower


def with_features(embedded: Tensor, features: tuple[Features, ...]) -> Tensor:
    """Features enter by position. The result requires a gradient in every pack, so all ranks build one graph."""
    for entry in features:
        embedded = embedded.index_copy(0, entry.positions, entry.rows[:, : embedded.shape[1]])
    return embedded if embedded.requires_grad else embedded.requires_grad_()
