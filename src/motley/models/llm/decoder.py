"""The one packed decoder, whole or as a pipeline stage."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from motley.kernels.loss import head_loss
from motley.models.blocks import BlockShape, Layer, MlpShape, MoeShape
from motley.models.blocks.common import Context, RmsNorm, Shares
from motley.models.cache import Cache
from motley.models.linear import blank
from motley.models.llm.inputs import PackInputs, with_features
from motley.models.llm.protocol import LanguageModel
from motley.models.parallel_hooks import ParallelHooks
from motley.models.rotary import Rotary


def takes_fp8(weight: str) -> bool:
    """Of a linear layer. Mamba's narrow projections do not, since a scan carries their errors far."""
    return not weight.endswith((".mamba.b.weight", ".mamba.c.weight", ".mamba.dt.weight"))


@dataclass(frozen=True)
class Architecture:
    width: int
    vocabulary: int
    tied: bool
    norm_eps: float
    padding: int | None  # as in transformers, looking this token up gives its row no gradient
    layers: tuple[tuple[BlockShape, ...], ...]


class Decoder(LanguageModel):
    def __init__(self, architecture: Architecture, rotary: Rotary | None, layers: range) -> None:
        super().__init__()
        self.architecture, self.rotary, self.hooks = architecture, rotary, ParallelHooks()
        self.first, self.last = layers.start == 0, layers.stop == len(architecture.layers)
        self.routes = any(isinstance(block, MoeShape) for at in layers for block in architecture.layers[at])
        self.dtype = torch.float32
        self.multiple = 1  # of the rows that its matmuls can take
        self.slice = 0  # which of a pack's slices this rank holds
        self.loads: dict[str, Tensor] = {}  # by layer: its router's, summed over the step's packs
        width, eps = architecture.width, architecture.norm_eps
        if self.first or (self.last and architecture.tied):
            self.embed = blank(architecture.vocabulary, width)
        self.layers = nn.ModuleDict({str(at): Layer(architecture.layers[at], width, eps) for at in layers})
        if self.last:
            self.norm = RmsNorm(width, eps)
        if self.last and not architecture.tied:
            self.head = blank(architecture.vocabulary, width)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers.values())

    def compute_in(self, dtype: torch.dtype) -> set[str]:
        """A table that is only looked up needs no rounded copy: its rows are rounded as they are read."""
        self.dtype = dtype
        return set() if self.architecture.tied else {"embed"}

    def forward(self, inputs: Tensor, pack: PackInputs) -> Tensor:
        if not self.last:
            return self._hidden(inputs, pack)
        assert pack.targets is not None
        head, hooks, targets = self._head(), self.hooks, pack.targets
        if isinstance(self.architecture.layers[-1][-1], MlpShape) and type(hooks) is ParallelHooks:
            spare = 2 + -(len(targets.rows) + 2) % self.multiple  # the compiler treats 0 and 1 rows as special cases
            supervised = self.norm(self._hidden(inputs, pack, wanted=F.pad(targets.rows, (0, spare)))[:-spare])
        else:
            supervised = self.norm(hooks.gather(self._hidden(inputs, pack)).index_select(0, targets.rows))
        widest = hooks.widest_vocabulary(len(head))
        return head_loss(
            supervised, head, hooks.local_targets(targets.ids), targets.scale, hooks.combine_logits, widest
        )

    def _head(self) -> Tensor:
        return self.embed if self.architecture.tied else self.head

    def _hidden(
        self, hidden: Tensor, pack: PackInputs, cache: Cache | None = None, wanted: Tensor | None = None
    ) -> Tensor:
        """With `wanted`, only these rows pass the last MLP."""
        if self.first:
            embedded = self.hooks.embedding_lookup(hidden, self.embed, self.architecture.padding)
            hidden = with_features(embedded.to(self.dtype), pack.features)
        angles = self.rotary.angles(pack.positions, pack.document_lengths) if self.rotary else None
        context = Context(pack.documents, pack.positions, angles, self._shares(pack, len(hidden)), cache)
        for name, layer in self.layers.items():
            closing = int(name) == len(self.architecture.layers) - 1
            hidden, load = layer(hidden, replace(context, wanted=wanted) if closing else context)
            if load is not None:
                self.loads[name] = self.loads.get(name, 0) + load.double()
        return hidden

    def _shares(self, pack: PackInputs, rows: int) -> Shares | None:
        if not self.routes or pack.tokens is None:
            return None
        starts, (real, in_step) = pack.documents.starts, pack.tokens
        at = torch.arange(self.slice * rows, (self.slice + 1) * rows, device=starts.device, dtype=starts.dtype)
        document = torch.searchsorted(starts, at, right=True) - 1
        return Shares(document, (at < real) / starts.diff()[document].float() / in_step)

    def logits(self, ids: Tensor, pack: PackInputs) -> Tensor:
        return self.norm(self._hidden(ids, pack)) @ self._head().T

    @torch.no_grad()
    def generate(self, ids: Tensor, pack: PackInputs, limit: int, stop: Collection[int]) -> list[list[int]]:
        lengths = np.array(pack.documents.lengths)
        cache = Cache(lengths.tolist(), limit, ids.device)
        hidden = self._hidden(ids, pack, cache)[pack.documents.starts[1:].long() - 1]
        answers: list[list[int]] = [[] for _ in lengths]
        going = set(range(len(lengths)))
        for count in range(1, limit + 1):
            chosen = (self.norm(hidden) @ self._head().T).argmax(dim=-1)
            for document, token in enumerate(chosen.tolist()):
                if token in stop:
                    going.discard(document)
                elif document in going:
                    answers[document].append(token)
            if not going or count == limit:
                break
            positions = torch.as_tensor(lengths + count - 1, device=ids.device)
            hidden = self._hidden(chosen, PackInputs(pack.documents, positions, lengths + count), cache)
        return answers
