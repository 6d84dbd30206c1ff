"""What a module is before it exists: how to build it without memory, and where each weight's values come from."""

import hashlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from motley.models.source import Source, StoredTensor
from motley.recipe.schema import Recompute

Shape = tuple[int, ...]
Box = tuple[slice, ...]  # a part of a tensor: a start and a stop along each axis
Fill = Callable[[Box], Tensor]  # gives any part of one weight, without making the rest

SEEDED_CHUNK = 2**18  # elements


class Role(Enum):
    """What sets a parameter apart from the rest. Its module declares that, as pairs in `parameter_roles`."""

    DENSE = auto()  # nothing does
    EXPERT = auto()  # it is the routed experts', so `ep` cuts it and FSDP shards it over other ranks
    EMBEDDING = auto()  # the token table, which both ends of a pipeline hold if the head is tied to it
    ADAPTER = auto()  # it is LoRA's
    EXPERT_ADAPTER = auto()  # it is LoRA's on routed experts, and is cut and sharded with them

    @property
    def is_expert(self) -> bool:
        return self in (Role.EXPERT, Role.EXPERT_ADAPTER)

    @property
    def is_adapter(self) -> bool:
        return self in (Role.ADAPTER, Role.EXPERT_ADAPTER)


def declared_roles(module: nn.Module) -> dict[str, Role]:
    """The roles that a module declares for its own parameters."""
    return dict(getattr(module, "parameter_roles", ()))


def expert_modules(root: nn.Module) -> list[nn.Module]:
    """The modules that hold routed experts' weights."""
    return [module for module in root.modules() if Role.EXPERT in declared_roles(module).values()]


class Network(nn.Module):
    recompute: Recompute = "none"  # what its blocks run again in the backward pass
    row_multiple = 1  # of the rows that its matmuls can take
    compilable = True  # its blocks may be compiled
    shardable = True  # FSDP may shard it. If not, each of its module's ranks holds all of it

    def blocks(self) -> list[nn.Module]:
        """The repeated layers: each is compiled, recomputed and gathered as one."""
        return []

    def after_blocks(self) -> list[nn.Parameter]:
        """The parameters that only what follows the last block reads. FSDP moves them while the blocks run."""
        return []

    def compute_in(self, dtype: torch.dtype) -> set[str]:
        """Tells the network its precision. Returns the parameters that it can take in fp32 nevertheless."""
        return set()

    def roles(self) -> dict[str, Role]:
        """Of each weight, by name."""
        roles = {}
        for name, _tensor in self.named_weights():
            owner, _, attribute = name.rpartition(".")
            roles[name] = declared_roles(self.get_submodule(owner)).get(attribute, Role.DENSE)
        return roles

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
    width: int  # of the rows that it gives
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
        """Where a weight stands in the model's files, and in an export."""
        return Stored(name)

    def unused(self, name: str) -> bool:
        """Whether a weight takes no part in the result. It is kept for export, and never trained."""
        return False

    def trains(self, name: str) -> bool:
        """Whether a weight trains when its module does."""
        return not self.unused(name)

    def fresh(self, name: str, shape: Shape, seed: int) -> Fill:
        """The first values of a weight that no file holds."""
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
    """The box that covers a tensor."""
    return tuple(slice(0, size) for size in shape)


def extent(box: Box) -> Shape:
    return tuple(axis.stop - axis.start for axis in box)


def seed_for(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:7])


def constant(value: float) -> Fill:
    return lambda box: torch.full(extent(box), value)


def normal(shape: Shape, std: float, seed: int) -> Fill:
    """Runs of rows are seeded apart, so that a shard draws only its own and still gets the whole tensor's values."""
    run_rows = max(SEEDED_CHUNK // math.prod(shape[1:]), 1)

    def fill(box: Box) -> Tensor:
        rows = box[0]
        values = np.empty(extent(box), dtype=np.float32)
        for run_start in range(rows.start // run_rows * run_rows, rows.stop, run_rows):
            start = max(run_start, rows.start)
            stop = min(run_start + run_rows, rows.stop)
            generator = np.random.default_rng([seed, run_start])
            drawn = generator.standard_normal((stop - run_start, *shape[1:]), dtype=np.float32)
            values[start - rows.start : stop - rows.start] = drawn[start - run_start :, *box[1:]] * std
        return torch.from_numpy(values)

    return fill


def renamed(name: str, rules: Sequence[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


@dataclass(frozen=True)
class FileFill:
    """Reads a weight from a model's files. An export asks it where to put the weight back."""

    pieces: list[StoredTensor]  # which hold equal runs of the weight's rows
    piece_rows: int
    row: int  # of each piece, at which its run begins

    def __call__(self, box: Box) -> Tensor:
        rows = box[0]
        runs = []
        for number in range(rows.start // self.piece_rows, math.ceil(rows.stop / self.piece_rows)):
            start = max(rows.start - number * self.piece_rows, 0)
            stop = min(rows.stop - number * self.piece_rows, self.piece_rows)
            stored_rows = slice(self.row + start, self.row + stop)
            runs.append(self.pieces[number].read((stored_rows, *box[1:])))
        return runs[0] if len(runs) == 1 else torch.cat(runs)


def from_file(source: Source, tensors: Mapping[str, StoredTensor], stored: Stored, shape: Shape) -> Fill:
    """A weight that must be in the files."""
    keys = stored.keys()
    piece_rows = shape[0] // stored.pieces
    for key in keys:
        if key not in tensors:
            raise source.error(f"lacks the weight {key}")
        found = tensors[key].shape
        wanted = (stored.row + piece_rows, *shape[1:])
        has_further_rows = found[1:] == wanted[1:] and found > wanted
        if found != wanted and not (stored.partial and has_further_rows):
            raise source.error(f"has {key} of shape {list(found)}, but its config asks for {list(wanted)}")
    return FileFill([tensors[key] for key in keys], piece_rows, stored.row)
