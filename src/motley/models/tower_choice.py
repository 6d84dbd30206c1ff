"""Which encoders a recipe's model has, and whether each gets its published connector or a new projector."""

from collections.abc import Collection
from dataclasses import replace

from motley.errors import MotleyError
from motley.models.connectors.connector import ConnectorBlueprint
from motley.models.connectors.projector import ProjectorBlueprint, new_projector
from motley.models.encoders import encoder_blueprint
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.source import Source
from motley.models.tower import Tower
from motley.models.vlms import vlm_family
from motley.models.vlms.family import ComposableFamily
from motley.recipe import Encoder, Recipe
from motley.recipe.schema import key_of, modality_of


def encoder_settings(recipe: Recipe, llm_source: Source) -> dict[str, Encoder]:
    """The recipe's encoders, each with its model. A vision-language model brings its own, unless another sees."""
    encoders = dict(recipe.encoders)
    has_image_encoder = any(modality_of(name, settings) == "image" for name, settings in encoders.items())
    if vlm_family(llm_source) and not has_image_encoder and "image" not in encoders:
        encoders = {"image": Encoder(init=recipe.llm.init), **encoders}

    for name, settings in encoders.items():
        if settings.model is not None:
            continue
        modality = modality_of(name, settings)
        if modality != "image" or not hasattr(llm_source.config, "vision_config"):
            raise MotleyError(
                f"{key_of(name)}.model: is required, since llm.model has no {modality} encoder of its own"
            )
        encoders[name] = replace(settings, model=recipe.llm.model, revision=settings.revision or llm_source.revision)
    return encoders


def tower_of(
    name: str, source: Source, settings: Encoder, whole: Source | None, llm_width: int, warnings: list[str]
) -> tuple[Tower, bool]:
    """The encoder, with the connector in its files where that fits, and else with a new one; and which it is."""
    family = vlm_family(source)
    if family is None or modality_of(name, settings) != "image" or not (whole or isinstance(family, ComposableFamily)):
        encoder = encoder_blueprint(source, settings, modality_of(name, settings))
        return _fitted(encoder, new_projector(settings.projector, encoder, llm_width)), False

    encoder = family.encoder(source, settings, whole)
    connector = family.connector(source, encoder)
    if not isinstance(connector, ProjectorBlueprint):
        _check_sizes_are_kept(name, connector, settings, llm_width)
    elif not _has_sizes(connector, encoder.width, settings, llm_width):
        warnings.append(f"{key_of(name)}.projector starts anew: the one in {source.name} has other sizes")
        return _fitted(encoder, new_projector(settings.projector, encoder, llm_width)), False
    if settings.init == "random":
        connector.source = None
    return _fitted(encoder, connector), True


def _fitted(encoder: EncoderBlueprint, connector: ConnectorBlueprint) -> Tower:
    encoder.fit(connector.merge)
    return Tower(encoder, connector)


def _has_sizes(projector: ProjectorBlueprint, inputs: int, settings: Encoder, outputs: int) -> bool:
    asked = settings.projector
    connects = (projector.inputs, projector.outputs) == (inputs, outputs)
    return connects and asked.width in (None, projector.inner) and asked.merge in (None, projector.merge)


def _check_sizes_are_kept(name: str, connector: ConnectorBlueprint, settings: Encoder, llm_width: int) -> None:
    key = f"{key_of(name)}.projector"
    if settings.projector.merge not in (None, connector.merge):
        raise MotleyError(f"{key}.merge: this model's own connector merges {connector.merge}; leave it out")
    if settings.projector.width is not None:
        raise MotleyError(f"{key}.width: this model's own connector has its sizes; leave it out")
    if connector.outputs % llm_width:
        raise MotleyError(f"llm.config.hidden_size: {llm_width} does not fit this model's own connector")


def check_stays_whole(llm_source: Source, other_towers: Collection[str], is_published_vlm: bool) -> None:
    """Only the parts of a composable family can be exchanged."""
    kind = llm_source.config.model_type
    family = vlm_family(llm_source)
    if family and not isinstance(family, ComposableFamily) and not is_published_vlm:
        key = key_of(min(other_towers)) if other_towers else "encoders"
        raise MotleyError(
            f"{key}: a published {kind} model takes its own tower, once, and no other encoder. "
            "Leave this one out, or start from a text-only model"
        )
