"""A model as the planner sees it: its blocks, and each rank's share of its weights.

It is read off the real networks, built on the meta device and split by the code that splits them for training.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from torch import nn

from motley.models.assembly import Assembly
from motley.models.blueprint import Network, Role, Shape, expert_modules
from motley.models.encoders.packed import PostNormLayer
from motley.models.linear import Linear, quantizable_linears
from motley.models.matrices import hidden_matrices
from motley.models.part_spec import PartSpec
from motley.models.quantization import quantizable_weights
from motley.models.stack import Stack
from motley.models.tower import Tower
from motley.parallel.groups import Group
from motley.parallel.mesh import FsdpGroups, Mesh
from motley.parallel.sharding import split
from motley.recipe.schema import LLM, Train
from motley.schedule.topology import Grid, MeshCoord, share


class WeightShape(NamedTuple):
    name: str
    shape: Shape  # of the whole
    trains: bool
    axis: int | None = None  # that tensor parallelism cuts
    role: Role = Role.DENSE
    quantizable: bool = False
    packed: bool = False  # it is held in nf4
    joined: bool = False  # with others, for one matmul
    fused: bool = False  # its matmul adds to the sum of its gradients
    muon: bool = False  # Muon updates it, and not AdamW


class Held(NamedTuple):
    """Elements of some weights on a rank, as a mean over the tensor ranks."""

    trained: float = 0.0  # before FSDP shards them
    frozen: float = 0.0
    trained_shard: float = 0.0  # with FSDP's padding
    frozen_shard: float = 0.0
    uncut: float = 0.0  # of the trained ones, those that every tensor rank has
    fused: float = 0.0  # of the trained ones
    joined: float = 0.0
    packed: float = 0.0  # in nf4. They are frozen too, but do not count as that
    packed_shard: float = 0.0
    muon: float = 0.0  # of the trained ones
    muon_shard: float = 0.0


@dataclass(frozen=True, eq=False)
class Unit:
    """Weights that FSDP gathers together."""

    pieces: tuple[WeightShape, ...]
    experts: bool = False

    @cache  # noqa: B019
    def held(self, tp: int, ep: int, shards: int) -> Held:
        totals = np.zeros(len(Held._fields))
        for piece in self.pieces:
            for tensor_rank in range(tp):
                totals += self._held_of(piece, tp, tensor_rank, ep, shards)
        return Held(*(totals / tp).tolist())

    def _held_of(self, piece: WeightShape, tp: int, tensor_rank: int, ep: int, shards: int) -> Held:
        shape = list(piece.shape) or [1]
        if piece.axis is not None:
            shape[piece.axis] = len(share(shape[piece.axis], tp, tensor_rank))
        rows = shape[0] // ep if self.experts else shape[0]
        row_size = math.prod(shape[1:])
        unsharded = rows * row_size
        shard = math.ceil(rows / shards) * row_size
        joined = unsharded if piece.joined else 0
        if piece.packed:
            return Held(packed=unsharded, packed_shard=shard)
        if not piece.trains:
            return Held(frozen=unsharded, frozen_shard=shard, joined=joined)
        is_uncut = piece.axis is None and not self.experts
        uncut = unsharded if is_uncut else 0
        fused = unsharded if piece.fused else 0
        held = Held(trained=unsharded, trained_shard=shard, uncut=uncut, fused=fused, joined=joined)
        return held._replace(muon=unsharded, muon_shard=shard) if piece.muon else held

    def largest_packed(self, tp: int, ep: int) -> float:
        """The most elements that are dequantized at once."""
        return max((self._held_of(piece, tp, 0, ep, 1).packed for piece in self.pieces), default=0)

    def only(self, role: Role) -> "Unit":
        return Unit(tuple(piece for piece in self.pieces if piece.role is role))

    def without(self, other: "Unit") -> "Unit":
        return Unit(tuple(piece for piece in self.pieces if piece not in other.pieces))

    @cached_property
    def adapted(self) -> int:
        """The inputs and outputs of all linear layers that have an adapter."""
        return sum(max(piece.shape) for piece in self.only(Role.ADAPTER).pieces)


_shared_unit = cache(Unit)  # equal units share their cached counts


class LayerUnits(NamedTuple):
    dense: Unit
    experts: Unit


class _NetworkUnits(NamedTuple):
    outside_layers: Unit
    layers: list[LayerUnits]


class Body(Stack):
    """The LLM or an encoder, with its weights. Layers with the same blocks count as one kind."""

    def __init__(self, spec: PartSpec, settings: Train) -> None:
        super().__init__(spec)
        self._takes_muon = _muon_chooser(spec, settings)
        self._units = cache(self._network_units)

    @cached_property
    def ends_in_a_matmul(self) -> bool:
        """Whether a layer's last step, but for the residual, is one. Recomputation then stops short of it."""
        if self.is_native or not self.layers:
            return True
        layer = self.skeleton.blocks()[0]
        return not isinstance(layer, PostNormLayer) and not hasattr(layer, "layer_scale2")

    def layer(self, number: int, grid: Grid) -> LayerUnits:
        first_of_kind = self.layers.index(self.layers[number])
        if self.is_native:
            return self._units(first_of_kind, grid.tp, grid.splits_heads).layers[0]
        return self._units(None, grid.tp, grid.splits_heads).layers[first_of_kind]

    def rest(self, layers: range, grid: Grid) -> Unit:
        """What a stage with these layers has outside them."""
        ends: list[int | None] = [None]
        if self.is_native:
            ends = [end for end in (0, len(self.layers) - 1) if end in layers]
        units = [self._units(end, grid.tp, grid.splits_heads).outside_layers for end in ends]
        pieces = dict.fromkeys(piece for unit in units for piece in unit.pieces)  # a tied embedding is at both ends
        return _shared_unit(tuple(pieces))

    def _network_units(self, layer: int | None, tp: int, splits_heads: bool) -> _NetworkUnits:
        """Of the stage that is this one layer, or with None of the whole network."""
        if layer is not None:
            network = self.spec.skeleton(layers=range(layer, layer + 1))
        else:
            network = self.spec.skeleton() if tp > 1 else self.skeleton
        unassigned = self._split_pieces(network, _first_rank_mesh(tp, splits_heads))

        def take(modules: Iterable[nn.Module], experts: bool = False) -> Unit:
            parameters = (parameter for module in modules for parameter in module.parameters())
            return Unit(
                tuple(unassigned.pop(parameter) for parameter in parameters if parameter in unassigned), experts
            )

        layers = []
        for block in network.blocks():
            experts = take(expert_modules(block), experts=True)
            layers.append(LayerUnits(take([block]), experts))
        return _NetworkUnits(take([network]), layers)

    def _split_pieces(self, network: Network, mesh: Mesh) -> dict[nn.Parameter, WeightShape]:
        whole_shapes = {name: tuple(parameter.shape) for name, parameter in network.named_parameters()}
        roles = network.roles()
        shards = split(network, self.spec.blueprint, mesh)
        packed = set(quantizable_weights(network)) if self.spec.weight_format.is_packed else set()
        quantizable = {linear.weight for linear in quantizable_linears(network).values()}
        modules = list(network.modules())
        joined = {getattr(block, name).weight for block in modules for name in getattr(block, "joined_linears", ())}
        large = {linear.weight for linear in modules if isinstance(linear, Linear) and linear.is_large()}
        pieces = {}
        for name, parameter in network.named_parameters():
            is_cut_by_tp = parameter in shards and not roles[name].is_expert
            axis = shards[parameter].axis if is_cut_by_tp else None
            trains = parameter.requires_grad
            pieces[parameter] = WeightShape(
                name,
                whole_shapes[name],
                trains,
                axis,
                roles[name],
                quantizable=parameter in quantizable,
                packed=name in packed,
                joined=parameter in joined,
                fused=parameter in large and parameter not in joined,
                muon=self._takes_muon(name),
            )
        return pieces


