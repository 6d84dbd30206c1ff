"""A recipe's whole model, described: every part's blueprint and how it trains. No weight is read here."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from motley.errors import MotleyError
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.encoders.vision import VisionBlueprint
from motley.models.families import language_blueprint, mamba2
from motley.models.families.family import DecoderBlueprint
from motley.models.llm.fallback_blueprint import FallbackBlueprint, media_parts
from motley.models.llm.protocol import LanguageBlueprint
from motley.models.lora import routed_experts
from motley.models.part_spec import PartSpec
from motley.models.quantization import check_quantizable
from motley.models.source import Source, StoredTensor, edited
from motley.models.tower import Tower
from motley.models.tower_choice import check_stays_whole, encoder_settings, tower_of
from motley.models.vlms import MOTLEY_TYPE, vlm_family
from motley.models.vlms.fallback.blueprints import (
    FallbackVlmBlueprint,
    InlineConnectorBlueprint,
    InlineEncoderBlueprint,
)
from motley.models.vlms.fallback.rules import (
    edited_config,
    is_other_vlm,
    keeps_tower_as_causal_lm,
    own_tower_settings,
    usable_processor,
    without_absent_parts,
)
from motley.models.weight_formats import Fp8Format, Nf4Format, WeightFormat
from motley.recipe import Recipe
from motley.recipe.auto import encoder_keys
from motley.recipe.schema import LLM, key_of
from motley.schedule.packs import Packing

# Unless the recipe says otherwise, routers are kept in balance with these, and only where they train.
BALANCE_LOSS = 1e-4
ROUTER_BIAS_RATE = 1e-3


@dataclass(frozen=True)
class Pinned:
    """What a run has kept of its models. It takes the place of their own files, or of transformers' defaults."""

    folders: Mapping[str, Path] = field(default_factory=dict)  # by module: copies of its config, tokenizer, processor
    mamba: Mapping[str, Any] | None = None  # see `mamba2.version_dependent_function`
    day: date = field(default_factory=date.today)  # for a chat template that writes the date
    plain_images: bool = False  # Pillow resizes images, and AyaVision's are one square, as in version 0.1.0
    llm_alone: bool = False  # a VLM of no family is only a language model, as in version 0.1.0
    # Model types that transformers ran when the run began. A later family would have other names for their weights.
    fallback_types: frozenset[str] = frozenset()
    listing: Mapping[str, StoredTensor] | None = None  # see `Source.listing`; an export sets it

    def source(self, module: str, name: str, revision: str | None) -> Source:
        if module in self.folders:
            source = Source(key_of(module), name, self.folders[module], revision, is_copy=True)
        else:
            source = Source.find(key_of(module), name, revision)
        return replace(source, listing=self.listing, fallback_types=self.fallback_types)


