"""A model's files: a folder, or a snapshot of the Hugging Face hub."""

import copy
import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from motley import hub
from motley.errors import MotleyError, first_line, nearest

DESCRIPTIONS = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "*.tiktoken"]
BACKBONE_FIELDS = ("stage_names", "out_features", "out_indices")
WEIGHTS = ["model.safetensors", "model-*-of-*.safetensors", "model.safetensors-*.safetensors"]

# As safetensors calls them.
FLOAT_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None = field(default=None, kw_only=True)  # None unless it is one of `FLOAT_DTYPES`

    def read(self, box: tuple[slice, ...]) -> Tensor:
        with safe_open(self.file, "pt") as file:
            return file.get_slice(self.key)[box] if self.shape else file.get_tensor(self.key)

    def view_in(self, whole: Tensor) -> Tensor:
        """The part that this stands for, of the tensor that the file holds under `key`."""
        return whole


@dataclass(frozen=True)
class StoredExpert(StoredTensor):
    """One expert's matrix, within a file's tensor that holds all experts' and perhaps two matrices of each."""

    expert: int
    first_row: int
    transposed: bool  # the file has [experts, inputs, outputs]

    def read(self, box: tuple[slice, ...]) -> Tensor:
        rows = slice(self.first_row + box[0].start, self.first_row + box[0].stop)
        expert = slice(self.expert, self.expert + 1)
        if self.transposed:
            return super().read((expert, box[1], rows))[0].T
        return super().read((expert, rows, box[1]))[0]

    def view_in(self, whole: Tensor) -> Tensor:
        matrix = whole[self.expert].T if self.transposed else whole[self.expert]
        return matrix[self.first_row : self.first_row + self.shape[0]]


def with_experts_apart(tensors: Mapping[str, StoredTensor], width: int) -> dict[str, StoredTensor]:
    """Where files hold a layer's experts as two tensors, each expert's matrices under keys of their own instead.

    As in transformers, such a tensor is transposed only if its shape says so.
    """
    apart = dict(tensors)
    for key, fused in tensors.items():
        prefix, _, name = key.rpartition(".")
        if name not in ("gate_up_proj", "down_proj") or len(fused.shape) != 3:
            continue
        del apart[key]
        experts, rows, columns = fused.shape
        transposed = (rows if name == "down_proj" else columns) != width
        if transposed:
            rows, columns = columns, rows
        matrices = ("down_proj",) if name == "down_proj" else ("gate_proj", "up_proj")
        rows //= len(matrices)
        for expert, (number, matrix) in product(range(experts), enumerate(matrices)):
            view = StoredExpert(fused.file, fused.key, (rows, columns), expert, number * rows, transposed)
            apart[f"{prefix}.{expert}.{matrix}.weight"] = view
    return apart


