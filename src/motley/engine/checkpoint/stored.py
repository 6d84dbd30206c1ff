"""A checkpoint's weights by name and box, without building a model."""

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from motley.engine.checkpoint.format import Checkpoint
from motley.engine.checkpoint.pieces import Pieces, TensorReader
from motley.errors import MotleyError
from motley.models.assembly import Assembly
from motley.models.blueprint import Box, Fill, Shape, whole
from motley.models.linear import ADAPTERS, Linear, adapter_names
from motley.models.lora import routed_experts, with_adapter, with_expert_adapters
from motley.models.part_spec import PartSpec
from motley.recipe import Lora


class StoredPart:
    """One part's weights as a checkpoint has them. Names are the blueprint's stable ones, without the part's name."""

    def __init__(self, spec: PartSpec, weights: TensorReader, lora: Lora | None = None) -> None:
        """`lora` is what the checkpoint's adapters were trained with, if that is not the part's own."""
        self.spec = spec
        self.weights = weights
        self.lora = lora or spec.lora
        network = spec.skeleton()
        stable_name = spec.blueprint.stable_name
        self.shapes = {stable_name(name): tuple(tensor.shape) for name, tensor in network.named_weights()}
        self._buffers = {stable_name(name): buffer for name, buffer in network.states().items()}
        self._transposed = {  # the weights that lie as [inputs, outputs]
            stable_name(f"{name}.weight")
            for name, module in network.named_modules()
            if isinstance(module, Conv1D) or (isinstance(module, Linear) and module.transposed)
        }
        self.expert_counts = {  # of the weights that are routed experts', stacked by rows
            stable_name(f"{path}.{name}"): experts.count
            for path, experts in routed_experts(network).items()
            for name in experts.weight_names
        }

    def base_names(self) -> list[str]:
        """Of all its weights but LoRA's."""
        return [name for name in self.shapes if name not in self.spec.adapter_names]

    def has_changed(self, name: str) -> bool:
        """Whether the checkpoint holds the weight with other values than the recipe starts it with."""
        saved = self.saved(name)
        if saved is None:
            return False
        box = whole(self.shapes[name])
        return not torch.equal(saved(box).float(), self._initial(name)(box).float())

    def saved(self, name: str) -> Fill | None:
        """A reader of the weight as it is stored, or None if the checkpoint lacks it."""
        return self.weights.fill(f"{self.spec.name}.{name}")

    def adapters(self, name: str) -> list[Fill]:
        """Readers of LoRA's A and B for this weight, if the checkpoint has them."""
        fills = [self.saved(adapter) for adapter in adapter_names(name)]
        return [fill for fill in fills if fill]

    def merged(self, name: str) -> Fill:
        """A reader of the weight in fp32, with the checkpoint's adapter added if it has one. Integers stay integers."""
        base = self.saved(name) or self._initial(name)
        adapters = self.adapters(name)
        transposed = name in self._transposed
        buffer = self._buffers.get(name)
        dtype = torch.float32 if buffer is None or buffer.is_floating_point() else buffer.dtype

        def fill(box: Box) -> Tensor:
            value = base(box).to(dtype)
            if not adapters or not self.lora:
                return value
            read_a, read_b = adapters
            if experts := self.expert_counts.get(name):
                return with_expert_adapters(value, box, read_a, read_b, self.lora, self.shapes[name][0] // experts)
            outputs, inputs = reversed(box) if transposed else box
            ranks = slice(0, self.lora.rank)
            scale = self.lora.alpha / self.lora.rank
            return with_adapter(value, read_a((ranks, inputs)), read_b((outputs, ranks)), scale, transposed)

        return fill

    def _initial(self, name: str) -> Fill:
        """The weight as the recipe starts it."""
        if name in self._buffers:
            return self.spec.blueprint.pretrained(name, self.shapes[name]) or self._buffers[name].__getitem__
        initial, _ = self.spec.initial(name, self.shapes[name])
        return initial


def model_shapes(assembly: Assembly) -> dict[str, Shape]:
    """The shape of each of the model's weights, under the name that a checkpoint gives it."""
    shapes = {}
    for spec in assembly.parts().values():
        for name, shape in StoredPart(spec, Pieces.of(())).shapes.items():
            shapes[f"{spec.name}.{name}"] = shape
    return shapes


def check_fit(checkpoint: Checkpoint, assembly: Assembly, key: str, adapters: bool = True) -> list[str]:
    """Refuses a stored weight of another shape than the model's. Returns those that the model has no place for.

    The message begins with `key`. Without `adapters`, LoRA's weights are passed over.
    """
    expected = model_shapes(assembly)
    unexpected = []
    for name, shape in checkpoint.weights.shapes().items():
        if not adapters and name.endswith(ADAPTERS):
            continue
        if name not in expected:
            unexpected.append(name)
        elif expected[name] != shape:
            raise MotleyError(
                f"{key}: {checkpoint.folder} has {name} of shape {list(shape)}, but this model's is "
                f"{list(expected[name])}; give the module the sizes that it was trained with"
            )
    return unexpected
