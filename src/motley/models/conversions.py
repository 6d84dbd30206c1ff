"""How transformers gets from the keys in a model's files to the names of its weights in memory, and back."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from motley import private_apis
from motley.models.blueprint import whole, without_weights
from motley.models.source import StoredTensor


class Loading(NamedTuple):
    """What becomes of one tensor of a file."""

    names: tuple[str, ...]  # in memory; several if it is split. The model need not have them
    converter: WeightConverter | None  # None if it is only renamed


def skeleton(loader: Any, config: PreTrainedConfig) -> PreTrainedModel:
    """The model that one of transformers' auto classes builds, with its parameters on the meta device."""
    with without_weights():
        return loader.from_config(copy.deepcopy(config), dtype=torch.float32)


class Conversions:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.weights: dict[str, Tensor] = model.state_dict(keep_vars=True)  # a tied one under each of its names
        transforms = get_model_conversion_mapping(model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._first_names = {id(weight): name for name, weight in reversed(self.weights.items())}

    def loading(self, key: str) -> Loading:
        name, pattern = self._renamed(key, self._renamings, self._converters)
        if name not in self.weights and key in self.weights:
            return Loading((key,), None)
        if pattern is None:
            return Loading((name,), None)
        converter = next(converter for converter in self._converters if pattern in converter.source_patterns)
        targets = converter.target_patterns
        return Loading(tuple(name.replace(targets[0], target) for target in targets), converter)

    def _renamed(self, key: str, renamings: list[Any], converters: list[Any]) -> tuple[str, str | None]:
        return rename_source_key(key, renamings, converters, self.model.base_model_prefix, self.weights)

    def sources(self, tensors: Iterable[StoredTensor]) -> dict[str, list[StoredTensor]]:
        """The tensors of one conversion, by its patterns and in its order."""
        by_pattern = defaultdict(list)
        for tensor in sorted(tensors, key=lambda tensor: dot_natural_key(tensor.key)):
            _, pattern = self._renamed(tensor.key, self._renamings, self._converters)
            by_pattern[str(pattern)].append(tensor)
        return by_pattern

    def stacks(self, loading: Loading) -> bool:
        """Whether each index of the result's first axis comes from one tensor of each pattern, as an expert's does."""
        first, *others = loading.converter.operations if loading.converter else [None]
        keeps_first_axis = all(isinstance(other, Concatenate) and other.dim > 0 for other in others)
        return isinstance(first, MergeModulelist) and first.dim == 0 and keeps_first_axis

    def converted(self, loading: Loading, sources: Mapping[str, list[StoredTensor]]) -> dict[str, Tensor]:
        """By name, the weights that the converter makes of these tensors."""
        converter: Any = copy.deepcopy(loading.converter)
        for pattern, tensors in sources.items():
            for tensor in tensors:
                converter.add_tensor(loading.names[0], tensor.key, pattern, tensor.read(whole(tensor.shape)))
        made = converter.convert(loading.names[0], model=self.model, config=self.model.config)
        return {name: values[0] if isinstance(values, list) else values for name, values in made.items()}

    def untied(self, name: str) -> str:
        """The first of a tied weight's names."""
        return self._first_names[id(self.weights[name])]

    def reverted(
        self, converter: WeightConverter, weights: dict[str, Tensor], stored: Mapping[str, StoredTensor]
    ) -> dict[str, Tensor]:
        """The `stored` tensors, from the weights that the converter makes of them."""
        prefix = f"{self.model.base_model_prefix}."
        made = private_apis.revert_conversion(self.model, converter, weights)
        by_name = {name.removeprefix(prefix): tensor for name, tensor in made.items()}
        tensors = {}
        for key, wanted in stored.items():
            name, _ = self._renamed(key, self._renamings, [])
            tensor = by_name[name.removeprefix(prefix)]
            # Some converters transpose only where the shapes differ, and so cannot tell that they did.
            tensors[key] = tensor if tensor.shape == wanted.shape else tensor.mT
        return tensors

    def default_listing(self, dtype: torch.dtype) -> dict[str, StoredTensor]:
        """The tensors that `save_pretrained` would write. They cannot be read."""
        weights = {name: weight.to("meta") for name, weight in self.weights.items() if self.untied(name) == name}
        return {
            key: StoredTensor(Path(), key, tuple(tensor.shape), dtype=dtype if tensor.is_floating_point() else None)
            for key, tensor in revert_weight_conversion(self.model, weights).items()
        }

    def decoder_prefix(self) -> str:
        """What the names of the language model's weights begin with, but for the head."""
        decoder = self.model.get_decoder()
        return next(f"{name}." for name, module in self.model.named_modules() if module is decoder)