@dataclass(frozen=True)
class Source:
    key: str  # of the recipe, for messages
    name: str
    folder: Path
    revision: str | None  # the hub's commit
    is_copy: bool = False  # the folder is a run's copy of the model's descriptions, and the weights lie elsewhere
    # Stands in for the headers of its files, for one who asks where weights lie without reading any.
    listing: Mapping[str, StoredTensor] | None = field(default=None, compare=False)
    fallback_types: frozenset[str] = frozenset()  # see `Pinned`

    @staticmethod
    def find(key: str, name: str, revision: str | None) -> "Source":
        """Locate a model, and fetch all but its weights."""
        if Path(name).is_absolute():
            if not Path(name).is_dir():
                raise MotleyError(f"{key}.model: there is no folder {name}")
            if revision is not None:
                raise MotleyError(f"{key}.revision: is for hub models, but {name} is a folder")
            return Source(key, name, Path(name), None)
        folder = _download(key, name, revision, DESCRIPTIONS)
        return Source(key, name, folder, folder.name)

    @cached_property
    def weights_folder(self) -> Path:
        return Source.find(self.key, self.name, self.revision).folder if self.is_copy else self.folder

    def error(self, problem: str) -> MotleyError:
        return MotleyError(f"{self.key}.model: {self.name} {problem}")

    @cached_property
    def config(self) -> PreTrainedConfig:
        try:
            values = json.loads((self.folder / "config.json").read_text(encoding="utf-8-sig"))
            if values.get("model_type") not in CONFIG_MAPPING:
                raise self.error(
                    f"is of type {values.get('model_type')!r}, which this version of transformers does not have; "
                    "code that comes with a model is never run"
                )
            if values.get("quantization_config"):
                raise self.error("is quantized; train from its unquantized weights")
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except FileNotFoundError:
            raise self.error("has no config.json") from None
        except MotleyError:
            raise
        except Exception as error:  # config classes validate with exceptions of their own
            raise self.error(f"has an unreadable config.json: {first_line(error)}") from None

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """The weights by key, fetched if need be. Only headers are read."""
        if self.listing is not None:
            return dict(self.listing)
        tensors = {}
        for name in self._weight_files():
            try:
                with safe_open(self.weights_folder / name, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        header = file.get_slice(key)
                        shape = tuple(header.get_shape())
                        dtype = FLOAT_DTYPES.get(header.get_dtype())
                        tensors[key] = StoredTensor(self.weights_folder / name, key, shape, dtype=dtype)
            except (OSError, SafetensorError) as error:
                raise self.error(f"has a missing or damaged {name}: {first_line(error)}") from None
        return tensors

    @property
    def dtype(self) -> torch.dtype:
        """That most of its weights are stored in."""
        return commonest_dtype((tensor.dtype, math.prod(tensor.shape)) for tensor in self.tensors.values())

    def _weight_files(self) -> list[str]:
        single, index = self.weights_folder / WEIGHTS[0], self.weights_folder / "model.safetensors.index.json"
        if self.revision is not None:
            _download(self.key, self.name, self.revision, WEIGHTS)
        if single.exists():
            return [single.name]
        if not index.exists():
            raise self.error(
                "has no model.safetensors (pickled .bin weights are never loaded); "
                f"convert them, or set {self.key}.init to random"
            )
        try:
            return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise self.error(f"has a damaged {index.name}: {first_line(error)}") from None

    def under(self, anchor: str) -> dict[str, StoredTensor]:
        """The tensors that share the prefix of the key ending in `anchor`, by their keys without it."""
        prefixes = [key.removesuffix(anchor) for key in self.tensors if f".{key}".endswith(f".{anchor}")]
        if not prefixes:
            raise self.error(f"lacks the weight {anchor}")
        prefix = min(prefixes, key=len)
        return {key.removeprefix(prefix): tensor for key, tensor in self.tensors.items() if key.startswith(prefix)}


def commonest_dtype(sizes: Iterable[tuple[torch.dtype | None, int]]) -> torch.dtype:
    """The floating-point dtype that most elements have, from each tensor's dtype and count of elements."""
    elements = Counter[torch.dtype]()
    for dtype, count in sizes:
        if dtype:
            elements[dtype] += count
    return max(elements, key=elements.__getitem__, default=torch.float32)


def edited(config: PreTrainedConfig, changes: Mapping[str, Any], key: str) -> PreTrainedConfig:
    """A config with the recipe's `config` entries in place of its own."""
    values = config.to_dict()
    changes = {config.attribute_map.get(name, name): value for name, value in changes.items()}
    for name in changes:
        if not hasattr(config, name):
            hint = f"; did you mean {close}?" if (close := nearest(name, values)) else ""
            raise MotleyError(f"{key}.config.{name}: {type(config).__name__} has no such field{hint}")
    depth = changes.get("num_hidden_layers")
    if "num_hidden_layers" in changes and not isinstance(depth, int):
        raise MotleyError(f"{key}.config.num_hidden_layers: expected a whole number, got {depth!r}")
    if depth is not None:  # an encoder that can be a backbone names its layers here too
        values = {name: value for name, value in values.items() if name.lstrip("_") not in BACKBONE_FIELDS}
    by_layer = config.attribute_map.get("layer_types", "layer_types")
    if "hybrid_override_pattern" in changes:
        values.pop(by_layer)
    elif depth is not None and (kinds := values.get(by_layer)):
        values[by_layer] = (kinds * depth)[:depth]
    try:
        return type(config).from_dict({**values, **changes})
    except Exception as error:
        raise MotleyError(f"{key}.config: {' '.join(str(error).split())}") from None


def in_dtype(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedConfig:
    """A copy to export, without the path that it came from."""
    config = copy.deepcopy(config)
    config.dtype, config.name_or_path = dtype, ""
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), PreTrainedConfig):
            setattr(config, name, in_dtype(inner, dtype))
    return config


def _download(key: str, name: str, revision: str | None, patterns: list[str]) -> Path:
    """Returns the snapshot's folder, which is named for its commit."""

    def fetch(commit_or_branch: str | None) -> list[Path]:
        folder = _snapshot(key, name, commit_or_branch, patterns)
        return [folder, *(file for pattern in patterns for file in folder.glob(pattern))]

    what = f"{name}@{revision} {patterns}"
    return hub.fetched_once(what, partial(fetch, revision), lambda others: fetch(others[0].name))[0]


def _snapshot(key: str, name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        with nullcontext() if patterns == WEIGHTS else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except GatedRepoError:
        cause = "it is gated: accept its terms on the hub, then run `hf auth login`"
    except HFValidationError:
        cause = "it is not of the form owner/name"
    except Exception as error:  # the client lets its transport's own exceptions through
        cause = f"check the name{', the revision' if revision else ''} and the connection ({first_line(error)})"
    raise MotleyError(f"{key}.model: {name} is no folder, and could not be had from the Hugging Face hub: {cause}")
