"""A recipe's whole model, described: every part's blueprint and how it trains. No weight is read here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from motley.errors import MotleyError
from motley.kernels.fp8 import MULTIPLE
from motley.models.blueprint import Blueprint, Fill, Network, Shape, seed_for
from motley.models.connectors.projector import ProjectorBlueprint, new_projector, stored_projector
from motley.models.encoders import encoder_blueprint
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.families import language_blueprint
from motley.models.families.family import DecoderBlueprint
from motley.models.linear import ADAPTERS, add_adapters, fresh_adapter
from motley.models.llm.fallback import FallbackBlueprint, media_parts
from motley.models.llm.protocol import LanguageBlueprint
from motley.models.source import Source, edited
from motley.models.vlms import stock
from motley.recipe import Encoder, Lora, Recipe
from motley.recipe.auto import encoder_keys
from motley.recipe.schema import LLM, Training, key_of, modality_of
from motley.schedule.packs import Packing

BALANCE_LOSS = 1e-4
ROUTER_BIAS_RATE = 1e-3


@dataclass(frozen=True)
class PartSpec:
    """The LLM, an encoder or a projector. Its name begins the names of its weights."""

    name: str
    module: str  # whose ranks it lives on
    blueprint: Blueprint
    train: Training
    lr: float
    seed: int
    lora: Lora | None = None
    recompute: bool = False
    balance_loss: float = 0.0
    router_bias_rate: float = 0.0
    fp8: bool = False
    pretrained: bool = True  # its weights start from a model's files

    @property
    def trains(self) -> bool:
        return self.train != "frozen"

    def skeleton(self, **stage: Any) -> Network:
        """On the meta device, with adapters, and with gradients for exactly the weights that train."""
        network = self.blueprint.build(**stage)
        if self.lora:
            add_adapters(network, self.lora)
        for name, parameter in network.named_parameters():
            chosen = self.train == "full" or name.endswith(ADAPTERS)
            parameter.requires_grad_(chosen and self.blueprint.trains(self.blueprint.stable_name(name)))
        return network

    def initial(self, name: str, shape: Shape) -> tuple[Fill, bool]:
        """A weight's first values, and whether they come from the model's files."""
        seed = seed_for(self.seed, f"{self.name}.{name}")
        if name.endswith(ADAPTERS):
            return fresh_adapter(name, shape, seed), False
        stored = self.blueprint.pretrained(name, shape)
        return stored or self.blueprint.fresh(name, shape, seed), stored is not None


@dataclass(frozen=True)
class Tower:
    """An encoder with its projector."""

    encoder: EncoderBlueprint
    projector: ProjectorBlueprint

    def rows(self, width: int, height: int) -> int:
        """How many of the LLM's tokens an item of this size takes."""
        return self.projector.rows(self.encoder.patches(width, height))


@dataclass(frozen=True)
class Pinned:
    """What a run has kept of its models, and what takes the place of their own files or of transformers' defaults."""

    folders: Mapping[str, Path] = field(default_factory=dict)  # by module: copies of its config, tokenizer, processor
    mamba: Mapping[str, Any] | None = None  # see `DecoderBlueprint.mamba_function`
    day: date = field(default_factory=date.today)  # for a chat template that writes the date

    def source(self, module: str, name: str, revision: str | None) -> Source:
        if module in self.folders:
            return Source(key_of(module), name, self.folders[module], revision, is_copy=True)
        return Source.find(key_of(module), name, revision)


@dataclass(frozen=True)
class Assembly:
    recipe: Recipe  # with hub revisions, and with what the models' files decided
    llm: LanguageBlueprint
    towers: dict[str, Tower]
    warnings: tuple[str, ...]
    pinned: Pinned

    def sources(self) -> dict[str, Source]:
        """By module."""
        return {**{name: tower.encoder.source for name, tower in self.towers.items()}, LLM: self.llm.source}

    def parts(self) -> dict[str, PartSpec]:
        train, parts = self.recipe.train, []
        for name, module in self.recipe.modules().items():
            lr, lora = train.lr if module.lr is None else module.lr, module.lora if module.train == "lora" else None
            part, blueprint = (name, self.llm) if name == LLM else (f"{name}.encoder", self.towers[name].encoder)
            spec = PartSpec(part, name, blueprint, module.train, lr, train.seed, lora, module.recompute != "none")
            parts.append(replace(spec, pretrained=module.init == "pretrained"))
            if isinstance(module, Encoder):
                settings, projector = module.projector, self.towers[name].projector
                lr = train.lr if settings.lr is None else settings.lr
                spec = PartSpec(f"{name}.projector", name, projector, settings.train, lr, train.seed)
                parts.append(replace(spec, pretrained=projector.source is not None))
        # Unless the recipe says otherwise, routers are kept in balance only where they train.
        llm, routers_train = self.recipe.llm, self.recipe.llm.train == "full"
        balance = BALANCE_LOSS * routers_train if llm.balance_loss is None else llm.balance_loss
        rate = ROUTER_BIAS_RATE * routers_train if llm.router_bias_rate is None else llm.router_bias_rate
        parts[-1] = replace(parts[-1], balance_loss=balance, router_bias_rate=rate, fp8=train.precision == "fp8")
        return {part.name: part for part in parts}

    def packing(self, micro_tokens: int) -> Packing:
        return replace(self.llm.packing(micro_tokens), multiple=MULTIPLE if self.recipe.train.precision == "fp8" else 1)

    def check_weights(self) -> None:
        """Fetch the weights, and see from their headers that each is there in the right shape."""
        for part in self.parts().values():
            network = part.skeleton()
            for name, tensor in () if part.module in self.pinned.folders else network.named_weights():
                part.initial(part.blueprint.stable_name(name), tuple(tensor.shape))
            if part.trains and not any(parameter.requires_grad for parameter in network.parameters()):
                raise MotleyError(f"{key_of(part.module)}.train: LoRA finds no linear layer in it; use full or frozen")


