"""What a family says about its models, and the blueprint that follows from it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from transformers import PreTrainedConfig

from motley.models.blocks.shape import BlockShape
from motley.models.blueprint import Fill, Shape, Stored, constant, from_file, renamed
from motley.models.llm.decoder import Architecture, Decoder
from motley.models.llm.protocol import LanguageBlueprint
from motley.models.rotary import Rotary
from motley.models.source import Source, StoredTensor, with_experts_apart
from motley.schedule.packs import ATTENTION_PACE, Packing

HEAD = "lm_head.weight"
Names = tuple[tuple[str, str], ...]  # from the decoder's weight names to those in transformers' files, in order
LLAMA_NAMES: Names = (
    (r"^embed$", "embed_tokens.weight"),
    (r"\.attention\.norm\.", ".input_layernorm."),
    (r"\.attention\.([qkv])\.", r".self_attn.\1_proj."),
    (r"\.attention\.out\.", ".self_attn.o_proj."),
    (r"\.attention\.", ".self_attn."),
    (r"\.mlp\.norm\.", ".post_attention_layernorm."),
    (r"\.mlp\.(gate|up|down)\.", r".mlp.\1_proj."),
)


@dataclass(frozen=True)
class Family:
    layers: Callable[[PreTrainedConfig], Iterator[tuple[BlockShape, ...]]]  # yields each layer's blocks
    names: Names = LLAMA_NAMES  # `{}` stands for an expert's number
    body: str = "model."  # what the stored keys of all but the head begin with
    eps: str = "rms_norm_eps"  # the config's field for the norms' epsilon
    rotary: bool = True  # whether attention has rotary positions
    partial_rotary: bool = False  # whether the config's `partial_rotary_factor` counts
    zero_centred_norms: bool = False  # whether a norm's gain is `1 + weight`
    # For positions on three axes (time, row, column): the axis that each of so many rotary frequencies follows.
    rotary_axes: Callable[[PreTrainedConfig, int], list[int]] | None = None


def head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def heads(config: PreTrainedConfig) -> tuple[int, int, int]:
    """The first three fields of an `AttentionShape`."""
    return config.num_attention_heads, config.num_key_value_heads or config.num_attention_heads, head_dim(config)


def windows(config: PreTrainedConfig) -> Iterator[int | None]:
    """Each layer's sliding window, if it has one."""
    return (config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)


class DecoderBlueprint(LanguageBlueprint):
    def __init__(self, family: Family, source: Source, config: PreTrainedConfig, pretrained: bool) -> None:
        self.family = family
        self.source = source
        self.config = config
        self.from_files = pretrained
        self.width = config.hidden_size
        self.vocabulary = config.vocab_size
        self.depth = config.num_hidden_layers
        self.init_std = config.initializer_range
        self.body = family.body
        self.has_three_axes = family.rotary_axes is not None
        self.configured_dt_limit = list(getattr(config, "time_step_limit", None) or ())  # see `mamba2.pin_function`

        padding = None
        if (
            family.rotary and getattr(config, "pad_token_id", None) is not None
        ):  # only these families tell their embedding of it
            padding = config.pad_token_id % self.vocabulary
        self.architecture = Architecture(
            width=self.width,
            vocabulary=self.vocabulary,
            tied=self.tied(),
            norm_eps=getattr(config, family.eps),
            padding=padding,
            layers=tuple(family.layers(config)),
            zero_centred_norms=family.zero_centred_norms,
        )

    def blocks(self) -> list[BlockShape]:
        return self.architecture.blocks()

    def take_feature_sets(self, sets: int) -> None:
        self.architecture = replace(self.architecture, later_features=sets - 1)

    def width_before(self, layer: int) -> int:
        return self.width * (1 + max(self.architecture.later_features - layer, 0))

    def experts(self) -> int:
        return max(block.experts() for block in self.blocks())

    def routed_layers(self) -> list[int]:
        layers = enumerate(self.architecture.layers)
        return [number for number, blocks in layers if any(block.experts() for block in blocks)]

    def build(self, layers: range | None = None) -> Decoder:
        return Decoder(self.architecture, self._rotary(), layers or range(self.depth))

    def _rotary(self) -> Rotary | None:
        if not self.family.rotary:
            return None
        share = self.config.rope_parameters.get("partial_rotary_factor", 1.0) if self.family.partial_rotary else 1.0
        return Rotary(self.config, int(head_dim(self.config) * share), self.family.rotary_axes)

    def packing(self, micro_tokens: int) -> Packing:
        """Packs are balanced by cost, so they must know at which length attention costs as much as the rest."""
        spans = [span for block in self.blocks() if (span := block.attention())]
        attention_channels = max(sum(span.channels for span in spans), 1)
        layers_work = sum(block.work(self.width) / block.efficiency for block in self.blocks())
        head_work = self.width * self.vocabulary
        layers_parity = int(layers_work * ATTENTION_PACE / attention_channels)
        head_parity = int(head_work * ATTENTION_PACE / attention_channels)
        return Packing(micro_tokens, layers_parity, head_parity=head_parity)

    def _block_of(self, name: str) -> tuple[BlockShape, str] | None:
        """The block that a weight is in, and the weight's name within that block."""
        match name.split(".", 3):
            case ["layers", number, block_name, weight]:
                blocks = {block.name: block for block in self.architecture.layers[int(number)]}
                return blocks[block_name], weight
        return None

    def stored(self, name: str, shape: Shape) -> Stored:
        key = HEAD if name == "head" else self.body + renamed(name, self.family.names)
        if found := self._block_of(name):
            block, weight = found
            if (row := block.stored_row(weight)) is not None:
                return Stored(key, row, partial=True)
        return Stored(key, pieces=self.experts() if "{}" in key else 1)

    def fresh(self, name: str, shape: Shape, seed: int) -> Fill:
        if found := self._block_of(name):
            block, weight = found
            if fill := block.fresh(weight, seed):
                return fill
        if self.family.zero_centred_norms and name.endswith("norm.weight"):
            return constant(0.0)
        return super().fresh(name, shape, seed)

    def vocabulary_keys(self) -> set[str]:
        return {self.stored(name, ()).key for name in ("embed", "head")}

    def pretrained(self, name: str, shape: Shape) -> Fill | None:
        return from_file(self.source, self._tensors, self.stored(name, shape), shape) if self.from_files else None

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        """By the keys of a model saved alone, also where it lies inside a vision-language model."""
        body = with_experts_apart(self.source.under(renamed("embed", self.family.names)), self.width)
        heads = [(HEAD, tensor) for key, tensor in self.source.tensors.items() if key.endswith(HEAD)]
        return {self.body + key: tensor for key, tensor in body.items()} | dict(heads)
