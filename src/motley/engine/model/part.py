"""A part of the model on this rank: built without memory, sharded, and only then filled with its own pieces."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from motley.engine.model.compiling import tune_blocks
from motley.engine.model.loading import Saved, WeightLoader, materialize
from motley.engine.model.matmuls import FormattedWeights, fuse_gradients
from motley.engine.model.routers import routers_of
from motley.engine.model.weights import MasterWeight, Weight
from motley.engine.runtime.world import World
from motley.kernels.main_grad import small_gradients_together
from motley.kernels.nf4 import is_packed
from motley.models.blueprint import Network, Role
from motley.models.part_spec import PartSpec
from motley.models.quantization import pack_weights
from motley.parallel.fsdp import FullSharding, drop_elements
from motley.parallel.groups import Group
from motley.parallel.mesh import Mesh
from motley.parallel.sharding import split


class Part:
    def __init__(self, spec: PartSpec, mesh: Mesh, world: World, saved: Saved, **stage: Any) -> None:
        self.spec = spec
        self.mesh = mesh
        self.network = network = spec.skeleton(**stage)
        uses_fsdp = mesh.weights.connected and network.shardable

        # On the meta device.
        loader = WeightLoader(spec, network, mesh, uses_fsdp)
        loader.note_shards(split(network, spec.blueprint, mesh))
        if spec.weight_format.is_packed:
            pack_weights(network)
        self.tune(spec, world.compiled)
        _set_dtypes(network, world.dtype, uses_fsdp)
        shapes = drop_elements(network) if uses_fsdp else {}

        # With memory.
        materialize(network, world.device)
        self.sharding = FullSharding(network, mesh, shapes) if uses_fsdp else None
        states, parameters = loader.load(saved, self.sharding, world.cores)
        self.weights = [*states, *parameters]
        self.trained = [weight for weight in parameters if weight.trains]
        self.changing = [*self.trained, *states] if spec.router_bias_rate else self.trained
        self._formatted = FormattedWeights(network, spec.weight_format, self.sharding)
        fuse_gradients(network)
        self.routers = routers_of(network, mesh.stage, spec.balance_loss, spec.router_bias_rate)

    def tune(self, spec: PartSpec, compiled: bool) -> None:
        """Takes the recomputation and the offloading of this spec, which is its own but for those."""
        self.spec = spec
        tune_blocks(self.network, spec.recompute, compiled, exchanges_rows=self.mesh.ep.size > 1, offload=spec.offload)

    def begin_step(self, packs: int) -> None:
        for weight in self.trained:
            if isinstance(weight, MasterWeight):
                weight.main_grad.single_pack = packs == 1
        self._formatted.prepare_step()

    def backward_pass(self, last: bool) -> AbstractContextManager[None]:
        """Each backward pass runs inside this. It may be the step's `last`."""
        return self.sharding.backward_pass(last) if self.sharding else small_gradients_together()

    def finish_gradients(self) -> None:
        """Await FSDP's sums. Then sum routers' loads, weights that several ranks hold whole, and tied embeddings."""
        if self.sharding:
            self.sharding.finish_gradients()
        if self.routers:
            self.routers.finish()
        for group in (self.mesh.tp, self.mesh.stage):
            _sum_gradients([weight for weight in self.trained if weight.partial_over is group], group)
        _sum_gradients([weight for weight in self.trained if weight.role is Role.EMBEDDING], self.mesh.ends)

    def forget_step(self) -> None:
        """After passes that are not to be learnt from."""
        for weight in self.trained:
            weight.forget_gradient()
        if self.routers:
            self.routers.forget_step()

    def release(self) -> None:
        """Drop what FSDP has gathered, before an update outdates it."""
        if self.sharding and self.trained:
            self.sharding.release()


def _set_dtypes(network: Network, dtype: torch.dtype, uses_fsdp: bool) -> None:
    """A parameter is the copy that the model computes with. Its `Weight` holds the fp32 master."""
    needs_no_copy = network.compute_in(dtype)
    for name, parameter in network.named_parameters():
        if is_packed(parameter):
            continue
        is_master = parameter.requires_grad and name in needs_no_copy and not uses_fsdp
        parameter.data = parameter.data.to(torch.float32 if is_master else dtype)


def _sum_gradients(weights: list[Weight], group: Group) -> None:
    if group.size > 1:
        group.sum_([weight.gradient() for weight in weights])
