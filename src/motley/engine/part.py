"""A part of the model on this rank: built without memory, sharded, and only then filled with its own pieces."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from motley.engine.blocks import tune_blocks
from motley.engine.weights import ShadowedWeight, Weight
from motley.engine.world import World
from motley.models.assembly import PartSpec
from motley.models.blueprint import Box, Fill, Network, whole
from motley.models.fallback import Fallback
from motley.models.projector import Projector
from motley.parallel.fsdp import FullSharding
from motley.parallel.mesh import Mesh
from motley.parallel.sharding import split
from motley.parallel.splits import Cut

LOADING_THREADS = 8
TIED = "embed"
Saved = Callable[[str], Fill | None]  # a checkpoint's weights by name


class Part:
    def __init__(self, spec: PartSpec, mesh: Mesh, world: World, saved: Saved, **stage: Any) -> None:
        self.spec, self.mesh = spec, mesh
        self.network = network = spec.skeleton(**stage)
        shapes = {name: tuple(parameter.shape) for name, parameter in network.named_parameters()}
        by_parameter = split(network, spec.blueprint, mesh)
        cuts = {name: by_parameter.get(parameter) for name, parameter in network.named_parameters()}
        tune_blocks(network, spec.recompute, world.compiled and not isinstance(network, Fallback))

        # A projector is small, so each of its encoder's ranks holds all of it.
        self._whole_everywhere = isinstance(network, Projector)
        sharded = mesh.shard.handle is not None and not self._whole_everywhere
        for parameter in network.parameters():
            parameter.data = parameter.data.to(torch.float32 if sharded and parameter.requires_grad else world.dtype)
        pieces = {name: tuple(parameter.shape) for name, parameter in network.named_parameters()}
        self.sharding = FullSharding(network, mesh, world.device, world.dtype) if sharded else None
        _materialize(network, world.device)

        self.weights: list[Weight] = []
        fills = []
        for name, parameter in network.named_parameters():
            stable = spec.blueprint.stable_name(name)
            fill, in_model_files = spec.initial(stable, shapes[name])
            self.weights.append(self._weight(stable, shapes[name], pieces[name], cuts[name], parameter, in_model_files))
            fills.append(saved(self.weights[-1].name) or fill)
        with ThreadPoolExecutor(max(min(LOADING_THREADS, world.cores), 1)) as pool:
            list(pool.map(_load, self.weights, fills))
        self.trained = [weight for weight in self.weights if weight.trains]

    def _weight(
        self,
        name: str,
        shape: tuple[int, ...],
        piece: tuple[int, ...],
        cut: Cut | None,
        parameter: nn.Parameter,
        in_model_files: bool,
    ) -> Weight:
        mesh = self.mesh
        partial_over = mesh.stage if self._whole_everywhere else mesh.tp if cut is None else mesh.alone
        if self._whole_everywhere:
            speaks = mesh.seat.replica == 0 and mesh.seat.tp == 0
        else:
            first_copy = mesh.seat.replica < mesh.grid.dp // mesh.grid.replicate
            speaks = first_copy and partial_over.index == 0 and (name != TIED or mesh.ends.index == 0)
        described = (f"{self.spec.name}.{name}", shape, self._box(piece, cut), parameter, in_model_files, speaks)
        if parameter.requires_grad and parameter.dtype != torch.float32:
            return ShadowedWeight(*described, partial_over).shadow()
        return Weight(*described, partial_over)

    def _box(self, piece: tuple[int, ...], cut: Cut | None) -> Box:
        box = list(whole(piece))
        if self.sharding:
            rows = self.sharding.rows(piece[0])
            box[0] = slice(rows.start, rows.stop)
        if cut:
            box[cut.axis] = slice(box[cut.axis].start + cut.start, box[cut.axis].stop + cut.start)
        return tuple(box)

    def before_backward(self, last: bool) -> None:
        if self.sharding:
            self.sharding.before_backward(last)

    def finish_gradients(self) -> None:
        """Sum what FSDP does not: weights that several ranks hold whole, and tied embeddings."""
        for group in (self.mesh.tp, self.mesh.stage):
            group.sum_([weight.gradient() for weight in self.trained if weight.partial_over is group])
        self.mesh.ends.sum_([weight.gradient() for weight in self.trained if weight.name == f"{self.spec.name}.{TIED}"])

    def release(self) -> None:
        if self.sharding and self.trained:
            self.sharding.release()


def _materialize(network: Network, device: torch.device) -> None:
    """Give parameters memory. Buffers keep their values and tied parameters stay tied, which `to_empty` forgets."""
    buffers = dict(network.named_buffers(remove_duplicate=False))
    first = {parameter: name for name, parameter in network.named_parameters()}
    aliases = {name: first[parameter] for name, parameter in network.named_parameters(remove_duplicate=False)}
    network.to_empty(device=device)
    kept = {name: buffer.to(device) for name, buffer in buffers.items()}
    kept |= {name: network.get_parameter(origin) for name, origin in aliases.items() if name != origin}
    for name, tensor in kept.items():
        owner, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(owner), attribute, tensor)


@torch.no_grad()
def _load(weight: Weight, fill: Fill) -> None:
    if weight.value().numel():
        weight.value().copy_(fill(weight.box))
        weight.publish()
