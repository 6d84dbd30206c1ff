"""A layer: the blocks that are compiled, recomputed and gathered as one."""

from collections.abc import Iterator

from torch import Tensor, nn

from motley.errors import MotleyError
from motley.models.blocks.common import Context
from motley.models.blocks.shape import BlockShape


class Layer(nn.Module):
    def __init__(self, shapes: tuple[BlockShape, ...], width: int, eps: float) -> None:
        super().__init__()
        self.shapes = shapes
        for shape in shapes:
            if hasattr(self, shape.name):
                raise MotleyError(f"llm.model: a layer cannot have a block named {shape.name}, as that name is taken")
            self.add_module(shape.name, shape.build(width, eps))
        self._has_experts = tuple(shape.experts() > 0 for shape in shapes)

    def blocks(self) -> Iterator[tuple[BlockShape, nn.Module]]:
        return zip(self.shapes, self.children(), strict=True)

    def lora_target(self, path: str) -> str:
        """Of the block that holds the linear layer at this path."""
        block_name, _, _ = path.partition(".")
        return next(shape.lora_target() for shape in self.shapes if shape.name == block_name)

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        """The result, and the router's load. That is returned and not kept, so recomputation cannot count it twice."""
        load = None
        last = len(self._has_experts) - 1
        for number, block in enumerate(self.children()):
            if number == last and context.wanted_rows is not None:
                hidden = hidden.index_select(0, context.wanted_rows)
            if self._has_experts[number]:
                hidden, load = block(hidden, context)
            else:
                hidden = block(hidden, context)
        return hidden, load
