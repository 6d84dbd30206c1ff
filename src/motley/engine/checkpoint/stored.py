"""A checkpoint's weights by name and box, without building a model."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from motley.engine.checkpoint.format import Checkpoint
from motley.engine.checkpoint.pieces import Pieces
from motley.errors import MotleyError
from motley.models.assembly import Assembly, PartSpec
from motley.models.blueprint import Box, Fill, Shape
from motley.models.linear import ADAPTERS, Linear
from motley.recipe import Lora


class StoredPart:
    def __init__(self, spec: PartSpec, weights: Pieces, lora: Lora | None = None) -> None:
        """`lora` is what the checkpoint's adapters were trained with, if that is not the part's own."""
        self.spec, self.weights, self.lora = spec, weights, lora or spec.lora
        network, stable = spec.skeleton(), spec.blueprint.stable_name
        self.shapes = {stable(name): tuple(tensor.shape) for name, tensor in network.named_weights()}
        self._states = {stable(name): buffer for name, buffer in network.states().items()}
        self._transposed = {
            stable(f"{name}.weight")
            for name, module in network.named_modules()
            if isinstance(module, Conv1D) or (isinstance(module, Linear) and module.transposed)
        }

    def saved(self, name: str) -> Fill | None:
        return self.weights.fill(f"{self.spec.name}.{name}")

    def adapters(self, name: str) -> list[Fill]:
        """A and B, if the checkpoint has them for this weight."""
        names = (name.removesuffix("weight") + adapter for adapter in ADAPTERS if name.endswith(".weight"))
        return list(filter(None, map(self.saved, names)))

    def merged(self, name: str) -> Fill:
        """In fp32, from the checkpoint or else as the recipe starts it, with the checkpoint's adapter added."""
        own = self._states[name].__getitem__ if name in self._states else None
        base, adapters = self.saved(name) or own or self.spec.initial(name, self.shapes[name])[0], self.adapters(name)

        def fill(box: Box) -> Tensor:
            value = base(box)
            value = value.float() if value.is_floating_point() else value
            if not adapters or not self.lora:
                return value
            (a, b), ranks, turned = adapters, slice(0, self.lora.rank), name in self._transposed
            outputs, inputs = box[::-1] if turned else box
            change = self.lora.alpha / self.lora.rank * b((outputs, ranks)) @ a((ranks, inputs))
            return value + (change.T if turned else change)

        return fill


def model_shapes(assembly: Assembly) -> dict[str, Shape]:
    parts = (StoredPart(spec, Pieces(())) for spec in assembly.parts().values())
    return {f"{part.spec.name}.{name}": shape for part in parts for name, shape in part.shapes.items()}


def check_fit(checkpoint: Checkpoint, assembly: Assembly, key: str, adapters: bool = True) -> list[str]:
    """Refuse a weight of another shape than the model's. Returns those that the model has no place for."""
    wanted, stored = model_shapes(assembly), checkpoint.weights.shapes()
    stored = {name: shape for name, shape in stored.items() if adapters or not name.endswith(ADAPTERS)}
    for name, shape in stored.items():
        if wanted.get(name, shape) != shape:
            raise MotleyError(
                f"{key}: {checkpoint.folder} has {name} of shape {list(shape)}, but this model's is "
                f"{list(wanted[name])}; give the module the sizes that it was trained with"
            )
    return [name for name in stored if name not in wanted]