@dataclass(frozen=True)
class Assembly:
    recipe: Recipe  # with hub revisions, and with what the models' files decided
    llm: LanguageBlueprint
    towers: dict[str, Tower]
    warnings: tuple[str, ...]
    pinned: Pinned
    is_published_vlm: bool = False  # its parts are those of one published vision-language model, in their sizes

    def sources(self) -> dict[str, Source]:
        """By module."""
        return {name: tower.encoder.source for name, tower in self.towers.items()} | {LLM: self.llm.source}

    @property
    def inline_encoder(self) -> EncoderBlueprint | None:
        """The tower of a VLM that transformers runs whole."""
        return next((tower.encoder for tower in self.towers.values() if tower.encoder.is_inline), None)

    def scheduled_towers(self) -> dict[str, Tower]:
        """Those that have actions of their own in a step, and send their features to the LLM."""
        return {} if self.inline_encoder else self.towers

    def parts(self) -> dict[str, PartSpec]:
        """By name: each encoder and its projector, and last the LLM."""
        parts = []
        for name, tower in self.towers.items():
            parts.append(self._module_spec(f"{name}.encoder", name, tower.encoder))
            parts.append(self._projector_spec(name))
        parts.append(self._llm_spec())
        return {part.name: part for part in parts}

    def packing(self, micro_tokens: int) -> Packing:
        return replace(self.llm.packing(micro_tokens), multiple=self._weight_format().multiple)

    def check_weights(self) -> None:
        """Fetch the weights, and see from their headers that each is there in the right shape."""
        for part in self.parts().values():
            if part.module not in self.pinned.folders:
                for name, tensor in part.skeleton().named_weights():
                    part.initial(part.blueprint.stable_name(name), tuple(tensor.shape))

    def check_adapters(self) -> None:
        """See that LoRA and `llm.quantize` find the layers that they are asked for. This needs no weights."""
        if self._weight_format().is_packed:
            self._check_quantizable()
        for part in self.parts().values():
            if not part.lora:
                continue
            network = part.skeleton()
            key = key_of(part.module)
            if "experts" in (part.lora.targets or ()) and not routed_experts(network):
                cause = "transformers runs this model's" if self.llm.has_experts() else "this model has none"
                raise MotleyError(
                    f"{key}.lora.targets: `experts` needs routed experts of one of Motley's own families, but "
                    f"{cause}; leave it out"
                )
            if not any(parameter.requires_grad for parameter in network.parameters()):
                if part.lora.targets:
                    raise MotleyError(f"{key}.lora.targets: LoRA finds no such linear layer in this model")
                raise MotleyError(f"{key}.train: LoRA finds no linear layer in it; use full or frozen")

    def _check_quantizable(self) -> None:
        if isinstance(self.llm, FallbackBlueprint) and self.llm.has_experts():
            raise MotleyError(
                f"llm.quantize: cannot reach the experts of {self.llm.config.model_type}, which transformers runs; "
                "leave it out"
            )
        check_quantizable(self.llm.build())

    def _weight_format(self) -> type[WeightFormat]:
        if self.recipe.llm.quantize == "nf4":
            return Nf4Format
        return Fp8Format if self.recipe.train.precision == "fp8" else WeightFormat

    def _module_spec(self, part: str, module: str, blueprint: LanguageBlueprint | EncoderBlueprint) -> PartSpec:
        settings, train = self.recipe.modules()[module], self.recipe.train
        return PartSpec(
            name=part,
            module=module,
            blueprint=blueprint,
            train=settings.train,
            lr=train.lr if settings.lr is None else settings.lr,
            seed=train.seed,
            lora=settings.lora if settings.train == "lora" else None,
            recompute=settings.recompute,
            pretrained=settings.init == "pretrained",
        )

    def _projector_spec(self, module: str) -> PartSpec:
        settings, train = self.recipe.encoders[module].projector, self.recipe.train
        projector = self.towers[module].projector
        return PartSpec(
            name=f"{module}.projector",
            module=module,
            blueprint=projector,
            train=settings.train,
            lr=train.lr if settings.lr is None else settings.lr,
            seed=train.seed,
            pretrained=projector.source is not None,
        )

    def _llm_spec(self) -> PartSpec:
        settings = self.recipe.llm
        balance_loss, bias_rate = (BALANCE_LOSS, ROUTER_BIAS_RATE) if settings.train == "full" else (0.0, 0.0)
        if not self.llm.experts():  # only Motley's own routers have a bias that moves
            bias_rate = 0.0
        return replace(
            self._module_spec(LLM, LLM, self.llm),
            balance_loss=balance_loss if settings.balance_loss is None else settings.balance_loss,
            router_bias_rate=bias_rate if settings.router_bias_rate is None else settings.router_bias_rate,
            weight_format=self._weight_format(),
            offload=settings.offload,
        )


def check_trains(assembly: Assembly) -> None:
    if not any(part.trains for part in assembly.parts().values()):
        raise MotleyError("llm.train: every module is frozen, so there is nothing to train; set one to lora or full")


def check_takes_pairs(assembly: Assembly) -> None:
    if assembly.inline_encoder:
        raise MotleyError(
            "objective: pairs need a vision-language model of one of Motley's own families, but transformers runs "
            f"{assembly.recipe.llm.model}, one sequence at a time"
        )


def lost_parts(assembly: Assembly) -> str | None:
    """What a multimodal model would lose that is run as a language model alone.

    Its towers can ride along, untouched, while it learns text.
    """
    config = assembly.llm.source.config
    if vlm_family(assembly.llm.source) or assembly.is_published_vlm or not media_parts(config):
        return None
    if not media_parts(assembly.llm.config):
        return f"is a multimodal {config.model_type} model, whose export loses its tower"
    if assembly.towers:
        return f"is a multimodal {config.model_type} model, whose own connector Motley cannot use"
    return None


def check_keeps_all_parts(assembly: Assembly) -> None:
    if problem := lost_parts(assembly):
        raise assembly.llm.source.error(
            f"{problem}. Start from a vision-language model, or from a text-only model and an encoder"
        )


