"""The one packed decoder, whole or as a pipeline stage."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from motley.errors import MotleyError
from motley.models.blocks.common import BalanceWeights, Context, RmsNorm
from motley.models.blocks.layer import Layer
from motley.models.blocks.shape import BlockShape
from motley.models.blueprint import Role
from motley.models.cache import Cache
from motley.models.linear import meta_parameter
from motley.models.llm.generation import generate_greedily
from motley.models.llm.heads import FusedHead
from motley.models.llm.inputs import PackInputs, with_features
from motley.models.llm.protocol import LanguageModel, StageOutput
from motley.models.llm.sampling import Sampler
from motley.models.parallel_hooks import ParallelHooks
from motley.models.rotary import Rotary


@dataclass(frozen=True)
class Architecture:
    width: int
    vocabulary: int
    tied: bool
    norm_eps: float
    padding: int | None  # as in transformers, looking this token up gives its row no gradient
    layers: tuple[tuple[BlockShape, ...], ...]
    later_features: int = 0  # DeepStack: so many first layers each have a further set of features added to their result
    zero_centred_norms: bool = False  # their gain is `1 + weight`

    def blocks(self) -> list[BlockShape]:
        return [block for layer in self.layers for block in layer]


class Decoder(LanguageModel):
    parameter_roles = (("embed", Role.EMBEDDING),)

    def __init__(self, architecture: Architecture, rotary: Rotary | None, layers: range) -> None:
        super().__init__()
        self.architecture = architecture
        self.rotary = rotary
        self.is_first_stage = layers.start == 0
        self.is_last_stage = layers.stop == len(architecture.layers)
        self.has_experts = any(block.experts() for number in layers for block in architecture.layers[number])

        # Sharding and the engine set these.
        self.hooks = ParallelHooks()
        self.dtype = torch.float32
        self.slice_index = 0  # which of a pack's `cp × tp` slices this rank holds

        width, eps = architecture.width, architecture.norm_eps
        if self.is_first_stage or (self.is_last_stage and architecture.tied):
            self.embed = meta_parameter(architecture.vocabulary, width)
        self.layers = nn.ModuleDict({str(number): Layer(architecture.layers[number], width, eps) for number in layers})
        if self.is_last_stage:
            self.norm = RmsNorm(width, eps)
        if self.is_last_stage and not architecture.tied:
            self.head = meta_parameter(architecture.vocabulary, width)
        for module in self.modules():
            if isinstance(module, RmsNorm):
                module.zero_centred = architecture.zero_centred_norms

    def blocks(self) -> list[nn.Module]:
        return list(self.layers.values())

    def after_blocks(self) -> list[nn.Parameter]:
        if not self.is_last_stage:
            return []
        is_also_looked_up = self.architecture.tied and self.is_first_stage
        return [self.norm.weight] if is_also_looked_up else [self.norm.weight, self._head_weight()]

    def compute_in(self, dtype: torch.dtype) -> set[str]:
        """A table that is only looked up needs no rounded copy: its rows are rounded as they are read."""
        self.dtype = dtype
        return set() if self.architecture.tied else {"embed"}

    def forward(self, inputs: Tensor, pack: PackInputs) -> StageOutput:
        if not self.is_last_stage:
            return self._run_layers(inputs, pack)
        targets = pack.targets
        assert targets is not None
        supervised, router_loads = self._supervised_rows(inputs, pack, targets.rows)
        head = FusedHead(targets, self.norm(supervised), self._head_weight(), self.hooks)
        return StageOutput(targets.objective.loss(head), router_loads)

    def logits(self, ids: Tensor, pack: PackInputs) -> Tensor:
        return self._logits_of(self._run_layers(ids, pack).value)

    def generate(
        self, ids: Tensor, pack: PackInputs, limit: int, stop: Collection[int], sampler: Sampler | None = None
    ) -> list[list[int]]:
        for block in self.architecture.blocks():
            if not (block.row_wise or block.generates):
                raise MotleyError(f"llm.model: its {block.name} block keeps no cache, so it cannot generate")
        return generate_greedily(self._next_logits, ids, pack, limit, stop, sampler)

    def _next_logits(self, ids: Tensor, pack: PackInputs, cache: Cache, rows: Tensor) -> Tensor:
        return self._logits_of(self._run_layers(ids, pack, cache).value[rows])

    def _logits_of(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden) @ self._head_weight().T

    def _head_weight(self) -> nn.Parameter:
        return self.embed if self.architecture.tied else self.head

    def _supervised_rows(self, inputs: Tensor, pack: PackInputs, rows: Tensor) -> StageOutput:
        """These rows of the last layer's result. No other is ever read, so a row-wise last block skips the rest."""
        last_block = self.architecture.layers[-1][-1]
        takes_features = len(self.architecture.layers) <= self.architecture.later_features
        if not last_block.row_wise or self.hooks.splits_rows or takes_features:
            hidden, router_loads = self._run_layers(inputs, pack)
            return StageOutput(self.hooks.gather(hidden).index_select(0, rows), router_loads)
        spare = 2 + -(len(rows) + 2) % self.row_multiple  # the compiler treats 0 and 1 rows as special cases
        hidden, router_loads = self._run_layers(inputs, pack, wanted_rows=F.pad(rows, (0, spare)))
        return StageOutput(hidden[:-spare], router_loads)

    def _run_layers(
        self, inputs: Tensor, pack: PackInputs, cache: Cache | None = None, wanted_rows: Tensor | None = None
    ) -> StageOutput:
        hidden, *later_features = self._embedded(inputs, pack) if self.is_first_stage else self._received(inputs)
        rotary_positions = pack.positions if pack.rotary_positions is None else pack.rotary_positions
        context = Context(
            documents=pack.documents,
            positions=pack.positions,
            angles=self.rotary.angles(rotary_positions, pack.document_lengths) if self.rotary else None,
            balance=self._balance_weights(pack, len(hidden)),
            cache=cache,
            recompute=self.recompute,
        )
        router_loads = {}
        for name, layer in self.layers.items():
            number = int(name)
            if number == len(self.architecture.layers) - 1:
                context = replace(context, wanted_rows=wanted_rows)
            hidden, load = layer(hidden, context)
            if later_features:
                hidden = hidden + later_features.pop(0)
            if load is not None:
                router_loads[number] = load
        if later_features and not self.is_last_stage:  # they travel on beside the hidden states
            hidden = torch.cat([hidden, *later_features], dim=1)
        return StageOutput(hidden, router_loads)

    def _embedded(self, ids: Tensor, pack: PackInputs) -> list[Tensor]:
        """The first layer's input, and then each later set of features, with zeros in the rows of text."""
        embedded = self.hooks.embedding_lookup(ids, self.embed, self.architecture.padding).to(self.dtype)
        if not self.architecture.later_features:
            return [with_features(embedded, pack.features)]
        # One split has one gradient, where each slice would have its own of the full width.
        sets = [entry.rows.split(self.architecture.width, dim=1) for entry in pack.features]
        first = tuple(replace(entry, rows=rows[0]) for entry, rows in zip(pack.features, sets, strict=True))
        results = [with_features(embedded, first)]
        for number in range(1, 1 + self.architecture.later_features):
            later = torch.zeros_like(embedded)
            for entry, rows in zip(pack.features, sets, strict=True):
                if number < len(rows):  # an encoder that is not the model's own has only the first set
                    later.index_copy_(0, entry.positions, rows[number])
            results.append(later)
        return results

    def _received(self, inputs: Tensor) -> list[Tensor]:
        """The same, from the stage before."""
        width = self.architecture.width
        if inputs.shape[1] == width:
            return [inputs]
        return [columns.contiguous() for columns in inputs.split(width, dim=1)]

    def _balance_weights(self, pack: PackInputs, rows: int) -> BalanceWeights | None:
        if not self.has_experts or pack.token_counts is None:
            return None
        starts = pack.documents.starts
        first_row = self.slice_index * rows
        row_in_pack = torch.arange(first_row, first_row + rows, device=starts.device, dtype=starts.dtype)
        document = torch.searchsorted(starts, row_in_pack, right=True) - 1
        is_real = row_in_pack < pack.token_counts.in_pack
        document_length = starts.diff()[document].float()
        return BalanceWeights(document, is_real / document_length / pack.token_counts.in_step)
