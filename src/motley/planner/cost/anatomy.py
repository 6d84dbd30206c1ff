"""A model as the planner sees it: its blocks, and each rank's share of its weights. It is read off the real networks,
built on the meta device and split by the code that splits them for training.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from torch import nn

from motley.models.assembly import Assembly, PartSpec, Tower
from motley.models.blocks import AttentionShape, BlockShape, MlpShape
from motley.models.blocks.moe import Experts
from motley.models.blueprint import Network, Shape
from motley.models.encoders.layered import LayeredBlueprint
from motley.models.encoders.packed import NormAfterLayer
from motley.models.families.family import DecoderBlueprint
from motley.models.linear import ADAPTERS
from motley.parallel.groups import Group
from motley.parallel.mesh import FsdpGroups, Mesh
from motley.parallel.sharding import split
from motley.recipe.schema import LLM
from motley.schedule.topology import Grid, MeshCoord, share

Blocks = tuple[BlockShape, ...]


class Piece(NamedTuple):
    name: str
    shape: Shape  # of the whole
    trains: bool
    axis: int | None  # that tensor parallelism cuts


class Held(NamedTuple):
    """Elements of some weights on a rank, as a mean over the tensor ranks."""

    trained: float  # before FSDP shards them
    frozen: float
    trained_shard: float  # with FSDP's padding
    frozen_shard: float
    uncut: float  # of the trained ones, those that every tensor rank has


@dataclass(frozen=True, eq=False)
class Unit:
    """Weights that FSDP gathers together."""

    pieces: tuple[Piece, ...]
    experts: bool = False

    @cache  # noqa: B019
    def held(self, tp: int, ep: int, shards: int) -> Held:
        totals = np.zeros(len(Held._fields))
        for _, shape, trains, axis in self.pieces:
            for index in range(tp):
                own = [len(share(size, tp, index)) if at == axis else size for at, size in enumerate(shape)] or [1]
                rows, rest = own[0] // (ep if self.experts else 1), math.prod(own[1:])
                whole, shard = rows * rest, -(-rows // shards) * rest
                uncut = whole * (axis is None and not self.experts)
                totals += (whole, 0, shard, 0, uncut) if trains else (0, whole, 0, shard, 0)
        return Held(*(totals / tp).tolist())

    def only(self, name: str) -> "Unit":
        return Unit(tuple(piece for piece in self.pieces if piece.name == name))

    @cached_property
    def adapted(self) -> int:
        """The inputs and outputs of all linear layers that have an adapter."""
        return sum(max(piece.shape) for piece in self.pieces if piece.name.endswith(ADAPTERS))


class Body:
    """The LLM or an encoder. Layers with the same blocks count as one kind."""

    def __init__(self, spec: PartSpec) -> None:
        self.spec, blueprint = spec, spec.blueprint
        self.own = isinstance(blueprint, DecoderBlueprint)  # else transformers runs it, whole
        self.layers: tuple[Blocks, ...]
        if isinstance(blueprint, DecoderBlueprint):
            self.width, self.layers = blueprint.width, blueprint.architecture.layers
        else:
            config = getattr(blueprint, "config", None)
            config = config.get_text_config() if config and not isinstance(blueprint, LayeredBlueprint) else config
            self.width = getattr(config, "hidden_size", None) or getattr(blueprint, "width")  # noqa: B009
            heads = getattr(config, "num_attention_heads", None) or 1
            self.layers = tuple(_like_a_transformer(layer, self.width, heads) for layer in self._whole.blocks())
        windows = (block.window for layer in self.layers for block in layer if isinstance(block, AttentionShape))
        self.window = next(filter(None, windows), None)
        self._units = cache(self._units_of)

    @cached_property
    def _whole(self) -> Network:
        return self.spec.skeleton()

    @cached_property
    def ends_in_a_matmul(self) -> bool:
        """Whether a layer's last step, but for the residual, is one. Recomputation then stops short of it."""
        first = [] if self.own else self._whole.blocks()[:1]
        return not any(isinstance(layer, NormAfterLayer) or hasattr(layer, "layer_scale2") for layer in first)

    def layer(self, number: int, grid: Grid) -> tuple[Unit, Unit]:
        """Its own weights, and its experts'."""
        first = self.layers.index(self.layers[number])
        _, layers = self._units(first if self.own else None, grid.tp, grid.splits_heads)
        return layers[0 if self.own else first]

    def rest(self, layers: range, grid: Grid) -> Unit:
        """What a stage has outside its layers."""
        ends = [end for end in (0, len(self.layers) - 1) if end in layers] if self.own else [None]
        pieces = (piece for end in ends for piece in self._units(end, grid.tp, grid.splits_heads)[0].pieces)
        return _unit(tuple(dict.fromkeys(pieces)))

    def _units_of(self, layer: int | None, tp: int, splits_heads: bool) -> tuple[Unit, list[tuple[Unit, Unit]]]:
        if layer is not None:
            network = self.spec.skeleton(layers=range(layer, layer + 1))
        else:
            network = self.spec.skeleton() if tp > 1 else self._whole
        shapes = {name: tuple(parameter.shape) for name, parameter in network.named_parameters()}
        shards = split(network, self.spec.blueprint, _first_rank_mesh(tp, splits_heads))
        left = {
            parameter: Piece(name, shapes[name], parameter.requires_grad, cut.axis if cut else None)
            for name, parameter in network.named_parameters()
            for cut in [None if ".experts." in name else shards.get(parameter)]
        }

        def take(modules: Iterable[nn.Module], experts: bool = False) -> Unit:
            return Unit(tuple(left.pop(p) for module in modules for p in module.parameters() if p in left), experts)

        layers = []
        for block in network.blocks():
            experts = take((module for module in block.modules() if isinstance(module, Experts)), True)
            layers.append((take([block]), experts))
        return take([network]), layers

    @cached_property
    def stem_work(self) -> int:
        """Multiply-adds for a token of an encoder, outside its layers."""
        pieces, stable = self.rest(range(0), Grid((0,))).pieces, self.spec.blueprint.stable_name
        used = (piece for piece in pieces if not self.spec.blueprint.unused(stable(piece.name)))
        return sum(math.prod(piece.shape) for piece in used if len(piece.shape) > 1 and "position" not in piece.name)


