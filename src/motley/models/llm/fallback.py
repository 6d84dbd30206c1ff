"""Any other causal language model, run by transformers on padded batches."""

import copy
import re
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import count
from threading import Lock
from typing import Any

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

from motley import private_apis
from motley.errors import MotleyError
from motley.models.blueprint import Box, Fill, Shape, whole, without_weights
from motley.models.llm.inputs import PackInputs, with_features
from motley.models.llm.protocol import LanguageBlueprint, LanguageModel
from motley.models.rotary import BY_LENGTH
from motley.models.source import Source
from motley.models.vlms.stock import STOCK_TYPES
from motley.schedule.packs import Packing

_GLOBAL_RANDOMNESS = Lock()  # transformers initialises from torch's one generator
MEDIA_CONFIGS = ("vision_config", "audio_config", "vq_config", "audio_encoder_config")
MEDIA_WEIGHTS = re.compile(r"vision|visual|audio|image")
EXPERTS_FOR_A_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")  # as configs call it


def layers_of(model: PreTrainedModel, depth: int) -> nn.ModuleList:
    """The language model's repeated layers, wherever it keeps them. A tower may have as many."""
    modules = (module for name, module in model.named_modules() if not MEDIA_WEIGHTS.search(name))
    lists = (module for module in modules if isinstance(module, nn.ModuleList))
    return next((layers for layers in lists if len(layers) == depth), nn.ModuleList())


def with_prompt_embeddings(model: PreTrainedModel, embedded: Tensor) -> AbstractContextManager[Any]:
    """In here, the model finds `embedded` [batch, tokens, width] where it looks up the ids of its prompts.

    That is how features enter. `inputs_embeds` would not do: some models scale only what they look up themselves, and
    some feed every layer from the ids.
    """
    passes = count()

    def replace(_module: nn.Module, _ids: Any, looked_up: Tensor) -> Tensor:
        length = embedded.shape[1]
        is_later_pass = next(passes) > 0
        if looked_up.shape[1] < length + is_later_pass:  # generation has gone on to single tokens
            return looked_up
        beams = len(looked_up) // len(embedded)
        return torch.cat([embedded.repeat_interleave(beams, dim=0), looked_up[:, length:]], dim=1)

    return model.get_input_embeddings().register_forward_hook(replace)


