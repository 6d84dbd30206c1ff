"""What a family says about its models, and the blueprint that follows from it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedConfig

from motley.models.blocks import PACES, AttentionShape, BlockShape, MambaShape, MoeShape
from motley.models.blueprint import Fill, Shape, Stored, from_file, renamed
from motley.models.llm.decoder import Architecture, Decoder
from motley.models.llm.protocol import LanguageBlueprint
from motley.models.rotary import Rotary
from motley.models.source import Source, StoredTensor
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
    layers: Callable[[PreTrainedConfig], Iterator[tuple[BlockShape, ...]]]  # the blocks of each
    names: Names = LLAMA_NAMES  # `{}` stands for an expert's number
    body: str = "model."
    eps: str = "rms_norm_eps"  # the config's field
    rotary: bool = True


def head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def heads(config: PreTrainedConfig) -> tuple[int, int, int]:
    """The first three fields of an `AttentionShape`."""
    return config.num_attention_heads, config.num_key_value_heads or config.num_attention_heads, head_dim(config)


def windows(config: PreTrainedConfig) -> Iterator[int | None]:
    return (config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)


class DecoderBlueprint(LanguageBlueprint):
    def __init__(self, family: Family, source: Source, config: PreTrainedConfig, pretrained: bool) -> None:
        self.family, self.source, self.config, self.from_files = family, source, config, pretrained
        self.width, self.vocabulary, self.depth = config.hidden_size, config.vocab_size, config.num_hidden_layers
        self._configured_limit = list(getattr(config, "time_step_limit", None) or ())
        self.init_std, self.body = config.initializer_range, family.body
        # Only the attention-only families tell their embedding of a padding token.
        padding = config.pad_token_id % self.vocabulary if family.rotary and config.pad_token_id is not None else None
        tied, eps = config.tie_word_embeddings, getattr(config, family.eps)
        self.architecture = Architecture(self.width, self.vocabulary, tied, eps, padding, tuple(family.layers(config)))

    def blocks(self) -> list[BlockShape]:
        return [block for layer in self.architecture.layers for block in layer]

    def mamba_function(self) -> dict[str, Any] | None:
        """What versions of transformers disagree on in a Mamba block, with the config's values that it follows from."""
        shape = next((block for block in self.blocks() if isinstance(block, MambaShape)), None)
        if shape is None:
            return None
        given = repr((shape.inner, shape.groups, shape.dt_start[0], self._configured_limit))
        return {"given": given, "dt_limit": list(map(str, shape.dt_limit)), "norm_width": shape.norm_width}

    def pin_mamba_function(self, pinned: Mapping[str, Any]) -> None:
        """Computes what a run began with, unless the config has been edited since."""
        installed = self.mamba_function()
        if installed is None or installed == pinned or installed["given"] != pinned["given"]:
            return
        least, most = map(float, pinned["dt_limit"])
        changes = {"dt_limit": (least, most), "norm_width": pinned["norm_width"]}
        layers = tuple(
            tuple(replace(block, **changes) if isinstance(block, MambaShape) else block for block in layer)
            for layer in self.architecture.layers
        )
        self.architecture = replace(self.architecture, layers=layers)
        self.differs_from_transformers = True
        if installed["dt_limit"] != pinned["dt_limit"]:
            self.config.time_step_limit = [least, most]  # for an export, where the installed version heeds it

    def experts(self) -> int:
        return next((block.router.experts for block in self.blocks() if isinstance(block, MoeShape)), 0)

    def routed_layers(self) -> list[int]:
        layers = enumerate(self.architecture.layers)
        return [number for number, blocks in layers if any(isinstance(block, MoeShape) for block in blocks)]

    def build(self, layers: range | None = None) -> Decoder:
        rotary = Rotary(self.config, head_dim(self.config)) if self.family.rotary else None
        return Decoder(self.architecture, rotary, layers or range(self.depth))

    def packing(self, micro_tokens: int) -> Packing:
        per_pair = sum(block.heads * block.head_dim for block in self.blocks() if isinstance(block, AttentionShape))
        in_layers = sum(block.work(self.width) / PACES[type(block)] for block in self.blocks())
        in_head = self.width * self.vocabulary
        layers, head = (int(work * ATTENTION_PACE / max(per_pair, 1)) for work in (in_layers, in_head))
        return Packing(micro_tokens, layers, head_parity=head)

    def _mamba(self, name: str) -> tuple[MambaShape, str] | None:
        """The Mamba block that a weight is in, and its piece of that block."""
        match name.split("."):
            case ["layers", number, "mamba", piece, *_]:
                return next(b for b in self.architecture.layers[int(number)] if isinstance(b, MambaShape)), piece
        return None

    def stored(self, name: str, shape: Shape) -> Stored:
        key = HEAD if name == "head" else self.body + renamed(name, self.family.names)
        if (found := self._mamba(name)) and found[1] in found[0].first_rows():
            return Stored(key, found[0].first_rows()[found[1]], partial=True)
        return Stored(key, pieces=self.experts() if "{}" in key else 1)

    def fresh(self, name: str, shape: Shape, seed: int) -> Fill:
        found = self._mamba(name)
        return (found and found[0].fresh(found[1], seed)) or super().fresh(name, shape, seed)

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
