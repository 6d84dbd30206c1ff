import shutil

import PIL.Image
import pytest
import torch
import transformers
from transformers.image_utils import pil_torch_interpolation_mapping
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import motley
from motley import MotleyError
from motley.engine.inference import Run
from tests import tiny
from tests.oracle import error, trainer_of
from tests.runs import train


def features(recipe, images, *overrides):
    with trainer_of(recipe, "encoders.image.train=frozen", *overrides) as trainer:
        encoder = trainer.job.assembly.towers["image"].encoder
        pixels = torch.as_tensor(encoder.prepare(images)["pixels"])
        return trainer.rank.parts["image.encoder"].network(pixels).unflatten(0, (len(images), -1))


@pytest.fixture
def images(tmp_path):
    sizes = [(40, 50), (1, 1), (28, 600)]
    return [PIL.Image.open(tiny.noise(tmp_path / f"{at}.png", at, size)) for at, size in enumerate(sizes)]


@pytest.mark.parametrize("kind", tiny.ENCODERS)
def test_an_image_has_the_same_features_alone_as_in_a_batch(kind, shelf, images, tmp_path):
    recipe = tiny.recipe(shelf.llm(), shelf.encoder(kind), shelf.data, tmp_path)
    assert error(features(recipe, images)[:1], features(recipe, images[:1])) <= 1e-6


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_the_vision_tower_is_taken_from_a_two_tower_checkpoint(kind, shelf, images, tmp_path):
    text = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    vision = {**tiny.VISION, "intermediate_size": 42}
    both = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    )
    both.save_pretrained(tmp_path / "both")
    (processor := tiny.image_processor(kind)).save_pretrained(tmp_path / "both")
    expected = both.vision_model(**processor(images, return_tensors="pt"), output_hidden_states=True).hidden_states[-1]
    got = features(tiny.recipe(shelf.llm(), str(tmp_path / "both"), shelf.data, tmp_path), images)
    assert error(got, expected[:, kind == "clip" :]) <= 1e-5


@pytest.mark.parametrize("kind", tiny.ENCODERS)
def test_another_image_size_equals_interpolated_positions(kind, shelf, images, tmp_path):
    stock, pixels = transformers.AutoModel.from_pretrained(shelf.encoder(kind)), tiny.image_processor(kind, 24)
    asked = {} if kind in ("dinov2", "radio") else {"interpolate_pos_encoding": True}
    expected = stock(**pixels(images, return_tensors="pt"), output_hidden_states=True, **asked).hidden_states[-1]
    got = features(
        tiny.recipe(shelf.llm(), shelf.encoder(kind), shelf.data, tmp_path), images, "encoders.image.image_size=24"
    )
    assert error(got, expected[:, kind != "siglip" :]) <= 1e-5


@pytest.mark.parametrize("resample", PIL.Image.Resampling)
def test_each_filter_gives_the_pixels_that_transformers_takes_unasked(resample, shelf, images, tmp_path):
    folder = shutil.copytree(shelf.encoder(), tmp_path / "encoder")
    AutoImageProcessor.from_pretrained(folder, resample=resample).save_pretrained(folder)
    only_pillow_has_it = resample not in pil_torch_interpolation_mapping or resample.name in ("BOX", "HAMMING")
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil" if only_pillow_has_it else None)
    stock = transformers.AutoModel.from_pretrained(folder)
    expected = stock(**processor(images, return_tensors="pt"), output_hidden_states=True).hidden_states[-1]
    assert error(features(tiny.recipe(shelf.llm(), str(folder), shelf.data, tmp_path), images), expected) <= 1e-5


@pytest.mark.parametrize("kind", tiny.ENCODERS)
def test_an_encoder_without_a_processor_exports_one_with_its_pixels(kind, shelf, images, tmp_path):
    folder = shutil.copytree(shelf.encoder(kind), tmp_path / "encoder")
    (folder / "preprocessor_config.json").unlink()
    run = train(tiny.recipe(shelf.llm(), str(folder), shelf.data, tmp_path / "run"), "train.steps=0")
    processor = transformers.AutoProcessor.from_pretrained(motley.export(run, tmp_path / "export").folder)
    exported = processor.image_processor(images, do_rescale=False, do_normalize=False, return_tensors="np")
    trained = Run(run.output).assembly.towers["image"].encoder.prepare(images)
    assert (trained["pixels"] == exported["pixel_values"]).all()


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["google/siglip-base-patch16-224", "facebook/dinov2-small", "google/vit-base-patch16-224"]
)
def test_real_encoders_equal_transformers(name, shelf, images, tmp_path):
    stock = transformers.AutoModel.from_pretrained(name)
    pixels = AutoImageProcessor.from_pretrained(name)(images[0], return_tensors="pt")
    with torch.no_grad():
        expected = getattr(stock, "vision_model", stock)(**pixels, output_hidden_states=True).hidden_states[-1]
    got = features(tiny.recipe(shelf.llm(), name, shelf.data, tmp_path), images[:1])
    assert error(got, expected[:, "siglip" not in name :]) <= 1e-5


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "encoders.image.projector.merge=3",
            r"projector\.merge: 3 does not divide the encoder's 4 × 4 patches; use 1, 2 or 4",
        ),
        ("encoders.image.feature_layer=7", r"feature_layer: must be from -3 to 2"),
        ("encoders.image.config.hiden_size=8", r"config\.hiden_size: .* did you mean hidden_size"),
        (
            "llm.config.intermediate_size=8",
            r"mlp\.gate_proj\.weight of shape \[70, 64\], but its config asks for \[8, 64\]",
        ),
        ("llm.config.num_hidden_layers=5", r"lacks the weight model\.layers\.4\."),
    ],
)
def test_settings_that_the_model_cannot_meet_are_refused(override, message, recipe):
    with pytest.raises(MotleyError, match=message), trainer_of(recipe, override):
        pass


def test_pickled_weights_are_never_loaded(recipe, tmp_path):
    folder = tiny.llm(tmp_path / "old")
    (tmp_path / "old" / "model.safetensors").rename(tmp_path / "old" / "pytorch_model.bin")
    with pytest.raises(MotleyError, match="pickled"), trainer_of(recipe, f"llm.model={folder}"):
        pass
