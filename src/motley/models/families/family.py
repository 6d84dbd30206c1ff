"""What a family says about its models, and the blueprint that follows from it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedConfig

from motley.models.blocks import AttentionShape, BlockShape, MlpShape
from motley.models.blueprint import Fill, Shape, Stored, from_file, renamed
from motley.models.decoder import Architecture, Decoder
from motley.models.language import LanguageBlueprint
from motley.models.rotary import Rotary
from motley.models.source import Source, StoredTensor
from motley.schedule.packs import Packing

HEAD = "lm_head.weight"
LLAMA_NAMES = (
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
    layer: Callable[[PreTrainedConfig, int], tuple[BlockShape, ...]]  # the blocks of the layer with this number
    names: tuple[tuple[str, str], ...] = LLAMA_NAMES  # from the decoder's weight names to transformers', in order


def head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def heads(config: PreTrainedConfig) -> tuple[int, int, int]:
    """The first three fields of an `AttentionShape`."""
    return config.num_attention_heads, config.num_key_value_heads or config.num_attention_heads, head_dim(config)


def window_by_layer(config: PreTrainedConfig, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


class DecoderBlueprint(LanguageBlueprint):
    def __init__(self, family: Family, source: Source, config: PreTrainedConfig, pretrained: bool) -> None:
        self.family, self.source, self.config, self.from_files = family, source, config, pretrained
        self.width, self.vocabulary, self.depth = config.hidden_size, config.vocab_size, config.num_hidden_layers
        self.init_std = config.initializer_range
        padding = None if config.pad_token_id is None else config.pad_token_id % self.vocabulary
        layers = tuple(family.layer(config, number) for number in range(self.depth))
        tied, eps = config.tie_word_embeddings, config.rms_norm_eps
        self.architecture = Architecture(self.width, self.vocabulary, tied, eps, padding, layers)

    def build(self, layers: range | None = None) -> Decoder:
        return Decoder(self.architecture, Rotary(self.config, head_dim(self.config)), layers or range(self.depth))

    def packing(self, micro_tokens: int) -> Packing:
        blocks = [block for layer in self.architecture.layers for block in layer]
        attention = [block for block in blocks if isinstance(block, AttentionShape)]
        per_pair = sum(block.heads * block.head_dim for block in attention)  # multiply-adds, as the next two
        projections = sum(2 * (block.heads + block.kv_heads) * block.head_dim for block in attention)
        mlps = sum(3 * block.inner for block in blocks if isinstance(block, MlpShape))
        return Packing(micro_tokens, attention_parity=self.width * (projections + mlps) // per_pair)

    def stored(self, name: str, shape: Shape) -> Stored:
        return Stored(HEAD if name == "head" else self.body + renamed(name, self.family.names))

    def vocabulary_keys(self) -> set[str]:
        return {self.stored(name, ()).key for name in ("embed", "head")}

    def pretrained(self, name: str, shape: Shape) -> Fill | None:
        return from_file(self.source, self._tensors, self.stored(name, shape), shape) if self.from_files else None

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        """By the keys of a model saved alone, also where it lies inside a vision-language model."""
        body = self.source.under(renamed("embed", self.family.names))
        heads = [(HEAD, tensor) for key, tensor in self.source.tensors.items() if key.endswith(HEAD)]
        return {self.body + key: tensor for key, tensor in body.items()} | dict(heads)
