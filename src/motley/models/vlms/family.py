"""What Motley must know of a kind of published vision-language model to take it apart, and to put it together."""

from abc import ABC, abstractmethod
from typing import Literal

from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from motley.models.connectors.connector import ConnectorBlueprint
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.families.family import Family
from motley.models.source import Source
from motley.models.tower import Tower
from motley.recipe import Encoder

# The decoder's embedding, layers and final norm are its body.
VlmPart = Literal["body", "head", "encoder", "projector"]


class VlmFamily(ABC):
    text: Family | None = None  # of its language model, unless that goes by a `model_type` of its own

    @abstractmethod
    def encoder(self, source: Source, settings: Encoder, whole: Source | None) -> EncoderBlueprint:
        """The model's vision tower, which also says how media are cut up and marked.

        `whole` is the model with its tokenizer. Only a composable family gets None, when its tower serves another LLM.
        """

    @abstractmethod
    def connector(self, source: Source, encoder: EncoderBlueprint) -> ConnectorBlueprint:
        """The one in the model's files."""


class ComposableFamily(VlmFamily):
    """Its class takes any tower and any LLM. So its parts can be exchanged, and a model built from parts can be one."""

    @abstractmethod
    def fits(self, projector: ConnectorBlueprint) -> bool:
        """Whether the class has this kind of projector."""

    @abstractmethod
    def stored(self, part: VlmPart, key: str, tower: Tower) -> str:
        """The key of a weight as such models are published, from its key within its part."""

    @abstractmethod
    def config(self, text: PreTrainedConfig, tower: Tower, image_id: int) -> PreTrainedConfig: ...

    @abstractmethod
    def processor(self, tower: Tower, tokenizer: PreTrainedTokenizerBase, image_token: str) -> ProcessorMixin: ...
