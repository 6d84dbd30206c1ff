"""Reads any part of a weight of a model that transformers runs, without loading the rest of the model."""

import re
from collections import defaultdict
from threading import Lock

from torch import Tensor
from transformers import PreTrainedModel

from motley import private_apis
from motley.errors import MotleyError
from motley.models.blueprint import Box, Fill, extent
from motley.models.conversions import Conversions, Loading
from motley.models.source import Source, StoredTensor


class FallbackWeights:
    def __init__(self, source: Source, model: PreTrainedModel) -> None:
        """`model` has its parameters on the meta device."""
        self._source = source
        self._conversions = Conversions(model)
        self._converting = Lock()  # so that only one weight is ever held whole
        self._loadings: dict[str, Loading] = {}  # by a weight's name
        self._stored: dict[Loading, list[StoredTensor]] = defaultdict(list)
        for key, tensor in source.tensors.items():
            loading = self._conversions.loading(key)
            self._stored[loading].append(tensor)
            self._loadings |= dict.fromkeys(loading.names, loading)

    def fill(self, name: str) -> Fill | None:
        """None for a weight that the files lack, if its class expects that."""
        weights = self._conversions.weights
        weight = weights.get(name)
        names = [name] if name in self._loadings else [alias for alias, tied in weights.items() if tied is weight]
        stored_name = next((alias for alias in names if alias in self._loadings), None)
        if stored_name is None or weight is None:
            if any(re.search(pattern, name) for pattern in private_apis.expected_missing(self._conversions.model)):
                return None
            raise self._source.error(f"lacks the weight {name}")

        loading = self._loadings[stored_name]
        if loading.converter is not None:
            return lambda box: self._converted(stored_name, loading, box)
        tensor = self._stored[loading][-1]
        self._check_shape(name, tensor.shape, tuple(weight.shape))
        return tensor.read

    def _converted(self, name: str, loading: Loading, box: Box) -> Tensor:
        """Of experts that files hold one by one, only those in the box are read."""
        conversions = self._conversions
        shape = tuple(conversions.weights[name].shape)
        sources = conversions.sources(self._stored[loading])
        if conversions.stacks(loading) and all(len(tensors) == shape[0] for tensors in sources.values()):
            sources = {pattern: tensors[box[0]] for pattern, tensors in sources.items()}
            shape = (extent(box)[0], *shape[1:])
            box = (slice(0, shape[0]), *box[1:])
        with self._converting:
            try:
                values = conversions.converted(loading, sources)[name]
            except (RuntimeError, ValueError, KeyError) as error:
                raise self._misfit(f"{name} cannot be made of them") from error
            self._check_shape(name, tuple(values.shape), shape)
            return values[box].clone()

    def _check_shape(self, name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        if found != wanted:
            raise self._misfit(f"they have {name} of shape {list(found)}, not {list(wanted)}")

    def _misfit(self, cause: str) -> MotleyError:
        return MotleyError(f"{self._source.key}.config: does not fit the weights of {self._source.name}: {cause}")
