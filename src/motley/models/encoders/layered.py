"""What all encoders from transformers share: a stack of layers, some of whose hidden states are the features."""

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

from motley import private_apis
from motley.errors import MotleyError
from motley.models.blueprint import Fill, Network, Shape, Stored, from_file, renamed, without_weights
from motley.models.encoders.compiler_friendly import replace_norms_and_activations
from motley.models.encoders.protocol import EncoderBlueprint, TensorParallelPlan
from motley.models.source import Source, StoredTensor
from motley.recipe import Encoder

Renames = tuple[tuple[str, str], ...]  # patterns and their replacements
PackLayer = Callable[[Any, int], nn.Module]  # from one of transformers' layers and its head_dim to a `PackedLayer`


@dataclass(frozen=True, kw_only=True)
class EncoderFamily:
    """Describes one `model_type`. Weights go by their stable names, which no version of transformers changes."""

    marker_weight: str  # a weight that only this encoder has, by which it is found among a larger model's
    unused: str  # a pattern for the weights that take no part in the features
    column_parallel: str  # a pattern for the linear layers that tensor parallelism splits by their outputs
    row_parallel: str  # and one for those that it splits by their inputs
    names: Renames = ()  # from the names in memory to the stable ones
    file_names: Renames = ()  # from the stable names to those in files, where they differ
    optional: str | None = None  # a pattern for the weights that keep their initial values if a file lacks them
    fused_parts: tuple[str, ...] = ()  # weights that files hold as one, stacked by rows in this order
    fused_name: str = ""  # the name of that one
    adjust: Callable[[PreTrainedModel], None] | None = None  # changes the model once transformers has built it


_BUILT_IN_FAMILIES: dict[str, EncoderFamily] = {}


def mark_built_in(name: str, family: EncoderFamily) -> None:
    """Marks one of Motley's own families. The name is not a field, so that a user's edited copy has none."""
    _BUILT_IN_FAMILIES[name] = family


class LayeredEncoder(Network):
    def __init__(
        self, model: PreTrainedModel, feature_layers: tuple[int, ...], pack_layer: PackLayer | None = None
    ) -> None:
        """With `pack_layer`, the layers are replaced by ones that take packed items of any lengths."""
        super().__init__()
        self.model = model.eval()  # no dropout
        self.feature_layers = feature_layers
        layers = _layers_of(model)
        if pack_layer:
            head_dim = model.config.hidden_size // model.config.num_attention_heads
            for index, layer in enumerate(layers):
                layers[index] = pack_layer(layer, head_dim).eval()
        self.used_layers = list(layers)[: max(feature_layers)]
        for layer in self.used_layers:
            replace_norms_and_activations(layer)

    def blocks(self) -> list[nn.Module]:
        return self.used_layers

    def run_layers(self, hidden: Tensor, *layer_arguments: Any) -> Tensor:
        """Returns the hidden states after the feature layers, concatenated along their width."""
        hidden = hidden.contiguous()  # so that one compiled program serves the first layer too
        states = {0: hidden} if 0 in self.feature_layers else {}
        for number, layer in enumerate(self.used_layers, start=1):
            hidden = layer(hidden, *layer_arguments)
            if number in self.feature_layers:
                states[number] = hidden
        if len(self.feature_layers) == 1:
            return hidden
        return torch.cat([states[number] for number in self.feature_layers], dim=-1)


def _layers_of(model: PreTrainedModel) -> nn.ModuleList:
    """Families and versions of transformers keep the list of layers in different places."""
    stack = getattr(model, "encoder", model)
    return stack.layers if hasattr(stack, "layers") else stack.layer


class LayeredBlueprint(EncoderBlueprint):
    def __init__(self, family: EncoderFamily, source: Source, config: PreTrainedConfig, settings: Encoder) -> None:
        self.family = family
        self.source = source
        self.config = config
        self.from_files = settings.init == "pretrained"
        self.select_feature_layers([-1 if settings.feature_layer is None else settings.feature_layer])

    def code_version(self) -> str | None:
        is_built_in_class = type(self).__module__.startswith(f"{__package__}.")
        if self.version is None or not is_built_in_class:
            return None
        for name, family in _BUILT_IN_FAMILIES.items():
            if family == self.family:
                return f"{name}/{self.version}"
        return None

    def tensor_parallel_plan(self) -> TensorParallelPlan:
        return TensorParallelPlan(
            self.config.num_attention_heads, self.family.column_parallel, self.family.row_parallel
        )

    def select_feature_layers(self, layers: list[int]) -> None:
        """Chooses the features, by indices into transformers' `hidden_states`: 0 is the embeddings."""
        depth = self.config.num_hidden_layers
        if not all(-depth - 1 <= number <= depth for number in layers):
            raise MotleyError(f"{self.source.key}.feature_layer: must be from {-depth - 1} to {depth}, not {layers}")
        self.feature_layers = tuple(number % (depth + 1) for number in layers)
        self.width = self.config.hidden_size * len(self.feature_layers)

    @abstractmethod
    def save_processor(self, folder: Path) -> None: ...

    def model_class(self) -> Any:
        return MODEL_MAPPING[type(self.config)]

    def model(self) -> PreTrainedModel:
        """Builds transformers' model, with its parameters on the meta device."""
        with without_weights():
            config = copy.deepcopy(self.config)
            model = private_apis.model_from_config(self.model_class(), config, attention="sdpa", dtype=torch.float32)
        if self.family.adjust:
            self.family.adjust(model)
        return model

    def stable_name(self, name: str) -> str:
        return renamed(name.removeprefix("model."), self.family.names)

    def unused(self, name: str) -> bool:
        if layer := re.match(r"(encoder\.)?layers?\.(?P<index>\d+)\.", name):
            return int(layer["index"]) >= max(self.feature_layers)
        return bool(re.match(self.family.unused, name))

    def stored(self, name: str, shape: Shape) -> Stored:
        family = self.family
        for index, part in enumerate(family.fused_parts):
            if part in name:
                key = renamed(name.replace(part, family.fused_name), family.file_names)
                return Stored(key, row=index * shape[0], partial=True)
        return Stored(renamed(name, family.file_names))

    def pretrained(self, name: str, shape: Shape) -> Fill | None:
        if not self.from_files:
            return None
        stored = Stored(name) if name in self._tensors else self.stored(name, shape)
        if self._may_be_missing(name) and stored.key not in self._tensors:
            return None
        return from_file(self.source, self._tensors, stored, shape)

    def _may_be_missing(self, name: str) -> bool:
        return self.unused(name) or bool(self.family.optional and re.match(self.family.optional, name))

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        tensors = self.source.under(self.family.marker_weight)
        return {renamed(key, self.family.names): tensor for key, tensor in tensors.items()}