def _muon_chooser(spec: PartSpec, settings: Train) -> Callable[[str], bool]:
    """Tells whether Muon updates a weight, from its name in the part's network."""
    matrices = hidden_matrices(spec) if settings.optimizer == "muon" and spec.trains else {}
    return lambda name: f"{spec.name}.{spec.blueprint.stable_name(name)}" in matrices


def _projector_unit(spec: PartSpec, settings: Train) -> Unit:
    takes_muon = _muon_chooser(spec, settings)
    pieces = (
        WeightShape(name, tuple(weight.shape), weight.requires_grad, muon=takes_muon(name))
        for name, weight in spec.skeleton().named_parameters()
    )
    return Unit(tuple(pieces))


def _first_rank_mesh(tp: int, splits_heads: bool) -> Mesh:
    """A mesh that can split weights, but not communicate."""
    tensor_ranks = Group(tuple(range(tp)), 0)
    alone = Group((0,), 0)
    unsharded = FsdpGroups(alone, alone, first_copy=True, connected=False)
    return Mesh(
        grid=Grid(tensor_ranks.ranks, tp=tp, splits_heads=splits_heads),
        coord=MeshCoord(0, 0, 0, 0),
        tp=tensor_ranks,
        cp=alone,
        ep=alone,
        slices=tensor_ranks,
        weights=unsharded,
        experts=unsharded,
        stage=tensor_ranks,
        links=(),
        ends=alone,
        alone=alone,
    )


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
        self.assembly = assembly
        parts = assembly.parts()
        settings = assembly.recipe.train
        self.llm = Body(parts[LLM], settings)
        self.towers = {}
        for name, tower in assembly.towers.items():
            projector = _projector_unit(parts[f"{name}.projector"], settings)
            self.towers[name] = TowerAnatomy(tower, Body(parts[f"{name}.encoder"], settings), projector)

    def agreed(self, world: int) -> int:
        """The values in a step's last all-reduce."""
        llm = self.assembly.llm
        losses_and_flags = 6
        norms = sum(part.trains for part in self.assembly.parts().values())
        gauges = 4 * world
        return losses_and_flags + norms + gauges + len(llm.routed_layers()) * llm.experts()

    def body(self, module: str) -> Body:
        return self.llm if module == LLM else self.towers[module].body
