"""FSDP2 and HSDP over a module's `dp × cp` ranks, set to sum gradients in fp32. Experts have their own ranks."""

from typing import cast

import torch
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from motley.models.blueprint import Network, expert_modules
from motley.parallel.mesh import Mesh


class FullSharding:
    def __init__(self, network: Network, mesh: Mesh, device: torch.device, dtype: torch.dtype) -> None:
        self.reshard = mesh.grid.reshard and max(mesh.weights.shard.size, mesh.experts.shard.size) > 1
        device_mesh = mesh.weights.for_fsdp(device)
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for experts in expert_modules(network):
            fully_shard(
                experts, mesh=mesh.experts.for_fsdp(device), mp_policy=policy, reshard_after_forward=self.reshard
            )
        for block in network.blocks():
            fully_shard(block, mesh=device_mesh, mp_policy=policy, reshard_after_forward=self.reshard)
        # What is outside the blocks is needed again as soon as the backward pass begins.
        fully_shard(network, mesh=device_mesh, mp_policy=policy, reshard_after_forward=False)
        self.root = cast(FSDPModule, network)
        self.units = [module for module in network.modules() if isinstance(module, FSDPModule)]
        for unit in self.units:
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)

    def before_backward(self, last: bool) -> None:
        """Resharding and reducing wait for the step's last backward pass, wherever memory allows."""
        self.root.set_is_last_backward(last)
        self.root.set_reshard_after_backward(last or self.reshard)
        self.root.set_requires_gradient_sync(last or self.reshard)
        self.root.set_requires_all_reduce(last)

    def release(self) -> None:
        """Drop the gathered weights, which an update is about to outdate."""
        for unit in self.units:
            unit.reshard()
