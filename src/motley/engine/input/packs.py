"""Building a pack from samples' tokens, and moving it to the device. Training, evaluation and generation share this."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from motley.data.sample import Item
from motley.engine.input.positions import three_axis_positions
from motley.kernels.documents import Documents, to_device
from motley.models.encoders.protocol import on_device
from motley.models.llm.inputs import Features, ModelInputs, PackInputs, Targets, TokenCounts
from motley.schedule.sizes import ragged_range

UNSUPERVISED = -1
EVERY_ROW = slice(None)
# A sample's ids, and where its answers begin and end.
Tokens = tuple[Sequence[int] | np.ndarray, Iterable[Sequence[int]]]


@dataclass(frozen=True)
class HostPack:
    """A context rank's part of a pack, as in `PackInputs`."""

    lengths: tuple[int, ...]  # of the whole pack's documents, with the filler last
    real: int  # tokens of the whole pack, less its filler
    positions: np.ndarray
    document_lengths: np.ndarray
    ids: np.ndarray
    targets: np.ndarray  # [2, supervised]: the rows that predict, and the ids that they are to predict
    own_targets: slice  # which of the whole pack's these are
    rotary_positions: np.ndarray | None = None
    model_inputs: tuple[ModelInputs, ...] = ()
    samples: tuple[int, ...] = ()  # their indices in the batch
    values: dict[str, np.ndarray] = field(default_factory=dict)  # for the objective, each [supervised, ...]

    def on_device(
        self,
        device: torch.device,
        features: tuple[Features, ...] = (),
        targets: Targets | None = None,
        token_counts: TokenCounts | None = None,
    ) -> PackInputs:
        documents = Documents.of(self.lengths, device)
        positions = to_device(self.positions, device)
        rotary_positions = None if self.rotary_positions is None else to_device(self.rotary_positions, device)
        model_inputs = tuple(on_device(inputs, device) for inputs in self.model_inputs)
        return PackInputs(
            documents, positions, self.document_lengths, features, targets, token_counts, rotary_positions, model_inputs
        )


def build_pack(
    sequence_lengths: Sequence[int],
    tokens: Iterable[Tokens],
    filler: int = 0,
    rows: slice = EVERY_ROW,
    items: Iterable[Sequence[Item]] | None = None,
) -> HostPack:
    """These `rows` of the sequences, one after the other, and of a filler document of so many tokens.

    `tokens` are by sample, of which a pair is two sequences. A pipeline stage that needs neither ids nor targets gives
    none. With each sequence's `items`, it gets rotary positions on three axes.
    """
    lengths = np.array([*sequence_lengths, filler] if filler else sequence_lengths, dtype=np.int64)
    ids = np.zeros(lengths.sum(), dtype=np.int64)
    labels = np.full_like(ids, UNSUPERVISED)
    start = 0
    for sample_ids, answers in tokens:
        ids[start : start + len(sample_ids)] = sample_ids
        for begin, end in answers:  # labels shift here, before the pack is cut
            labels[start + begin - 1 : start + end - 1] = sample_ids[begin:end]
        start += len(sample_ids)

    rotary_positions = None
    if items is not None:
        by_sequence = map(three_axis_positions, sequence_lengths, items)
        rotary_positions = np.concatenate([*by_sequence, three_axis_positions(filler, ())])[rows]

    supervised = np.flatnonzero(labels[rows] != UNSUPERVISED)
    earlier = int(np.count_nonzero(labels[: rows.start or 0] != UNSUPERVISED))
    return HostPack(
        lengths=tuple(lengths.tolist()),
        real=len(ids) - filler,
        positions=ragged_range(lengths)[rows],
        document_lengths=np.repeat(lengths, lengths)[rows],
        ids=ids[rows],
        targets=np.stack([supervised, labels[rows][supervised]]),
        own_targets=slice(earlier, earlier + len(supervised)),
        rotary_positions=rotary_positions,
    )