_unit = cache(Unit)


def _like_a_transformer(layer: nn.Module, width: int, heads: int) -> Blocks:
    """Attention and an MLP with as many weights as this layer."""
    matrices = (p for name, p in layer.named_parameters() if p.dim() > 1 and not name.endswith(ADAPTERS))
    attention = AttentionShape(heads, heads, width // heads)
    inner = (sum(matrix.numel() for matrix in matrices) - attention.work(width)) // (2 * width)
    return attention, MlpShape(max(inner, 0), "gelu", gated=False)


def _first_rank_mesh(tp: int, splits_heads: bool) -> Mesh:
    """A mesh that can split weights, but not communicate."""
    group, alone = Group(tuple(range(tp)), 0), Group((0,), 0)
    grid, spread = Grid(group.ranks, tp=tp, splits_heads=splits_heads), FsdpGroups(np.zeros((1, 1)), alone, alone, True)
    return Mesh(grid, MeshCoord(0, 0, 0, 0), group, alone, alone, group, spread, spread, group, (), alone, alone)


@dataclass(frozen=True)
class TowerAnatomy:
    tower: Tower
    body: Body
    projector: Unit

    @property
    def learns(self) -> bool:
        return self.body.spec.trains or any(piece.trains for piece in self.projector.pieces)


class Anatomy:
    def __init__(self, assembly: Assembly) -> None:
        self.assembly, parts = assembly, assembly.parts()
        self.llm, self.towers = Body(parts[LLM]), {}
        for name, tower in assembly.towers.items():
            weights = parts[f"{name}.projector"].skeleton().named_parameters()
            projector = Unit(tuple(Piece(key, tuple(own.shape), own.requires_grad, None) for key, own in weights))
            self.towers[name] = TowerAnatomy(tower, Body(parts[f"{name}.encoder"]), projector)

    def agreed(self, world: int) -> int:
        """The values in a step's last all-reduce: flags and losses, norms, each rank's gauges, and experts' loads."""
        parts, llm = self.assembly.parts().values(), self.assembly.llm
        return 5 + sum(part.trains for part in parts) + 4 * world + len(llm.routed_layers()) * llm.experts()

    def body(self, module: str) -> Body:
        return self.llm if module == LLM else self.towers[module].body