class Fallback(LanguageModel):
    def __init__(self, model: PreTrainedModel, depth: int, top_k: int = 0) -> None:
        """`top_k` is the number of experts that a token goes to, if the model has any."""
        super().__init__()
        self.model, self.depth, self.top_k = model.eval(), depth, top_k  # no dropout
        self.balance = 0.0  # the factor of the balance loss
        self.balance_loss: Tensor | float = 0.0  # summed over the step's packs

    def blocks(self) -> list[nn.Module]:
        return list(layers_of(self.model, self.depth))

    def forward(self, inputs: Tensor, pack: PackInputs) -> Tensor:
        """The pack's loss. Without targets, `_probe`, which has to come through here for FSDP to gather the weights."""
        if pack.targets is None:
            return self._probe(inputs, pack)
        balancing = self.balance > 0 and pack.tokens is not None
        logits, router_logits = self._run(inputs, pack, pack.targets.rows, balancing)
        loss = F.cross_entropy(logits.float(), pack.targets.ids, reduction="sum") * pack.targets.scale
        if not balancing:
            return loss
        balance_loss = self._balance_loss(router_logits, pack)
        self.balance_loss = self.balance_loss + balance_loss.detach().double()
        return loss + (balance_loss - balance_loss.detach())  # it has a gradient, but is reported apart

    def _embedded(self, ids: Tensor, pack: PackInputs) -> Tensor:
        return with_features(self.model.get_input_embeddings()(ids), pack.features)

    def _run(
        self, ids: Tensor, pack: PackInputs, rows: Tensor, with_routers: bool = False
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The logits of these rows of the pack, and if asked for, each router's for the whole padded batch.

        The model's own head runs, with whatever scaling it has, but on the wanted rows only.
        """

        def padded(packed: Tensor) -> Tensor:
            """Causal models never see this padding."""
            return pad_sequence(list(packed.split(list(pack.documents.lengths))), batch_first=True)

        document = torch.bucketize(rows, pack.documents.starts[1:], right=True)
        wanted = document, pack.positions[rows]
        options = {"output_router_logits": with_routers} if self.top_k else {}
        bodies: list[Any] = []  # not every head passes the routers' logits on
        with (
            with_prompt_embeddings(self.model, padded(self._embedded(ids, pack))),
            self.model.get_decoder().register_forward_hook(lambda _, __, output: bodies.append(output)),
            self.model.get_output_embeddings().register_forward_pre_hook(lambda _, given: (given[0][wanted][None],)),
        ):
            logits = self.model(input_ids=padded(ids), use_cache=False, **options).logits[0]
        return logits, (getattr(bodies[-1], "router_logits", None) or ()) if with_routers and bodies else ()

    def _balance_loss(self, router_logits: Sequence[Tensor], pack: PackInputs) -> Tensor:
        """As `Router` works it out, for each sample apart. As in transformers' own, scores are the logits' softmax."""
        assert pack.tokens is not None
        real, in_step = pack.tokens
        starts = pack.documents.starts
        lengths = starts.diff()
        is_token = torch.arange(max(pack.documents.lengths), device=starts.device) < lengths[:, None]
        is_token = (is_token & (starts[1:] <= real)[:, None])[:, :, None]  # a filler has none
        total = torch.zeros((), device=starts.device)
        for layer in router_logits:
            logits = layer.float().reshape(*is_token.shape[:2], -1)  # [documents, tokens, experts]
            chosen = torch.zeros_like(logits).scatter(2, logits.topk(self.top_k).indices, 1.0)
            counts = (chosen * is_token).sum(dim=1)
            mean_probabilities = (logits.softmax(dim=2) * is_token).sum(dim=1) / lengths[:, None]
            total = total + (counts * mean_probabilities).sum() * logits.shape[2] / self.top_k
        return total * self.balance / in_step

    def _probe(self, ids: Tensor, pack: PackInputs) -> Tensor:
        """[2, tokens, vocabulary]: the logits as they are trained on, and the stock model's for each document alone."""
        everything = torch.arange(len(ids), device=ids.device)
        trained_on, router_logits = self._run(ids, pack, everything, self.balance > 0)
        if self.balance and not router_logits:
            raise MotleyError(
                f"llm.balance_loss: {type(self.model).__name__} does not give its routers' logits, so its experts "
                "cannot be kept in balance; set it to 0"
            )
        documents = ids.split(list(pack.documents.lengths))
        stock = [self.model(input_ids=document[None], use_cache=False).logits[0] for document in documents]
        return torch.stack([trained_on, torch.cat(stock)]).float()

    def logits(self, ids: Tensor, pack: PackInputs) -> Tensor:
        return self._run(ids, pack, torch.arange(len(ids), device=ids.device))[0]

    @torch.no_grad()
    def generate(self, ids: Tensor, pack: PackInputs, limit: int, stop: Collection[int]) -> list[list[int]]:
        answers, lengths = [], list(pack.documents.lengths)
        for prompt, embedded in zip(ids.split(lengths), self._embedded(ids, pack).split(lengths), strict=True):
            room = min(limit, (_longest(self.model.config) or limit + len(prompt)) - len(prompt))
            greedy = GenerationConfig(max_new_tokens=max(room, 1), eos_token_id=list(stop), pad_token_id=min(stop))
            mask = torch.ones_like(prompt[None])
            with with_prompt_embeddings(self.model, embedded[None]):
                tokens = self.model.generate(prompt[None], attention_mask=mask, generation_config=greedy)
            answers.append([token for token in tokens[0, len(prompt) :].tolist() if token not in stop])
        return answers


def _longest(config: PreTrainedConfig) -> int | None:
    positions = getattr(config, "max_position_embeddings", None) or 0  # some say -1 for no limit
    return positions if positions > 0 and not getattr(config, "rope_parameters", None) else None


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
    def __init__(self, source: Source, config: PreTrainedConfig, pretrained: bool) -> None:
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise source.error(f"is of type {config.model_type}, which is no causal language model")
        if getattr(config, "is_decoder", True) is False and "bert" in config.model_type:
            raise source.error(f"is a {config.model_type} encoder, which attends both ways; use a causal model")
        self.source, self.config, self.from_files = source, config, pretrained
        skeleton = self._skeleton()
        # For some multimodal models, transformers' causal class is the language model alone.
        self.config = config if type(skeleton.config) is type(config) else config.get_text_config()
        text = config.get_text_config()
        self.depth, self.longest = text.num_hidden_layers, _longest(text)
        self.vocabulary, self.width = skeleton.get_input_embeddings().weight.shape
        self.body = f"{skeleton.base_model_prefix}."
        self.top_k = _top_k(skeleton, text)
        self._tower_weights = _tower_weights(skeleton) if media_parts(self.config) else set()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("_loaded", "_pristine")}

    def _skeleton(self) -> PreTrainedModel:
        with without_weights():
            return AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=torch.float32)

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
        inside = self.source.config.model_type in STOCK_TYPES  # a vision-language model that Motley takes apart
        loader = AutoModelForImageTextToText if inside else AutoModelForCausalLM
        config = self.source.config if inside else self.config
        try:
            model, report = loader.from_pretrained(
                self.source.weights_folder, config=config, dtype="auto", use_safetensors=True, output_loading_info=True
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
                private_apis.initialise_as(model, module)
                return getattr(module.get_submodule(".".join(path)), leaf).detach()[box]

        return fill

    def _unset(self, name: str, shape: Shape, seed: int) -> Tensor:
        """What a weight holds if the model's initialisation passes it over."""
        return super().fresh(name, shape, seed)(whole(shape))

    @cached_property
    def _pristine(self) -> PreTrainedModel:
        return self._skeleton()
