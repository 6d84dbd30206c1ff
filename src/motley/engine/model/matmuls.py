"""How a network's large matmuls run, once its weights have their memory."""

from functools import partial

from torch import nn

from motley.errors import MotleyError
from motley.kernels.main_grad import MainGrad, new_anchor
from motley.kernels.triton_operator import bf16_on_cuda
from motley.models.blueprint import Network
from motley.models.linear import FusedGradients, Linear, quantizable_linears
from motley.models.weight_formats import WeightFormat
from motley.parallel.fsdp import FullSharding


def fuse_gradients(network: Network) -> None:
    """Lets kernels add to the fp32 sums of gradients, in each module that can and all of whose weights have one."""
    for module in network.modules():
        if isinstance(module, FusedGradients):
            weights = list(module.parameters())
            can_fuse = all(MainGrad.of(weight) and bf16_on_cuda(weight) for weight in weights)
            module.anchor = new_anchor(weights[0].device) if can_fuse else None


class FormattedWeights:
    """The linear layers whose weights are in another format than the plain one."""

    def __init__(self, network: Network, weight_format: type[WeightFormat], sharding: FullSharding | None) -> None:
        self._format = weight_format
        self._groups: list[list[Linear]] = []
        if weight_format.is_plain:
            return
        network.row_multiple = weight_format.multiple
        linears = quantizable_linears(network)
        for name, linear in linears.items():
            _check_sizes(name, linear, weight_format)
            linear.format = weight_format()
        groups = _matmul_groups(network, list(linears.values()))
        if sharding is None:
            self._groups = groups
        elif not sharding.reshard:  # else the weights are there only during a pass, which rounds them itself
            for unit in sharding.units:
                weights = {sharded.parameter for sharded in unit.parameters}
                unit.on_gathered = partial(self._prepare, [group for group in groups if group[0].weight in weights])

    def prepare_step(self) -> None:
        self._prepare(self._groups)

    def _prepare(self, groups: list[list[Linear]]) -> None:
        if groups:
            formats = [group[0].format for group in groups]
            self._format.prepare_step(formats, [[linear.weight for linear in group] for group in groups])


def _check_sizes(name: str, linear: Linear, weight_format: type[WeightFormat]) -> None:
    if any(size % weight_format.multiple for size in linear.weight.shape):
        raise MotleyError(
            f"train.precision: {weight_format.name} needs sizes that are multiples of {weight_format.multiple}, but "
            f"a rank's part of llm.{name} is {list(linear.weight.shape)}; use bf16, or another llm.layout.tp"
        )


def _matmul_groups(network: nn.Module, linears: list[Linear]) -> list[list[Linear]]:
    """The layers of each matmul. A block names those that it joins in `joined_linears`."""
    groups = {linear: [linear] for linear in linears}
    for block in network.modules():
        joined = [getattr(block, name) for name in getattr(block, "joined_linears", ())]
        if joined and joined[0].lora_a is None:
            for linear in joined[1:]:
                groups[joined[0]] += groups.pop(linear)
    return list(groups.values())
