"""How a decoder's large matmuls run, once its weights have their memory."""

import torch

from motley.errors import MotleyError
from motley.kernels.fp8 import MULTIPLE, quantize_weights
from motley.kernels.main_grad import MainGrad, new_anchor
from motley.models.blocks.attention import Attention
from motley.models.blocks.mlp import FeedForward
from motley.models.blocks.moe import Experts
from motley.models.linear import Linear
from motley.models.llm.decoder import Decoder, takes_fp8


def anchor_experts(decoder: Decoder) -> None:
    """The matmuls of experts, and of other feed-forward layers, may then add to their weights' sums of gradients."""
    for layer in (module for module in decoder.modules() if isinstance(module, Experts | FeedForward)):
        weights = list(layer.parameters())
        layer.anchor = new_anchor(weights[0].device) if all(map(MainGrad.of, weights)) else None


class Fp8:
    def __init__(self, decoder: Decoder, sharded: bool) -> None:
        """Sharded weights are there only during a pass, so each pass rounds them itself."""
        decoder.multiple, groups = MULTIPLE, {}
        for name, linear in decoder.layers.named_modules():
            if isinstance(linear, Linear) and takes_fp8(f"{name}.weight"):
                if any(size % MULTIPLE for size in linear.weight.shape):
                    raise MotleyError(
                        f"train.precision: fp8 needs sizes that are multiples of {MULTIPLE}, but a rank's part of "
                        f"llm.layers.{name} is {list(linear.weight.shape)}; use bf16, or another llm.layout.tp"
                    )
                linear.fp8, groups[linear] = True, [linear]
        for block in decoder.modules():
            if isinstance(block, Attention) and block.q.lora_a is None:  # these run side by side
                groups[block.q] += groups.pop(block.k) + groups.pop(block.v)
        self.groups = {} if sharded else groups

    @torch.no_grad()
    def refresh(self) -> None:
        """At the start of a step."""
        stacks = ([linear.weight for linear in group] for group in self.groups.values())
        weights = [torch.cat(own) if len(own) > 1 else own[0] for own in stacks]  # type: ignore[arg-type]
        for linear in self.groups:
            linear.quantized = None  # so that two copies are never held
        for linear, own in zip(self.groups, quantize_weights(weights) if weights else (), strict=True):
            linear.quantized = own
