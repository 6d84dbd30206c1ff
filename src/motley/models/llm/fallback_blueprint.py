"""The blueprint of a causal language model that transformers runs: its sizes, its weights and their first values."""

import copy
import re
from functools import cached_property
from threading import Lock
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from motley import private_apis
from motley.models.blueprint import Box, Fill, Shape, whole
from motley.models.conversions import Conversions, skeleton
from motley.models.llm.fallback import MEDIA_WEIGHTS, Fallback, learned_positions
from motley.models.llm.fallback_weights import FallbackWeights
from motley.models.llm.protocol import LanguageBlueprint
from motley.models.rotary import BY_LENGTH
from motley.models.source import Source
from motley.schedule.packs import Packing

_GLOBAL_RANDOMNESS = Lock()  # transformers initialises from torch's one generator
MEDIA_CONFIGS = ("vision_config", "audio_config", "vq_config", "audio_encoder_config")
EXPERTS_FOR_A_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")  # as configs call it


def media_parts(config: PreTrainedConfig) -> list[str]:
    """The configs of the towers that a multimodal model has beside its language model."""
    return [name for name in MEDIA_CONFIGS if getattr(config, name, None) is not None]


def _top_k(model: PreTrainedModel, text: PreTrainedConfig) -> int:
    """0 for a model without experts. Its config may name a number nevertheless."""
    if not any(re.search(r"expert|router|moe", name) for name, _ in model.named_parameters()):
        return 0
    configs = text, getattr(text, "ffn_config", None)
    counts = (getattr(config, name, None) for config in configs for name in EXPERTS_FOR_A_TOKEN)
    return next((number for number in counts if isinstance(number, int)), 0)


def _tower_weights(model: PreTrainedModel) -> set[str]:
    """Of a multimodal model, the weights that text never reaches."""
    language = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return {name for name, weight in model.named_parameters() if weight not in language or MEDIA_WEIGHTS.search(name)}


class FallbackBlueprint(LanguageBlueprint):
    auto_class: ClassVar[Any] = AutoModelForCausalLM

    def __init__(self, source: Source, config: PreTrainedConfig, pretrained: bool, in_vlm: bool = False) -> None:
        self.source = source
        self.config = config
        self.from_files = pretrained
        self.in_vlm = in_vlm
        self._check_kind()
        model = self._pristine
        # For some multimodal models, transformers' causal class is the language model alone.
        self.config = config if type(model.config) is type(config) else config.get_text_config()
        text = config.get_text_config()
        self.depth = text.num_hidden_layers
        self.longest = learned_positions(text)
        self.vocabulary, self.width = model.get_input_embeddings().weight.shape
        self.body = f"{model.base_model_prefix}."
        self.top_k = _top_k(model, text)
        self._tower_weights = _tower_weights(model) if media_parts(self.config) else set()

    def _check_kind(self) -> None:
        config = self.config
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise self.source.error(f"is of type {config.model_type}, which is no causal language model")
        if getattr(config, "is_decoder", True) is False and "bert" in config.model_type:
            raise self.source.error(f"is a {config.model_type} encoder, which attends both ways; use a causal model")

    def __getstate__(self) -> dict[str, object]:
        """Ranks get the blueprint without the models that it has built."""
        return {name: value for name, value in vars(self).items() if name not in ("_files", "_pristine")}

    def _skeleton(self) -> PreTrainedModel:
        return skeleton(self.auto_class, self.config)

    def build(self, layers: range | None = None) -> Fallback:
        return Fallback(self._skeleton(), self.depth, self.top_k)

    def packing(self, micro_tokens: int) -> Packing:
        """A sample that changes the rotary frequencies has a pack to itself, or it would change its neighbours'."""
        switch = self.rotary_switch()
        return Packing(micro_tokens if switch is None else min(micro_tokens, 2 * switch), padded=True)

    def rotary_switch(self) -> int | None:
        """The length beyond which the rotary frequencies depend on the length, if there is one."""
        text = self.config.get_text_config()
        rope = getattr(text, "rope_parameters", None) or {}
        if rope.get("rope_type") not in BY_LENGTH:
            return None
        return rope.get("original_max_position_embeddings") or text.max_position_embeddings

    def has_experts(self) -> bool:
        return self.top_k > 0

    def unused(self, name: str) -> bool:
        return name in self._tower_weights

    def stable_name(self, name: str) -> str:
        return name.removeprefix("model.")

    def vocabulary_keys(self) -> set[str]:
        model = self._skeleton()
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        by_token = {weight for end in ends for weight in end.parameters()}
        return {name for name, weight in model.named_parameters() if weight in by_token}

    def pretrained(self, name: str, shape: Shape) -> Fill | None:
        return self.from_weight_files(name) if self.from_files else None

    def from_weight_files(self, name: str) -> Fill | None:
        if not self.source.tensors:
            raise self.source.error("has no weights")
        weights, body = self._files
        return weights.fill(body + name.removeprefix(self.body) if name.startswith(self.body) else name)

    @cached_property
    def _files(self) -> tuple[FallbackWeights, str]:
        """The weights of the model that the files hold, and what stands for `body` in their names."""
        if not self.in_vlm:
            return FallbackWeights(self.source, self._pristine), self.body
        whole_model = skeleton(AutoModelForImageTextToText, self.source.config)
        return FallbackWeights(self.source, whole_model), Conversions(whole_model).decoder_prefix()

    def fresh(self, name: str, shape: Shape, seed: int) -> Fill:
        """The model's own initialisation, run on just the layer (or lone module) that holds the weight."""
        layer = re.match(r".*?\.\d+(?=\.)", name)
        holder_name = layer[0] if layer else name.rpartition(".")[0]
        owner_name, _, attribute = name.removeprefix(holder_name).strip(".").rpartition(".")

        def fill(box: Box) -> Tensor:
            with _GLOBAL_RANDOMNESS, torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.default_generator.manual_seed(seed)
                model = self._pristine
                holder = copy.deepcopy(model.get_submodule(holder_name))
                owner = holder.get_submodule(owner_name)
                setattr(owner, attribute, nn.Parameter(self._unset(name, shape, seed)))
                private_apis.initialise_as(model, holder)
                return getattr(owner, attribute).detach()[box]

        return fill

    def _unset(self, name: str, shape: Shape, seed: int) -> Tensor:
        """What a weight holds if the model's initialisation passes it over."""
        return super().fresh(name, shape, seed)(whole(shape))

    @cached_property
    def _pristine(self) -> PreTrainedModel:
        return self._skeleton()
