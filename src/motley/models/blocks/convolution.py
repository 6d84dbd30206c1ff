"""The short causal convolution that Mamba-2 and the gated delta net put before their recurrences."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from motley.kernels.documents import Documents
from motley.kernels.mamba.convolution import causal_convolution
from motley.models.linear import meta_parameter


class Convolution(nn.Module):
    """The weights of a causal depthwise convolution. SiLU follows it."""

    def __init__(self, channels: int, kernel: int, bias: bool) -> None:
        super().__init__()
        self.weight = meta_parameter(channels, 1, kernel)
        self.bias = meta_parameter(channels) if bias else None

    def apply_to(self, x: Tensor, local: Callable[[Tensor], Tensor], documents: Documents) -> Tensor:
        """`x` is [tokens, heads or groups, channels], and `local` picks their part of a weight."""
        channels = x.shape[2]
        weight = local(self.weight.unflatten(0, (-1, channels))).flatten(0, 2)
        bias = None if self.bias is None else local(self.bias.unflatten(0, (-1, channels))).flatten()
        return causal_convolution(x.flatten(1), weight, bias, documents).view(x.shape)


# The rest is for generation. A block's convolutions keep their last inputs side by side, as one tail.


def last_inputs(inputs: Sequence[Tensor], lengths: Sequence[int], kernel: int) -> Tensor:
    """The tail after the prompts: [documents, kernel, channels]."""
    documents = _side_by_side(inputs).split(list(lengths))
    return torch.stack([F.pad(rows, (0, 0, kernel, 0))[-kernel:] for rows in documents])


def convolve_next(
    convolutions: Sequence[Convolution], tail: Tensor, inputs: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """For one more token of every document: the new tail, and each convolution's result in fp32."""
    tail = torch.cat([tail[:, 1:], _side_by_side(inputs)[:, None]], dim=1)
    weight = torch.cat([convolution.weight for convolution in convolutions])[:, 0].T
    convolved = (tail.float() * weight).sum(dim=1)
    if biases := [convolution.bias for convolution in convolutions if convolution.bias is not None]:
        convolved += torch.cat(list(biases))
    results = F.silu(convolved).split([x[0].numel() for x in inputs], dim=1)
    return tail, [result.reshape(x.shape) for result, x in zip(results, inputs, strict=True)]


def _side_by_side(inputs: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten(1) for x in inputs], dim=1)
