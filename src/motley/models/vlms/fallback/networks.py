"""The three networks of a vision-language model that transformers runs. One forward pass goes through them all.

Each is a part of its own, with its own learning rate, LoRA and recomputation. Only the language model is sharded. The
tower and the connector have no collective in their passes, so a rank without images can simply leave them out.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from motley.models.blueprint import Network
from motley.models.connectors.connector import Connector
from motley.models.llm.fallback import Fallback, layers_of
from motley.models.llm.inputs import ModelInputs, PackInputs
from motley.models.vlms.fallback.parts import VISION, layer_lists, lend
from motley.schedule.media_layout import Patches

PIXELS = re.compile(r"pixel|patch|image")  # the inputs that take the model's dtype, if they are floats at all


class InlineNetwork(Network):
    """Members of the model that have been taken out of it."""

    compilable = False
    shardable = False

    def __init__(self, holder: nn.Module, paths: tuple[str, ...]) -> None:
        super().__init__()
        self.model = holder.eval()  # no dropout
        self.paths = paths


class InlineTower(InlineNetwork):
    def blocks(self) -> list[nn.Module]:
        return [layer for layers in layer_lists(self.model) for layer in layers.children()]


class InlineConnector(InlineNetwork, Connector):
    def merge(self, features: Tensor, grids: Sequence[Patches]) -> Tensor:
        raise TypeError("the model's own forward pass runs this connector")


class FallbackVlm(Fallback):
    """It runs one sample at a time, so no padding, mask or recurrent state can carry anything between samples."""

    def __init__(self, model: PreTrainedModel, depth: int, top_k: int) -> None:
        super().__init__(model, depth, top_k)
        for block in self.blocks():
            if any(VISION.search(name) for name, _ in block.named_parameters()):
                block.register_forward_pre_hook(_reach_vision_weights, with_kwargs=True)

    def blocks(self) -> list[nn.Module]:
        """Without layers of cross-attention, which a sample without images skips, and with them FSDP's gathers."""
        layers = layers_of(self.model.get_decoder(), self.depth)
        return [layer for layer in layers if not hasattr(layer, "cross_attn")]

    def borrow(self, networks: Iterable[Network]) -> None:
        """Gives the model its tower and then its connector, once they have their weights."""
        for network in networks:
            assert isinstance(network, InlineNetwork)
            lend(network.model, network.paths, self.model)

    @torch.no_grad()
    def generate(self, ids: Tensor, pack: PackInputs, limit: int, stop: Collection[int]) -> list[list[int]]:
        return [self._continuation(self._arguments(inputs), limit, stop) for inputs in pack.model_inputs]

    def _call_model(self, ids: Tensor, pack: PackInputs, options: dict[str, Any]) -> Tensor:
        (inputs,) = pack.model_inputs
        with self.model.get_input_embeddings().register_forward_hook(self._with_gradient):
            return self.model(**self._arguments(inputs), use_cache=False, **options).logits

    def _with_gradient(self, _embedding: nn.Module, _ids: Any, embedded: Tensor) -> Tensor:
        """Every sample has a backward pass. Under FSDP it gives the same weights a gradient, with images or without."""
        if not torch.is_grad_enabled():
            return embedded
        weights = self._loose_weights() if isinstance(self, FSDPModule) else []
        return embedded + _zero_from(weights, embedded)

    def _loose_weights(self) -> list[Tensor]:
        """Those outside the blocks that a sample might not reach."""
        tables = (module for module in self.modules() if isinstance(module, nn.Embedding))
        reached = (*self.blocks(), *tables, self.model.get_output_embeddings())
        others = {weight for module in reached for weight in module.parameters()}
        return [weight for weight in self.parameters() if weight not in others]

    def _arguments(self, inputs: ModelInputs) -> dict[str, Any]:
        """For a new sample."""
        for module in (self.model, self.model.base_model):
            if hasattr(module, "rope_deltas"):  # Qwen's and GLM's models remember the positions of the sample before
                module.rope_deltas = None
        dtype = self.model.get_input_embeddings().weight.dtype
        arguments = dict(inputs)
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.is_floating_point() and PIXELS.search(name):
                arguments[name] = value.to(dtype)
        return arguments

    def _probe(self, ids: Tensor, pack: PackInputs) -> Tensor:
        """[tokens, vocabulary]: the logits as they are trained on."""
        return self._probed_logits(ids, pack).float()


def _reach_vision_weights(
    block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A layer may have weights for the tokens of images only, such as experts. FSDP needs their gradient even so."""
    if not isinstance(block, FSDPModule) or not torch.is_grad_enabled():
        return args, kwargs
    weights = [weight for name, weight in block.named_parameters() if VISION.search(name)]
    if args:
        return (args[0] + _zero_from(weights, args[0]), *args[1:]), kwargs
    hidden = kwargs["hidden_states"]
    return args, kwargs | {"hidden_states": hidden + _zero_from(weights, hidden)}


def _zero_from(weights: Iterable[Tensor], like: Tensor) -> Tensor:
    """A zero that requires a gradient, and that gives each of these weights a gradient of zero."""
    zero = like.new_zeros((), requires_grad=True)
    return sum((weight.flatten()[:0].sum() for weight in weights if weight.requires_grad), zero)
