"""What a module is before it exists: how to build it without memory, and where each weight's values come from."""

import hashlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from motley.models.source import Source, StoredTensor

Shape = tuple[int, ...]
Box = tuple[slice, ...]  # a part of a tensor: a start and a stop along each axis
Fill = Callable[[Box], Tensor]  # gives any part of one weight, without making the rest

SEEDED_CHUNK = 2**18  # elements


class Network(nn.Module):
    def blocks(self) -> list[nn.Module]:
        """The repeated layers: each is compiled, recomputed and gathered as one."""
        return []

    def compute_in(self, dtype: torch.dtype) -> set[str]:
        """Tells the network its precision. Returns the parameters that it can take in fp32 nevertheless."""
        return set()

    def states(self) -> dict[str, Tensor]:
        """The buffers that files hold beside the parameters, such as a router's selection bias."""
        stored = self.state_dict(keep_vars=True)
        return {name: buffer for name, buffer in self.named_buffers() if name in stored}

    def named_weights(self) -> list[tuple[str, Tensor]]:
        """Parameters, then states."""
        return [*self.named_parameters(), *self.states().items()]


class Stored(NamedTuple):
    """Where a weight stands in transformers' files: under `key`, from this row on."""

    key: str
    row: int = 0
    partial: bool = False  # the stored tensor holds other weights too
    pieces: int = 1  # the weight is this many stored tensors on top of each other; `{}` in the key counts them

    def keys(self) -> list[str]:
        return [self.key.replace("{}", str(piece)) for piece in range(self.pieces)]


class Blueprint(ABC):
    init_std: float = 0.02

    @abstractmethod
    def build(self) -> Network:
        """The whole module, with its parameters on the meta device."""

    @abstractmethod
    def pretrained(self, name: str, shape: Shape) -> Fill | None:
        """A weight's values in the model's files; None if it starts anew."""

    def stable_name(self, name: str) -> str:
        """A parameter's name in checkpoints, which no version of transformers changes."""
        return name

    def stored(self, name: str, shape: Shape) -> Stored:
        return Stored(name)

    def unused(self, name: str) -> bool:
        """Whether a weight takes no part in the result. It is kept for export, and never trained."""
        return False

    def trains(self, name: str) -> bool:
        """Whether a weight trains when its module does."""
        return not self.unused(name)

    def fresh(self, name: str, shape: Shape, seed: int) -> Fill:
        if len(shape) > 1 or "embedding" in name:
            return normal(shape, self.init_std, seed)
        return constant(0.0 if name.endswith("bias") else 1.0)


@contextmanager
def without_weights() -> Iterator[None]:
    """Modules built here get their parameters on the meta device, but real buffers."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def extent(box: Box) -> Shape:
    return tuple(axis.stop - axis.start for axis in box)


def seed_for(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:7])


def constant(value: float) -> Fill:
    return lambda box: torch.full(extent(box), value)


def normal(shape: Shape, std: float, seed: int) -> Fill:
    """Runs of rows are seeded apart, so that a shard draws only its own and still gets the whole tensor's values."""
    run = max(SEEDED_CHUNK // math.prod(shape[1:]), 1)

    def fill(box: Box) -> Tensor:
        rows, out = box[0], np.empty(extent(box), dtype=np.float32)
        for first in range(rows.start // run * run, rows.stop, run):
            start, stop = max(first, rows.start), min(first + run, rows.stop)
            drawn = np.random.default_rng([seed, first]).standard_normal((stop - first, *shape[1:]), dtype=np.float32)
            out[start - rows.start : stop - rows.start] = drawn[start - first :, *box[1:]] * std
        return torch.from_numpy(out)

    return fill


def renamed(name: str, rules: Sequence[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def from_file(source: Source, tensors: Mapping[str, StoredTensor], stored: Stored, shape: Shape) -> Fill:
    """A weight that must be in the files."""
    keys, rows = stored.keys(), shape[0] // stored.pieces
    for key in keys:
        if key not in tensors:
            raise source.error(f"lacks the weight {key}")
        found, wanted = tensors[key].shape, (stored.row + rows, *shape[1:])
        if found != wanted and not (stored.partial and found[1:] == wanted[1:] and found > wanted):
            raise source.error(f"has {key} of shape {list(found)}, but its config asks for {list(wanted)}")

    def fill(box: Box) -> Tensor:
        pieces = []
        for piece in range(box[0].start // rows, -(-box[0].stop // rows)):
            start, stop = max(box[0].start - piece * rows, 0), min(box[0].stop - piece * rows, rows)
            pieces.append(tensors[keys[piece]].read((slice(stored.row + start, stored.row + stop), *box[1:])))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    return fill
