"""Only Motley's own code has a version. Anything of a user's has none, so the feature cache hashes its source."""

from dataclasses import replace

import pytest

from motley.models.encoders import siglip
from motley.models.encoders.vision import VisionBlueprint
from tests.oracle import trainer_of


def blueprint_and_settings(recipe, name, *overrides):
    with trainer_of(recipe, *overrides) as trainer:
        assembly = trainer.job.assembly
        return assembly.towers[name].encoder, assembly.recipe.encoders[name]


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("image", "siglip", "siglip"),
        ("image", "clip", "clip"),
        ("image", "vit", "vit"),
        ("image", "dinov2", "dinov2"),
        ("image", "radio", "radio"),
        ("image", "siglip2", "native-siglip2"),
        ("audio", "whisper", "whisper"),
        ("audio", "wav2vec2", "wav2vec2"),
    ],
)
def test_a_built_in_encoder_names_its_code(name, kind, expected, both, shelf):
    blueprint, _ = blueprint_and_settings(both, name, f"encoders.{name}.model={shelf.encoder(kind)}")
    assert isinstance(blueprint.version, int)
    assert blueprint.code_version() == f"{expected}/{blueprint.version}"


def test_a_users_subclass_or_family_has_no_version(recipe, shelf):
    class Subclass(VisionBlueprint):
        pass

    class SubclassWithVersion(VisionBlueprint):
        version = VisionBlueprint.version

    built_in, settings = blueprint_and_settings(recipe, "image", f"encoders.image.model={shelf.encoder('siglip')}")
    arguments = (built_in.source, built_in.config, settings)
    assert Subclass.version is None
    assert Subclass(siglip.FAMILY, *arguments).code_version() is None
    assert SubclassWithVersion(siglip.FAMILY, *arguments).code_version() is None
    assert VisionBlueprint(replace(siglip.FAMILY, class_tokens=1), *arguments).code_version() is None
