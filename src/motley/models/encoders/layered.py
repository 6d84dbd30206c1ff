"""What all encoders from transformers share: a stack of layers, tapped somewhere, and weights by their files' names."""

import copy
import re
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_MAPPING, PreTrainedConfig, PreTrainedModel

from motley.errors import MotleyError
from motley.models.blueprint import Fill, Network, Shape, Stored, from_file, renamed, without_weights
from motley.models.encoders.lighter import lighten
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.source import Source, StoredTensor
from motley.recipe import Encoder


@dataclass(frozen=True, kw_only=True)
class EncoderFamily:
    """Weight names here are those of transformers' files, which stay the same from version to version."""

    anchor: str  # a weight that only this encoder has
    unused: str  # pattern of the weights that take no part in the features
    by_outputs: str  # patterns of the linear layers that tensor parallelism splits, one way or the other
    by_inputs: str
    names: tuple[tuple[str, str], ...] = ()  # from names in memory to those in files
    optional: str | None = None  # pattern of the weights that files may leave at their first values
    joined: tuple[tuple[str, ...], str] = ((), "")  # weights that files hold as one, and its name
    in_files: tuple[tuple[str, str], ...] = ()  # where files have other names still
    adjust: Callable[[PreTrainedModel], None] | None = None


_BUILT_IN_FAMILIES: dict[str, EncoderFamily] = {}


def mark_built_in(name: str, family: EncoderFamily) -> None:
    """Marks one of Motley's own families. The name is no field of it, so that a user's edited copy has none."""
    _BUILT_IN_FAMILIES[name] = family


class Layered(Network):
    def __init__(
        self, model: PreTrainedModel, taps: tuple[int, ...], packed: Callable[[Any, int], nn.Module] | None = None
    ) -> None:
        """`packed` turns a layer, with the width of its heads, into one for items of unlike lengths."""
        super().__init__()
        self.model, self.taps, config = model.eval(), taps, model.config  # no dropout
        stack = getattr(model, "encoder", model)
        layers = stack.layers if hasattr(stack, "layers") else stack.layer
        for at, layer in enumerate(layers) if packed else ():
            layers[at] = packed(layer, config.hidden_size // config.num_attention_heads).eval()  # type: ignore[misc]
        self.used = list(layers)[: max(taps)]
        for layer in self.used:
            lighten(layer)

    def blocks(self) -> list[nn.Module]:
        return self.used

    def tapped(self, hidden: Tensor, *arguments: Any) -> Tensor:
        """Runs the layers, and returns the chosen hidden states side by side."""
        hidden = hidden.contiguous()  # so that one compiled program serves the first layer too
        states = {0: hidden} if 0 in self.taps else {}
        for number, layer in enumerate(self.used, start=1):
            hidden = layer(hidden, *arguments)
            if number in self.taps:
                states[number] = hidden
        return torch.cat([states[tap] for tap in self.taps], dim=-1) if len(self.taps) > 1 else hidden


class LayeredBlueprint(EncoderBlueprint):
    def __init__(self, family: EncoderFamily, source: Source, config: PreTrainedConfig, settings: Encoder) -> None:
        self.family, self.source, self.config = family, source, config
        self.from_files, self.heads = settings.init == "pretrained", config.num_attention_heads
        self.tap([-1 if settings.feature_layer is None else settings.feature_layer])

    def code_version(self) -> str | None:
        is_built_in_class = type(self).__module__.startswith(f"{__package__}.")
        if self.version is None or not is_built_in_class:
            return None
        for name, family in _BUILT_IN_FAMILIES.items():
            if family == self.family:
                return f"{name}/{self.version}"
        return None

    def tap(self, layers: list[int]) -> None:
        """Choose the hidden states that make the features, counted from the embeddings."""
        depth = self.config.num_hidden_layers
        if not all(-depth - 1 <= number <= depth for number in layers):
            raise MotleyError(f"{self.source.key}.feature_layer: must be from {-depth - 1} to {depth}, not {layers}")
        self.taps = tuple(number % (depth + 1) for number in layers)
        self.width = self.config.hidden_size * len(self.taps)

    @abstractmethod
    def save_processor(self, folder: Path) -> None: ...

    def model_class(self) -> Any:
        return MODEL_MAPPING[type(self.config)]

    def model(self) -> PreTrainedModel:
        with without_weights():
            config = copy.deepcopy(self.config)
            model = self.model_class()._from_config(config, attn_implementation="sdpa", dtype=torch.float32)
        if self.family.adjust:
            self.family.adjust(model)
        return model

    def stable_name(self, name: str) -> str:
        return renamed(name.removeprefix("model."), self.family.names)

    def unused(self, name: str) -> bool:
        layer = re.match(r"(encoder\.)?layers?\.(\d+)\.", name)
        return int(layer[2]) >= max(self.taps) if layer else bool(re.match(self.family.unused, name))

    def stored(self, name: str, shape: Shape) -> Stored:
        pieces, joined = self.family.joined
        for number, piece in enumerate(pieces):
            if piece in name:
                return Stored(renamed(name.replace(piece, joined), self.family.in_files), number * shape[0], True)
        return Stored(renamed(name, self.family.in_files))

    def pretrained(self, name: str, shape: Shape) -> Fill | None:
        if not self.from_files:
            return None
        stored = Stored(name) if name in self._tensors else self.stored(name, shape)
        optional = self.unused(name) or (self.family.optional and re.match(self.family.optional, name))
        if optional and stored.key not in self._tensors:
            return None
        return from_file(self.source, self._tensors, stored, shape)

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        tensors = self.source.under(self.family.anchor)
        return {renamed(key, self.family.names): tensor for key, tensor in tensors.items()}
