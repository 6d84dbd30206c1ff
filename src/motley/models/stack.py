"""The LLM or an encoder as a stack of layers with known blocks: what FLOPs and costs are counted from."""

from functools import cached_property

from torch import nn

from motley.models.blocks import AttentionShape, BlockShape, MlpShape
from motley.models.blueprint import Network
from motley.models.encoders.layered import LayeredBlueprint
from motley.models.families.family import DecoderBlueprint
from motley.models.part_spec import PartSpec

Blocks = tuple[BlockShape, ...]  # of one layer


class Stack:
    """Motley's decoder describes its blocks. Any other layer counts as a transformer's with as many weights."""

    def __init__(self, spec: PartSpec) -> None:
        self.spec = spec
        self.is_native = isinstance(spec.blueprint, DecoderBlueprint)
        self.width, self.layers = self._width_and_layers()
        spans = (block.attention() for layer in self.layers for block in layer)
        self.window = next((span.window for span in spans if span and span.window), None)

    @cached_property
    def skeleton(self) -> Network:
        """The whole network, on the meta device."""
        return self.spec.skeleton()

    @cached_property
    def stem_work(self) -> int:
        """Multiply-adds for a token of an encoder, outside its layers."""
        blueprint = self.spec.blueprint
        in_layers = {parameter for layer in self.skeleton.blocks() for parameter in layer.parameters()}
        work = 0
        for name, parameter in self.skeleton.named_parameters():
            is_matmul = parameter.dim() > 1 and "position" not in name
            if is_matmul and parameter not in in_layers and not blueprint.unused(blueprint.stable_name(name)):
                work += parameter.numel()
        return work

    def _width_and_layers(self) -> tuple[int, tuple[Blocks, ...]]:
        blueprint = self.spec.blueprint
        if isinstance(blueprint, DecoderBlueprint):
            return blueprint.width, blueprint.architecture.layers
        config = getattr(blueprint, "config", None)  # a user's encoder need not have one
        if config and not isinstance(blueprint, LayeredBlueprint):
            config = config.get_text_config()
        width = getattr(config, "hidden_size", None) or blueprint.width
        heads = getattr(config, "num_attention_heads", None) or 1
        roles = self.skeleton.roles()
        adapters = {weight for name, weight in self.skeleton.named_parameters() if roles[name].is_adapter}
        return width, tuple(_like_a_transformer(layer, width, heads, adapters) for layer in self.skeleton.blocks())


def _like_a_transformer(layer: nn.Module, width: int, heads: int, adapters: set[nn.Parameter]) -> Blocks:
    weights = sum(weight.numel() for weight in layer.parameters() if weight.dim() > 1 and weight not in adapters)
    attention = AttentionShape(heads, heads, width // heads)
    inner = (weights - attention.work(width)) // (2 * width)
    return attention, MlpShape(max(inner, 0), "gelu", gated=False)