def assemble(recipe: Recipe, pinned: Pinned | None = None) -> Assembly:
    warnings: list[str] = []
    pinned = pinned or Pinned()
    llm_source = pinned.source(LLM, recipe.llm.model or "", recipe.llm.revision)
    if processor := _fallback_processor(llm_source, recipe, pinned, warnings):
        return _assemble_fallback_vlm(llm_source, processor, recipe, pinned)
    llm = _language_model(llm_source, recipe, warnings)
    if pinned.mamba and isinstance(llm, DecoderBlueprint):
        mamba2.pin_function(llm, pinned.mamba)

    encoders, towers = {}, {}
    own_towers = set()
    for name, settings in encoder_settings(recipe, llm_source).items():
        source = pinned.source(name, settings.model or "", settings.revision)
        is_own = (source.name, source.revision) == (llm_source.name, llm_source.revision)
        whole = llm_source if is_own and not pinned.plain_images else None
        towers[name], has_own_connector = tower_of(name, source, settings, whole, llm.width, warnings)
        if not pinned.plain_images:
            _resize_as_exports_do(towers[name])
        encoders[name] = replace(settings, revision=source.revision)
        if is_own and has_own_connector:
            own_towers.add(name)
    is_published_vlm = len(towers) == len(own_towers) == 1
    check_stays_whole(llm_source, towers.keys() - own_towers, is_published_vlm)
    if isinstance(llm, DecoderBlueprint) and towers:
        llm.take_feature_sets(max(tower.projector.outputs for tower in towers.values()) // llm.width)

    resolved = replace(recipe, encoders=encoders, llm=replace(recipe.llm, revision=llm_source.revision))
    brought_own_encoder = "image" in encoders and "image" not in recipe.encoders
    if recipe.open_keys and brought_own_encoder:
        resolved = replace(resolved, open_keys=tuple(dict.fromkeys(recipe.open_keys + encoder_keys("image"))))
    resolved = _within_positions(resolved, llm, warnings)
    return Assembly(resolved, llm, towers, tuple(warnings), pinned, is_published_vlm)


def _resize_as_exports_do(tower: Tower) -> None:
    """No file of an export can have `AutoProcessor` take Pillow, so a run takes torchvision too."""
    if isinstance(tower.encoder, VisionBlueprint):
        tower.encoder.preprocessor.use_torchvision()


def _within_positions(recipe: Recipe, llm: LanguageBlueprint, warnings: list[str]) -> Recipe:
    if llm.longest is None or (recipe.data.max_length or 0) <= llm.longest:
        return recipe
    warnings.append(f"data.max_length is lowered to {llm.longest}, the most positions that {llm.source.name} has")
    return replace(recipe, data=replace(recipe.data, max_length=llm.longest))


def _fallback_processor(source: Source, recipe: Recipe, pinned: Pinned, warnings: list[str]) -> Any:
    """The processor of a VLM that is to train whole through transformers; None for any other model.

    One that lacks a processor or a template can still learn text, if its causal class keeps the tower.
    """
    if pinned.llm_alone or not is_other_vlm(source):
        return None
    try:
        return usable_processor(source, recipe)
    except MotleyError as error:
        if recipe.encoders or not keeps_tower_as_causal_lm(source.config):
            raise
        warnings.append(f"{error}. So it takes no images, and learns text alone")
        return None


def _assemble_fallback_vlm(llm_source: Source, processor: Any, recipe: Recipe, pinned: Pinned) -> Assembly:
    name, settings = own_tower_settings(recipe, llm_source)
    config = edited_config(llm_source, recipe, name, settings)
    llm = FallbackVlmBlueprint(llm_source, config, recipe.llm.init == "pretrained")
    warnings = [
        f"{config.model_type} is not one of Motley's families, so it trains through transformers: "
        "one sample at a time, uncompiled, and with dp only"
    ]
    _check_llm_settings(llm, recipe, warnings)
    settings = without_absent_parts(name, settings, llm)
    encoder = InlineEncoderBlueprint(llm, replace(llm_source, key=key_of(name)), settings, processor)
    towers = {name: Tower(encoder, InlineConnectorBlueprint(llm, encoder))}
    resolved = replace(recipe, encoders={name: settings}, llm=replace(recipe.llm, revision=llm_source.revision))
    resolved = _within_positions(resolved, llm, warnings)
    return Assembly(resolved, llm, towers, tuple(warnings), pinned, is_published_vlm=True)


def _language_model(source: Source, recipe: Recipe, warnings: list[str]) -> LanguageBlueprint:
    config, changes = source.config, recipe.llm.config
    if config.model_type == MOTLEY_TYPE:
        raise source.error(
            f"is an export in Motley's own class. Set start_from to the run that made it, or name its parts: "
            f"{LLM}/ here, and NAME/encoder/ for each encoder"
        )
    vlm = vlm_family(source)
    if vlm:
        config = copy.deepcopy(config.text_config)
        is_text_tied = getattr(config, "tie_word_embeddings", False)
        config.tie_word_embeddings = getattr(source.config, "tie_word_embeddings", is_text_tied)
    pretrained = recipe.llm.init == "pretrained"
    llm = language_blueprint(source, edited(config, changes, LLM), pretrained, vlm.text if vlm else None, bool(vlm))
    if isinstance(llm, FallbackBlueprint):
        warnings.append(
            f"{config.model_type} is not one of Motley's families, so it trains through transformers: "
            "in padded batches, uncompiled, and with dp only"
        )
    _check_llm_settings(llm, recipe, warnings)
    return llm


def _check_llm_settings(llm: LanguageBlueprint, recipe: Recipe, warnings: list[str]) -> None:
    source = llm.source
    if isinstance(llm, FallbackBlueprint):
        if recipe.train.precision == "fp8":
            raise MotleyError(f"train.precision: fp8 is not supported for {llm.config.model_type}; use bf16")
        if recipe.llm.router_bias_rate:
            raise MotleyError(f"llm.router_bias_rate: is not supported for {llm.config.model_type}; leave it out")
    for name in ("balance_loss", "router_bias_rate"):
        if getattr(recipe.llm, name) and not llm.has_experts():
            warnings.append(f"llm.{name} has no effect: {source.name} has no experts")
    if recipe.llm.router_bias_rate and llm.experts() and not llm.build().states():
        warnings.append(f"llm.router_bias_rate has no effect: the routers of {source.name} have no selection bias")
