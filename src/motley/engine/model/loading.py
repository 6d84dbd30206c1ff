"""Finding where a rank's pieces lie in the whole weights, and filling them from a checkpoint or a model's files."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor, nn

from motley.engine.model.weights import MasterWeight, QuantizedWeight, ShardedWeight, Weight
from motley.kernels.nf4 import is_packed
from motley.models.blueprint import Box, Fill, Network, Role, Shape, whole
from motley.models.part_spec import PartSpec
from motley.parallel.fsdp import FullSharding
from motley.parallel.groups import Group
from motley.parallel.mesh import FsdpGroups, Mesh
from motley.parallel.shards import Shard, Shards

LOADING_THREADS = 8
Saved = Callable[[str], Fill | None]  # a checkpoint's weights by name


class WeightLoader:
    """It is made before the network is cut, and follows it through `tp` and `ep`, and then FSDP."""

    def __init__(self, spec: PartSpec, network: Network, mesh: Mesh, uses_fsdp: bool) -> None:
        self._spec = spec
        self._network = network
        self._mesh = mesh
        self._uses_fsdp = uses_fsdp
        self._roles = network.roles()
        self._whole_shapes = _shapes(network)
        self._piece_shapes = self._whole_shapes  # before FSDP
        self._shards: dict[str, Shard] = {}

    def note_shards(self, shards: Shards) -> None:
        """Call this once tensor and expert parallelism have cut the network, and before FSDP does."""
        self._piece_shapes = _shapes(self._network)
        self._shards = {name: shards[piece] for name, piece in self._network.named_parameters() if piece in shards}

    def load(self, saved: Saved, sharding: FullSharding | None, cores: int) -> tuple[list[Weight], list[Weight]]:
        """Fills the network, which has memory by now. Returns its states and its parameters."""
        states = dict(self._state(name, buffer, saved) for name, buffer in self._network.states().items())
        pieces = self._network.named_parameters()
        parameters = dict(self._parameter(name, piece, saved, sharding) for name, piece in pieces)
        fills = states | parameters
        with ThreadPoolExecutor(max(min(LOADING_THREADS, cores), 1)) as pool:
            list(pool.map(_load, fills.keys(), fills.values()))
        return list(states), list(parameters)

    def _state(self, name: str, buffer: Tensor, saved: Saved) -> tuple[Weight, Fill]:
        """Every rank holds a state whole, and a checkpoint always has it."""
        blueprint, coord = self._spec.blueprint, self._mesh.coord
        stable_name = blueprint.stable_name(name)
        shape = tuple(buffer.shape)
        weight = Weight(
            name=f"{self._spec.name}.{stable_name}",
            role=self._roles[name],
            shape=shape,
            box=whole(shape),
            parameter=buffer,
            in_model_files=False,
            is_primary_replica=coord.replica == coord.cp == coord.tp == 0,
            partial_over=self._mesh.alone,
        )
        return weight, saved(weight.name) or blueprint.pretrained(stable_name, shape) or buffer.__getitem__

    def _parameter(
        self, name: str, parameter: nn.Parameter, saved: Saved, sharding: FullSharding | None
    ) -> tuple[Weight, Fill]:
        spec, role, shape = self._spec, self._roles[name], self._whole_shapes[name]
        stable_name = spec.blueprint.stable_name(name)
        full_name = f"{spec.name}.{stable_name}"
        fill = saved(full_name)  # a frozen weight's too, if it has trained before
        in_model_files = False
        if fill is None:
            fill, in_model_files = spec.initial(stable_name, shape)

        weight = _weight_class(parameter, sharding)(
            name=full_name,
            role=role,
            shape=shape,
            box=self._box(name),
            parameter=parameter,
            in_model_files=in_model_files,
            is_primary_replica=self._is_primary_replica(name),
            partial_over=self._partial_over(name),
        )
        if spec.train == "full" and not weight.trains and weight.is_primary_replica and weight.value().numel():
            # Checkpoints hold all of a part that trains in full, so that it needs its model's files no more.
            weight.in_model_files = False
            weight.unrounded = fill(weight.box).float().contiguous()
        return weight, fill

    def _fsdp_groups(self, name: str) -> FsdpGroups:
        return self._mesh.experts if self._roles[name].is_expert else self._mesh.weights

    def _box(self, name: str) -> Box:
        piece = self._piece_shapes[name]
        box = list(whole(piece))
        if self._uses_fsdp and piece:
            box[0] = self._fsdp_groups(name).rows(piece[0])
        if shard := self._shards.get(name):
            within_piece = box[shard.axis]
            box[shard.axis] = slice(shard.start + within_piece.start, shard.start + within_piece.stop)
        return tuple(box)

    def _partial_over(self, name: str) -> Group:
        """The ranks that each get a part of this weight's gradient, which FSDP does not sum."""
        if not self._network.shardable:
            return self._mesh.stage
        if name in self._shards or self._roles[name].is_expert:
            return self._mesh.alone
        return self._mesh.tp

    def _is_primary_replica(self, name: str) -> bool:
        if self._roles[name] is Role.EMBEDDING and self._mesh.ends.index > 0:
            return False
        is_scalar = not self._whole_shapes[name]
        if is_scalar and self._uses_fsdp and self._fsdp_groups(name).shard.index > 0:
            return False
        return self._partial_over(name).index == 0 and self._fsdp_groups(name).first_copy


def _weight_class(parameter: nn.Parameter, sharding: FullSharding | None) -> Callable[..., Weight]:
    if is_packed(parameter):
        return partial(QuantizedWeight, packed=sharding.parameters[parameter].shard if sharding else parameter.detach())
    if sharding:
        return partial(ShardedWeight, sharded=sharding.parameters[parameter])
    has_compute_copy = parameter.requires_grad and parameter.dtype != torch.float32
    return MasterWeight if has_compute_copy else Weight


def materialize(network: Network, device: torch.device) -> None:
    """Give parameters memory. Buffers keep their values and tied parameters stay tied, which `to_empty` forgets."""
    buffers = dict(network.named_buffers(remove_duplicate=False))
    first_name = {parameter: name for name, parameter in network.named_parameters()}
    all_names = network.named_parameters(remove_duplicate=False)
    tied_to = {name: first_name[parameter] for name, parameter in all_names if name != first_name[parameter]}

    network.to_empty(device=device)
    restored = {name: buffer.to(device) for name, buffer in buffers.items()}
    restored |= {name: network.get_parameter(origin) for name, origin in tied_to.items()}
    for name, tensor in restored.items():
        owner, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(owner), attribute, tensor)


def _shapes(network: Network) -> dict[str, Shape]:
    return {name: tuple(parameter.shape) for name, parameter in network.named_parameters()}


@torch.no_grad()
def _load(weight: Weight, fill: Fill) -> None:
    weight.load(fill)
