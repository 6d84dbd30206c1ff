"""`llm.quantize`: which weights are held in nf4, and which models and layouts allow that."""

import torch
from torch import Tensor, nn

from motley.errors import MotleyError
from motley.kernels import nf4
from motley.models.blueprint import Box, Fill, Network
from motley.models.linear import adopt_linears, quantizable_linears
from motley.models.lora import routed_experts


def quantizable_weights(network: Network) -> list[str]:
    """The names of the matrices in its layers: those of linear layers and of routed experts."""
    for block in network.blocks():
        adopt_linears(block)
    names = [f"{path}.weight" for path in quantizable_linears(network)]
    for path, experts in routed_experts(network).items():
        names += [f"{path}.{name}" for name in experts.weight_names]
    return names


def check_quantizable(network: Network) -> None:
    """Refuses a weight whose blocks would not lie within its rows, and within a rank's part of them."""
    names = quantizable_weights(network)
    if not names:
        raise MotleyError("llm.quantize: finds no linear layer in this model; leave it out")
    for path, linear in quantizable_linears(network).items():
        if linear.transposed:
            raise MotleyError(f"llm.quantize: nf4 cannot hold llm.{path}, whose weight lies transposed; leave it out")
    for name in names:
        inputs = network.get_parameter(name).shape[1]
        if inputs % nf4.BLOCK:
            raise MotleyError(
                f"llm.quantize: nf4 needs rows that are multiples of {nf4.BLOCK} values, but those of llm.{name} have "
                f"{inputs} on a rank; leave it out"
            )


def pack_weights(network: Network) -> None:
    """On the meta device: puts a parameter of bytes in the place of each weight that is to be quantized."""
    check_quantizable(network)
    packed: dict[nn.Parameter, nn.Parameter] = {}  # layers that share a weight go on sharing it
    for name in quantizable_weights(network):
        weight = network.get_parameter(name)
        if weight not in packed and not nf4.is_packed(weight):
            shape = len(weight), nf4.packed_columns(weight.shape[1])
            packed[weight] = nn.Parameter(torch.empty(shape, dtype=torch.uint8, device="meta"), requires_grad=False)
        _set_parameter(network, name, packed.get(weight, weight))


def unpack_weights(network: Network, dtype: torch.dtype) -> None:
    """Puts their values in the place of a loaded network's packed weights. It computes the same as before."""
    for name, weight in list(network.named_parameters(remove_duplicate=False)):
        if nf4.is_packed(weight):
            _set_parameter(network, name, nn.Parameter(nf4.dequantize(weight, dtype), requires_grad=False))


def _set_parameter(network: Network, name: str, parameter: nn.Parameter) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(network.get_submodule(owner), attribute, parameter)


class QuantizedFill:
    """Gives the values that a weight has in nf4. Quantizing these again changes nothing."""

    def __init__(self, exact: Fill) -> None:
        self.exact = exact

    def __call__(self, box: Box) -> Tensor:
        rows, columns = box
        start = columns.start - columns.start % nf4.BLOCK
        stop = columns.stop + -columns.stop % nf4.BLOCK
        whole_blocks = nf4.dequantize(nf4.quantize(self.exact((rows, slice(start, stop)))), torch.bfloat16)
        return whole_blocks[:, columns.start - start : columns.stop - start]