def check_trains(assembly: Assembly) -> None:
    if not any(part.trains for part in assembly.parts().values()):
        raise MotleyError("llm.train: every module is frozen, so there is nothing to train; set one to lora or full")


def lost_parts(assembly: Assembly) -> str | None:
    """What a multimodal LLM would lose. Motley connects the towers of LLaVA and AyaVision only.

    Another model's can ride along, untouched, while it learns text.
    """
    config = assembly.llm.source.config
    if config.model_type in stock.STOCK_TYPES or not media_parts(config):
        return None
    if not media_parts(assembly.llm.config):
        return f"is a multimodal {config.model_type} model, whose export loses its tower"
    if assembly.towers:
        return f"is a multimodal {config.model_type} model, whose own connector Motley cannot use"
    return None


def check_keeps_all_parts(assembly: Assembly) -> None:
    if problem := lost_parts(assembly):
        raise assembly.llm.source.error(f"{problem}. Start from a LLaVA, or from a text-only model and an encoder")


def assemble(recipe: Recipe, pinned: Pinned | None = None) -> Assembly:
    warnings: list[str] = []
    pinned = pinned or Pinned()
    source = pinned.source(LLM, recipe.llm.model or "", recipe.llm.revision)
    llm = _language(source, recipe, warnings)
    if pinned.mamba and isinstance(llm, DecoderBlueprint):
        llm.pin_mamba_function(pinned.mamba)
    encoders = dict(recipe.encoders)
    sees = any(modality_of(name, settings) == "image" for name, settings in encoders.items())
    if not sees and "image" not in encoders and source.config.model_type in stock.STOCK_TYPES:
        encoders = {"image": Encoder(init=recipe.llm.init), **encoders}

    towers = {}
    for name, settings in encoders.items():
        key, modality = key_of(name), modality_of(name, settings)
        if settings.model is None and not (modality == "image" and hasattr(source.config, "vision_config")):
            raise MotleyError(f"{key}.model: is required, since llm.model has no {modality} encoder of its own")
        if settings.model is None:
            settings = replace(settings, model=recipe.llm.model, revision=settings.revision or source.revision)
        own = pinned.source(name, settings.model or "", settings.revision)
        encoder = encoder_blueprint(own, settings, modality)
        towers[name] = Tower(encoder, _projector(key, settings, encoder, llm.width, warnings))
        encoders[name] = replace(settings, revision=own.revision)

    resolved = replace(recipe, encoders=encoders, llm=replace(recipe.llm, revision=source.revision))
    if recipe.open_keys and "image" in encoders.keys() - recipe.encoders.keys():
        resolved = replace(resolved, open_keys=tuple(dict.fromkeys(recipe.open_keys + encoder_keys("image"))))
    if llm.longest is not None and (recipe.data.max_length or 0) > llm.longest:
        warnings.append(f"data.max_length is lowered to {llm.longest}, the most positions that {source.name} has")
        resolved = replace(resolved, data=replace(recipe.data, max_length=llm.longest))
    return Assembly(resolved, llm, towers, tuple(warnings), pinned)


def _language(source: Source, recipe: Recipe, warnings: list[str]) -> LanguageBlueprint:
    config, changes = source.config, recipe.llm.config
    if config.model_type == stock.OWN:
        raise source.error(
            f"is an export in Motley's own class. Set start_from to the run that made it, or name its parts: "
            f"{LLM}/ here, and NAME/encoder/ for each encoder"
        )
    if config.model_type in stock.STOCK_TYPES:
        config, changes = config.text_config, {"tie_word_embeddings": config.tie_word_embeddings, **changes}
    llm = language_blueprint(source, edited(config, changes, LLM), recipe.llm.init == "pretrained")
    if isinstance(llm, FallbackBlueprint):
        warnings.append(
            f"{config.model_type} is not one of Motley's families, so it trains through transformers: "
            "in padded batches, uncompiled, and with dp only"
        )
        if recipe.train.precision == "fp8":
            raise MotleyError(f"train.precision: fp8 is not supported for {config.model_type}; use bf16")
        if recipe.llm.router_bias_rate:
            raise MotleyError(f"llm.router_bias_rate: is not supported for {config.model_type}; leave it out")
    for name in ("balance_loss", "router_bias_rate"):
        if getattr(recipe.llm, name) and not llm.has_experts():
            warnings.append(f"llm.{name} has no effect: {source.name} has no experts")
    if recipe.llm.router_bias_rate and llm.experts() and not llm.build().states():
        warnings.append(f"llm.router_bias_rate has no effect: the routers of {source.name} have no selection bias")
    return llm


def _projector(
    key: str, settings: Encoder, encoder: EncoderBlueprint, width: int, warnings: list[str]
) -> ProjectorBlueprint:
    """The one in the encoder's files where it fits, else a new one."""
    asked, projector = settings.projector, stored_projector(encoder)
    if projector is not None:
        wanted = (encoder.width, asked.width or projector.inner, width, asked.merge or projector.merge)
        if wanted != (projector.inputs, projector.inner, projector.outputs, projector.merge):
            warnings.append(f"{key}.projector starts anew: the one in {encoder.source.name} has other sizes")
            projector = None
        elif settings.init == "random":
            projector = replace(projector, source=None)
    projector = projector or new_projector(asked, encoder, width)
    encoder.fit(projector.merge)
    return projector
