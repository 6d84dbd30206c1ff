"""A part of the model on this rank: built without memory, sharded, and only then filled with its own pieces."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from motley.engine.model.compiling import tune_block
from motley.engine.model.routers import FallbackRouters, Routers
from motley.engine.model.weight_formats import Fp8, anchor_experts
from motley.engine.model.weights import MasterWeight, Weight
from motley.engine.runtime.world import World
from motley.models.assembly import PartSpec
from motley.models.blocks.moe import Experts
from motley.models.blueprint import Fill, Network, Shape, whole
from motley.models.connectors.projector import Projector
from motley.models.llm.decoder import Decoder
from motley.models.llm.fallback import Fallback
from motley.parallel.fsdp import FullSharding
from motley.parallel.groups import Group
from motley.parallel.mesh import Mesh
from motley.parallel.sharding import split
from motley.parallel.shards import Shard

LOADING_THREADS = 8
TIED = "embed"
Saved = Callable[[str], Fill | None]  # a checkpoint's weights by name


class Part:
    def __init__(self, spec: PartSpec, mesh: Mesh, world: World, saved: Saved, **stage: Any) -> None:
        self.spec, self.mesh = spec, mesh
        self.network = network = spec.skeleton(**stage)
        shapes = {name: tuple(parameter.shape) for name, parameter in network.named_parameters()}
        by_parameter = split(network, spec.blueprint, mesh)
        shards = {name: by_parameter.get(parameter) for name, parameter in network.named_parameters()}
        for block in network.blocks():
            # Experts on several ranks are gathered, and their rows counted on the host, in the middle of their layer.
            talks = mesh.experts.connected and any(isinstance(module, Experts) for module in block.modules())
            tune_block(block, spec.recompute, world.compiled and not talks and not isinstance(network, Fallback))

        # A projector is small, so each of its encoder's ranks holds all of it.
        self._whole_everywhere = isinstance(network, Projector)
        sharded = mesh.weights.connected and not self._whole_everywhere
        unrounded = network.compute_in(world.dtype)
        for name, parameter in network.named_parameters():
            wide = parameter.requires_grad and (sharded or name in unrounded)
            parameter.data = parameter.data.to(torch.float32 if wide else world.dtype)
        pieces = {name: tuple(parameter.shape) for name, parameter in network.named_parameters()}
        self.sharding = FullSharding(network, mesh, world.device, world.dtype) if sharded else None
        _materialize(network, world.device)

        states = dict(self._states(saved))
        fills = dict(states)
        for name, parameter in network.named_parameters():
            stable = spec.blueprint.stable_name(name)
            stored = saved(f"{spec.name}.{stable}")  # a frozen weight too, if it has trained before
            fill, in_model_files = (stored, False) if stored else spec.initial(stable, shapes[name])
            weight = self._weight(stable, shapes[name], pieces[name], shards[name], parameter, in_model_files)
            if spec.train == "full" and not weight.trains and weight.is_primary_replica and weight.value().numel():
                # Checkpoints hold all of a part that trains in full, so that it needs its model's files no more.
                weight.in_model_files, weight.unrounded = False, fill(weight.box).float().contiguous()
            fills[weight] = fill
        with ThreadPoolExecutor(max(min(LOADING_THREADS, world.cores), 1)) as pool:
            list(pool.map(lambda weight: _load(weight, fills[weight]), fills))

        self.weights = list(fills)
        self.trained = [weight for weight in self.weights if weight.trains]
        self.changing = [*self.trained, *(states if spec.router_bias_rate else ())]
        self._sums = [weight.sum for weight in self.trained if isinstance(weight, MasterWeight)]
        self._fp8 = Fp8(network, sharded) if spec.fp8 and isinstance(network, Decoder) else None
        if isinstance(network, Decoder):
            anchor_experts(network)
        self.routers: Routers | FallbackRouters | None = None
        if isinstance(network, Decoder) and network.routes:
            self.routers = Routers(network, mesh.stage, spec.balance_loss, spec.router_bias_rate)
        elif isinstance(network, Fallback) and network.top_k:
            self.routers = FallbackRouters(network, spec.balance_loss)

    def _states(self, saved: Saved) -> Iterator[tuple[Weight, Fill]]:
        """Every rank holds these whole, and a checkpoint always has them."""
        coord = self.mesh.coord
        speaks = coord.replica == coord.cp == coord.tp == 0
        for name, buffer in self.network.states().items():
            stable, shape = self.spec.blueprint.stable_name(name), tuple(buffer.shape)
            weight = Weight(f"{self.spec.name}.{stable}", shape, whole(shape), buffer, False, speaks, self.mesh.alone)
            yield weight, saved(weight.name) or self.spec.blueprint.pretrained(stable, shape) or buffer.__getitem__

    def _weight(
        self, name: str, shape: Shape, piece: Shape, cut: Shard | None, parameter: nn.Parameter, in_model_files: bool
    ) -> Weight:
        mesh, expert = self.mesh, ".moe.experts." in name
        spread = mesh.experts if expert else mesh.weights
        partial_over = mesh.stage if self._whole_everywhere else mesh.tp if cut is None and not expert else mesh.alone
        speaks = partial_over.index == 0 and spread.first_copy and (name != TIED or mesh.ends.index == 0)

        box = list(whole(piece))
        if self.sharding:
            box[0] = slice(spread.rows(piece[0]).start, spread.rows(piece[0]).stop)
        if cut:
            box[cut.axis] = slice(box[cut.axis].start + cut.start, box[cut.axis].stop + cut.start)
        described = (f"{self.spec.name}.{name}", shape, tuple(box), parameter, in_model_files, speaks, partial_over)
        shadowed = parameter.requires_grad and parameter.dtype != torch.float32
        return MasterWeight(*described).shadow() if shadowed else Weight(*described)

    def expect(self, packs: int) -> None:
        """At the start of a step."""
        for total in self._sums:
            total.alone = packs == 1
        if self._fp8:
            self._fp8.refresh()

    def before_backward(self, last: bool) -> None:
        if self.sharding:
            self.sharding.before_backward(last)

    def finish_gradients(self) -> None:
        """Sum what FSDP does not: weights that several ranks hold whole, tied embeddings, and routers' loads."""
        if self.routers:
            self.routers.finish()
        for group in (self.mesh.tp, self.mesh.stage):
            _sum_gradients([weight for weight in self.trained if weight.partial_over is group], group)
        _sum_gradients([weight for weight in self.trained if weight.name == f"{self.spec.name}.{TIED}"], self.mesh.ends)

    def forget_step(self) -> None:
        """After passes that are not to be learnt from."""
        for weight in self.trained:
            weight.forget_gradient()
        if self.routers:
            self.routers.forget_step()

    def release(self) -> None:
        if self.sharding and self.trained:
            self.sharding.release()


def _sum_gradients(weights: list[Weight], group: Group) -> None:
    if group.size > 1:
        group.sum_([weight.gradient() for weight in weights])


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
