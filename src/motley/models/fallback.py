"""Any other causal language model, run by transformers on padded batches."""

import copy
import re
from collections.abc import Collection
from functools import cached_property
from threading import Lock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from motley.errors import MotleyError
from motley.models.blueprint import Box, Fill, Shape, whole, without_weights
from motley.models.inputs import PackInputs, with_features
from motley.models.language import LanguageBlueprint, LanguageModel
from motley.models.source import Source
from motley.schedule.packs import Packing

_GLOBAL_RANDOMNESS = Lock()  # transformers initialises from torch's one generator


def layers_of(model: nn.Module, depth: int) -> nn.ModuleList:
    """A transformers model's repeated layers, wherever it keeps them."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return next((layers for layers in lists if len(layers) == depth), nn.ModuleList())


class Fallback(LanguageModel):
    def __init__(self, model: PreTrainedModel, depth: int) -> None:
        super().__init__()
        self.model, self.depth = model.eval(), depth  # no dropout

    def blocks(self) -> list[nn.Module]:
        return list(layers_of(self.model, self.depth))

    def _documents(self, ids: Tensor, pack: PackInputs) -> list[Tensor]:
        embedded = with_features(self.model.get_input_embeddings()(ids), pack.features)
        return list(embedded.split(list(pack.documents.lengths)))

    def _logits(self, ids: Tensor, pack: PackInputs, rows: Tensor) -> Tensor:
        """The model's own head runs, with whatever scaling it has, but on the wanted rows only."""
        document = torch.bucketize(rows, pack.documents.starts[1:], right=True)
        wanted = document, pack.positions[rows]
        batch = pad_sequence(self._documents(ids, pack), batch_first=True)  # causal models never see this padding
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: (inputs[0][wanted][None],)):
            return self.model(inputs_embeds=batch, use_cache=False).logits[0]

    def forward(self, inputs: Tensor, pack: PackInputs) -> Tensor:
        assert pack.targets is not None
        logits = self._logits(inputs, pack, pack.targets.rows).float()
        return F.cross_entropy(logits, pack.targets.ids, reduction="sum") * pack.targets.scale

    def logits(self, ids: Tensor, pack: PackInputs) -> Tensor:
        return self._logits(ids, pack, torch.arange(len(ids), device=ids.device))

    @torch.no_grad()
    def generate(self, ids: Tensor, pack: PackInputs, limit: int, stop: Collection[int]) -> list[list[int]]:
        answers = []
        for prompt in self._documents(ids, pack):
            mask = prompt.new_ones((1, len(prompt)), dtype=torch.long)
            room = min(limit, (_longest(self.model.config) or limit + len(prompt)) - len(prompt))
            greedy = GenerationConfig(max_new_tokens=max(room, 1), eos_token_id=list(stop), pad_token_id=min(stop))
            tokens = self.model.generate(inputs_embeds=prompt[None], attention_mask=mask, generation_config=greedy)
            answers.append([token for token in tokens[0].tolist() if token not in stop])
        return answers


def _longest(config: PreTrainedConfig) -> int | None:
    return None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)


class FallbackBlueprint(LanguageBlueprint):
    def __init__(self, source: Source, config: PreTrainedConfig, pretrained: bool) -> None:
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise source.error(f"is of type {config.model_type}, which is no causal language model")
        if getattr(config, "is_decoder", True) is False and "bert" in config.model_type:
            raise source.error(f"is a {config.model_type} encoder, which attends both ways; use a causal model")
        self.source, self.config, self.from_files = source, config, pretrained
        text = config.get_text_config()
        self.depth, self.longest = text.num_hidden_layers, _longest(text)
        skeleton = self._skeleton()
        self.vocabulary, self.width = skeleton.get_input_embeddings().weight.shape
        self.body = f"{skeleton.base_model_prefix}."

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("_loaded", "_pristine")}

    def _skeleton(self) -> PreTrainedModel:
        with without_weights():
            return AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=torch.float32)

    def build(self, layers: range | None = None) -> Fallback:
        return Fallback(self._skeleton(), self.depth)

    def packing(self, micro_tokens: int) -> Packing:
        return Packing(micro_tokens, padded=True)

    def stable_name(self, name: str) -> str:
        return name.removeprefix("model.")

    def vocabulary_keys(self) -> set[str]:
        model = self._skeleton()
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        by_token = {weight for end in ends for weight in end.parameters()}
        return {name for name, weight in model.named_parameters() if weight in by_token}

    def pretrained(self, name: str, shape: Shape) -> Fill | None:
        if not self.from_files:
            return None
        if not self.source.tensors:
            raise self.source.error("has no weights")
        return lambda box: self._weight(name)[box]

    def _weight(self, name: str) -> Tensor:
        with _GLOBAL_RANDOMNESS:
            if name not in self._loaded:
                raise self.source.error(f"lacks the weight {name}")
            return self._loaded[name]

    @cached_property
    def _loaded(self) -> dict[str, Tensor]:
        """transformers knows the model's stored names. In their own dtype, the tensors stay mapped from the files."""
        inside = self.source.config.model_type != self.config.model_type  # a vision-language model
        loader = AutoModelForImageTextToText if inside else AutoModelForCausalLM
        settings = {} if inside else {"config": self.config}
        try:
            model, report = loader.from_pretrained(
                self.source.folder, dtype="auto", use_safetensors=True, output_loading_info=True, **settings
            )
        except RuntimeError as error:
            raise MotleyError(f"{self.source.key}.config: does not fit the weights of {self.source.name}") from error
        weights = {key: value for key, value in model.state_dict().items() if key not in report["missing_keys"]}
        if inside:
            return {key.replace("model.language_model.", self.body): value for key, value in weights.items()}
        return weights

    def fresh(self, name: str, shape: Shape, seed: int) -> Fill:
        """The model's own initialisation, run on just the layer (or lone module) that holds the weight."""
        match = re.match(r".*?\.\d+(?=\.)", name)
        holder = match[0] if match else name.rpartition(".")[0]

        def fill(box: Box) -> Tensor:
            with _GLOBAL_RANDOMNESS, torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.default_generator.manual_seed(seed)
                model = self._pristine
                module = copy.deepcopy(model.get_submodule(holder))
                *path, leaf = name.removeprefix(holder).strip(".").split(".")
                setattr(module.get_submodule(".".join(path)), leaf, nn.Parameter(self._unset(name, shape, seed)))
                module.apply(model._init_weights)
                return getattr(module.get_submodule(".".join(path)), leaf).detach()[box]

        return fill

    def _unset(self, name: str, shape: Shape, seed: int) -> Tensor:
        """What a weight holds if the model's initialisation passes it over."""
        return super().fresh(name, shape, seed)(whole(shape))

    @cached_property
    def _pristine(self) -> PreTrainedModel:
        return self._skeleton()
