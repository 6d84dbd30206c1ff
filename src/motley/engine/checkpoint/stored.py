"""A checkpoint's weights by name and box, without building a model."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from motley.engine.checkpoint.format import Checkpoint
from motley.engine.checkpoint.pieces import Pieces
from motley.errors import MotleyError
from motley.models.assembly import Assembly
from motley.models.blueprint import Box, Fill, Shape
from motley.models.linear import ADAPTERS, Linear
from motley.models.part_spec import PartSpec
from motley.recipe import Lora


class StoredPart:
    """One part's weights as a checkpoint has them. Names are the blueprint's stable ones, without the part's name."""

    def __init__(self, spec: PartSpec, weights: Pieces, lora: Lora | None = None) -> None:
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

    def saved(self, name: str) -> Fill | None:
        """A reader of the weight as it is stored, or None if the checkpoint lacks it."""
        return self.weights.fill(f"{self.spec.name}.{name}")

    def adapters(self, name: str) -> list[Fill]:
        """Readers of LoRA's A and B for this weight, if the checkpoint has them."""
        if not name.endswith(".weight"):
            return []
        fills = [self.saved(name.removesuffix("weight") + adapter) for adapter in ADAPTERS]
        return [fill for fill in fills if fill]

    def merged(self, name: str) -> Fill:
        """A reader of the weight in fp32, with the checkpoint's adapter added if it has one."""
        base = self._without_adapter(name)
        adapters = self.adapters(name)
        transposed = name in self._transposed

        def fill(box: Box) -> Tensor:
            value = base(box)
            if value.is_floating_point():
                value = value.float()
            if not adapters or not self.lora:
                return value
            if transposed:
                inputs, outputs = box
                return value + _lora_delta(adapters, self.lora, outputs, inputs).T
            outputs, inputs = box
            return value + _lora_delta(adapters, self.lora, outputs, inputs)

        return fill

    def _without_adapter(self, name: str) -> Fill:
        """The weight from the checkpoint, or else as the recipe starts it."""
        if saved := self.saved(name):
            return saved
        if name in self._buffers:
            return lambda box: self._buffers[name][box]
        initial, _ = self.spec.initial(name, self.shapes[name])
        return initial


def _lora_delta(adapters: list[Fill], lora: Lora, outputs: slice, inputs: slice) -> Tensor:
    """These rows and columns of `alpha / rank × B @ A`."""
    read_a, read_b = adapters
    ranks = slice(0, lora.rank)
    return lora.alpha / lora.rank * read_b((outputs, ranks)) @ read_a((ranks, inputs))


def model_shapes(assembly: Assembly) -> dict[str, Shape]:
    """The shape of each of the model's weights, under the name that a checkpoint gives it."""
    shapes = {}
    for spec in assembly.parts().values():
        for name, shape in StoredPart(spec, Pieces(())).shapes.items():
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
