"""The three networks of a vision-language model that transformers runs. One forward pass goes through them all.

Each is a part of its own, with its own learning rate, LoRA and recomputation. Only the language model is sharded. The
tower and the connector have no collective in their passes, so a rank without images can simply leave them out.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from motley.models.blueprint import Network
from motley.models.connectors.connector import Connector
from motley.models.llm.fallback import Fallback, layers_of
from motley.models.llm.inputs import ModelInputs, PackInputs
from motley.models.llm.sampling import Sampler
from motley.models.vlms.fallback.parts import layer_lists, lend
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
    def generate(
        self, ids: Tensor, pack: PackInputs, limit: int, stop: Collection[int], sampler: Sampler | None = None
    ) -> list[list[int]]:
        return [
            self._continuation(self._arguments(inputs), limit, stop, sampler and sampler.of_prompt(number))
            for number, inputs in enumerate(pack.model_inputs)
        ]

    def _call_model(self, ids: Tensor, pack: PackInputs, options: dict[str, Any]) -> Tensor:
        (inputs,) = pack.model_inputs
        with self.model.get_input_embeddings().register_forward_hook(self._with_gradient):
            return self.model(**self._arguments(inputs), use_cache=False, **options).logits

    def _with_gradient(self, _embedding: nn.Module, _ids: Any, embedded: Tensor) -> Tensor:
        """Every sample has a backward pass through all layers, with images or without, as FSDP's ranks must."""
        return embedded + embedded.new_zeros((), requires_grad=torch.is_grad_enabled())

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
