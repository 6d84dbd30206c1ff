"""What Motley must know of a kind of published vision-language model to take it apart, and to put it together."""

from abc import ABC, abstractmethod
from typing import Literal

from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from motley.models.connectors.projector import ProjectorBlueprint
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.source import Source
from motley.models.tower import Tower
from motley.recipe import Encoder

# The decoder's embedding, layers and final norm are its body.
VlmPart = Literal["body", "head", "encoder", "projector"]


class VlmFamily(ABC):
    # Starting from such a model.

    @abstractmethod
    def configure_encoder(self, encoder: EncoderBlueprint, settings: Encoder) -> None:
        """Has the model's own encoder give the features that its projector was trained on."""

    @abstractmethod
    def projector(self, source: Source) -> ProjectorBlueprint:
        """The one in the model's files."""

    # Exporting to its class.

    @abstractmethod
    def fits(self, projector: ProjectorBlueprint) -> bool:
        """Whether the class has this kind of projector."""

    @abstractmethod
    def stored(self, part: VlmPart, key: str) -> str:
        """The key of a weight in the model's files, from its key within its part."""

    @abstractmethod
    def config(self, text: PreTrainedConfig, tower: Tower, image_id: int) -> PreTrainedConfig: ...

    @abstractmethod
    def processor(self, tower: Tower, tokenizer: PreTrainedTokenizerBase, image_token: str) -> ProcessorMixin: ...
