"""What the engine asks of a language model, be it Motley's decoder or one of transformers'."""

from abc import abstractmethod
from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig

from motley.models.blueprint import Blueprint, Network
from motley.models.llm.inputs import PackInputs
from motley.models.llm.sampling import Sampler
from motley.models.source import Source
from motley.schedule.packs import Packing


class StageOutput(NamedTuple):
    value: Tensor  # hidden states, or on the last stage the pack's share of the loss
    router_loads: dict[int, Tensor]  # in training, by layer: each expert's tokens, and then the balance loss


class LanguageModel(Network):
    @abstractmethod
    def forward(self, inputs: Tensor, pack: PackInputs) -> StageOutput:
        """`inputs` are token ids on the first stage, and hidden states on the others."""

    @abstractmethod
    def logits(self, ids: Tensor, pack: PackInputs) -> Tensor:
        """[tokens, vocabulary]."""

    @abstractmethod
    def generate(
        self, ids: Tensor, pack: PackInputs, limit: int, stop: Collection[int], sampler: Sampler | None = None
    ) -> list[list[int]]:
        """Each document's continuation of at most `limit` tokens, without its stop token. Greedy unless sampled."""


class LanguageBlueprint(Blueprint):
    source: Source
    config: PreTrainedConfig
    width: int
    vocabulary: int
    depth: int
    longest: int | None = None  # the most positions that the model has weights for
    body: str = "model."  # what the stored keys of all but the head begin with
    has_three_axes = False  # its rotary positions are time, row and column
    differs_from_transformers = False  # a run has pinned a function that the installed version does not compute

    @abstractmethod
    def build(self, layers: range | None = None) -> LanguageModel:
        """The whole model, or the pipeline stage with these layers."""

    def width_before(self, layer: int) -> int:
        """Of the rows that a pipeline stage which begins with this layer receives."""
        return self.width

    def experts(self) -> int:
        """In each of the layers that Motley routes itself."""
        return 0

    def context(self) -> int | None:
        """The most tokens that the model is made for. A model without positions has no such limit."""
        text = self.config.get_text_config()
        positions = getattr(text, "max_position_embeddings", None) or 0
        rope = getattr(text, "rope_parameters", None) or {}
        if positions <= 0:
            return None
        if rope.get("rope_type") not in ("yarn", "dynamic"):  # the configs of other scalings give the stretched length
            return positions
        original = rope.get("original_max_position_embeddings") or positions
        return int(max(positions, original * (rope.get("factor") or 1)))

    def tied(self) -> bool:
        """Whether the head is the embedding table."""
        return getattr(self.config.get_text_config(), "tie_word_embeddings", False)

    def has_experts(self) -> bool:
        return self.experts() > 0

    def routed_layers(self) -> list[int]:
        """The numbers of the layers that Motley routes itself."""
        return []

    @abstractmethod
    def packing(self, micro_tokens: int) -> Packing:
        """How samples are to be packed for this model."""

    @abstractmethod
    def vocabulary_keys(self) -> set[str]:
        """The stored keys of the weights that have a row for each token."""
