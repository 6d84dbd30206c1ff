"""Encoders on a batch of unlike items, against transformers on one item, tile or window at a time."""

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from motley import MotleyError
from motley.models.blueprint import renamed
from motley.models.encoders.protocol import on_device
from motley.models.encoders.resolution import closest_grid
from tests import tiny
from tests.oracle import error, trainer_of

RNG = np.random.default_rng(0)
IMAGES = [
    PIL.Image.fromarray(RNG.integers(256, size=(*size, 3), dtype=np.uint8))
    for size in [(40, 50), (40, 50), (1, 1), (28, 6000), (21, 9), (16, 16)]
]
CLIPS = [RNG.uniform(-0.5, 0.5, length).astype(np.float32) for length in (5000, 1, 9600, 9601, 25_000)]


def assert_equal(recipe, name, items, stock, one_by_one, folder, *overrides):
    """Features, their count as the index has it, and every gradient."""
    with trainer_of(recipe, *overrides) as trainer:
        encoder, part = trainer.job.assembly.towers[name].encoder, trainer.rank.parts[f"{name}.encoder"]
        got = part.network(**on_device(encoder.prepare(items), torch.device("cpu")))
        grids = [encoder.patches(*(item.size if name == "image" else (len(item), 16_000))) for item in items]
        expected = [one_by_one(item, *own) for item, own in zip(items, grids, strict=True)]
        assert [len(own) for own in expected] == [rows * columns for rows, columns in grids]
        assert error(got, torch.cat(expected)) <= 1e-5
        if not part.trained:
            return
        outer = torch.randn_like(got)
        got.backward(outer), torch.cat(expected).backward(outer)
        mine = {weight.name.removeprefix(f"{name}.encoder."): weight.gradient().clone() for weight in part.trained}

    for parameter in stock.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    stock.save_pretrained(folder / "gradients")
    stored = {
        renamed(key.removeprefix("vision_model."), encoder.family.names): value
        for key, value in load_file(folder / "gradients" / "model.safetensors").items()
    }
    largest = max(own.norm() for own in mine.values())
    for weight, gradient in mine.items():
        place = encoder.stored(weight, gradient.shape)
        theirs = stored[place.key][place.row :][: len(gradient)]
        if theirs.norm() < 1e-6 * largest:  # a key's bias has no gradient but rounding
            assert gradient.norm() < 1e-6 * largest, weight
        else:
            assert error(gradient, theirs) <= 1e-5, weight
    assert sum(own.numel() for own in mine.values()) >= sum(p.numel() for p in stock.parameters() if p.any())


@pytest.mark.parametrize("kind", ["dinov2", "radio", "siglip2"])
def test_images_at_their_own_sizes_equal_transformers(kind, recipe, shelf, tmp_path):
    folder = shelf.encoder(kind, **({"num_registers": 3} if kind == "radio" else {}))
    stock = transformers.AutoModel.from_pretrained(folder).eval()

    def one(image, rows, columns):
        assert 8 <= rows * columns <= 80 and rows % 2 == columns % 2 == 0
        if kind == "siglip2":
            resized, room = image.resize((4 * columns, 4 * rows), PIL.Image.BILINEAR), rows * columns + 3
            processor = transformers.Siglip2ImageProcessorPil(patch_size=4, max_num_patches=room, do_resize=False)
            inputs = processor(resized, return_tensors="pt")
            return stock(**inputs, output_hidden_states=True).hidden_states[-1][0, : rows * columns]
        size = {"height": 4 * rows, "width": 4 * columns}
        inputs = tiny.image_processor(kind, pillow=True)(image, size=size, do_center_crop=False, return_tensors="pt")
        return stock(**inputs, output_hidden_states=True).hidden_states[-1][0, -rows * columns :]

    settings = (
        f"encoders.image={{model: {folder}, train: full, min_tokens: 2, max_tokens: 20, projector: {{merge: 2}}}}"
    )
    assert_equal(recipe, "image", IMAGES, stock, one, tmp_path, settings)


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_tiles_equal_transformers_on_each_piece_of_a_padded_image(kind, recipe, shelf, tmp_path):
    stock, processor = transformers.AutoModel.from_pretrained(shelf.encoder(kind)), tiny.image_processor(kind)
    colour, processor.do_resize = tuple(round(255 * mean) for mean in processor.image_mean), False
    # For each size: the canvas, the image's size on it, and its corner.
    layouts = {(50, 40): ((32, 32), (32, 26), (0, 3)), (1, 1): ((16, 16), (16, 16), (0, 0))}
    layouts |= {(6000, 28): ((80, 16), (80, 1), (0, 7)), (9, 21): ((16, 32), (14, 32), (1, 0))}

    def one(image, *_):
        (width, height), size, corner = layouts[image.size]
        (canvas := PIL.Image.new("RGB", (width, height), colour)).paste(image.resize(size, processor.resample), corner)
        tiles = [canvas.crop((x, y, x + 16, y + 16)) for y in range(0, height, 16) for x in range(0, width, 16)]
        states = [stock(**processor(tile, return_tensors="pt"), output_hidden_states=True) for tile in tiles]
        return torch.cat([own.hidden_states[-1][0, -16:] for own in states])

    overrides = [f"encoders.image.model={shelf.encoder(kind)}", "encoders.image.max_tokens=90"]
    assert_equal(recipe, "image", IMAGES[:5], stock, one, tmp_path, *overrides)


def whisper_on(stock, extractor, window):
    def one(clip, *_):
        pieces = np.split(clip, range(window, len(clip), window))
        spectra = (extractor(own, sampling_rate=16_000, max_length=window, return_tensors="pt") for own in pieces)
        heard = (stock(own.input_features).last_hidden_state[0] for own in spectra)
        return torch.cat([own[: -(-len(piece) // 320)] for own, piece in zip(heard, pieces, strict=True)])

    return one


def wav2vec2_on(stock, window):
    def one(clip, *_):
        pieces = (np.pad(own, (0, max(400 - len(own), 0))) for own in np.split(clip, range(window, len(clip), window)))
        values = (
            transformers.Wav2Vec2FeatureExtractor()(own, sampling_rate=16_000, return_tensors="pt") for own in pieces
        )
        return torch.cat([stock(**own).last_hidden_state[0] for own in values])

    return one


def test_whisper_equals_transformers_window_by_window(both, shelf, tmp_path):
    stock = transformers.AutoModel.from_pretrained(shelf.encoder("whisper")).encoder
    stock.embed_positions.requires_grad_(False)
    assert_equal(both, "audio", CLIPS, stock, whisper_on(stock, transformers.WhisperFeatureExtractor(), 9600), tmp_path)


def test_a_shorter_window_is_whisper_with_fewer_positions(both, shelf, tmp_path):
    stock = transformers.AutoModel.from_pretrained(shelf.encoder("whisper")).encoder
    stock.config.max_source_positions = 10
    stock.embed_positions = torch.nn.Embedding.from_pretrained(stock.embed_positions.weight[:10])
    one = whisper_on(stock, transformers.WhisperFeatureExtractor(), 3200)
    assert_equal(both, "audio", CLIPS, stock, one, tmp_path, "encoders.audio.window=0.2", "encoders.audio.train=frozen")


@pytest.mark.parametrize("changes", [{}, tiny.STABLE, {"num_hidden_layers": 1}], ids=["base", "large", "one layer"])
def test_wav2vec2_equals_transformers_window_by_window(changes, both, shelf, tmp_path):
    stock = transformers.AutoModel.from_pretrained(folder := shelf.encoder("wav2vec2", **changes))
    overrides = [f"encoders.audio.model={folder}", "encoders.audio.window=0.6"]
    assert_equal(both, "audio", CLIPS, stock, wav2vec2_on(stock, 9600), tmp_path, *overrides)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
@torch.no_grad()
def test_real_audio_encoders_equal_transformers(name, both, tmp_path):
    stock, clips = transformers.AutoModel.from_pretrained(name), CLIPS[:1]
    if "whisper" in name:
        one = whisper_on(stock.encoder, transformers.AutoFeatureExtractor.from_pretrained(name), 480_000)
        clips = [*clips, np.tile(CLIPS[-1], 20)]  # 31 s
    else:
        one = wav2vec2_on(stock, 480_000)
    assert_equal(both, "audio", clips, stock, one, tmp_path, f"encoders.audio={{model: {name}}}")


def test_frames_are_stacked_within_each_clip(both):
    with trainer_of(both) as trainer:
        features = torch.arange(1.0, 10)[:, None]
        merged = trainer.rank.parts["audio.projector"].network.merge(features, [(1, 5), (1, 4)])
    assert merged.tolist() == [[1, 2, 3, 4], [5, 0, 0, 0], [6, 7, 8, 9]]


@given(size=st.tuples(st.integers(1, 9000), st.integers(1, 9000)), least=st.integers(1, 300), more=st.integers(0, 2000))
def test_a_grid_stays_within_its_bounds_and_keeps_the_shape_that_they_allow(size, least, more):
    (width, height), most = size, least + more
    rows, columns = closest_grid(width, height, 28, least, most)
    assert least <= rows * columns <= most
    aspect, area = max(size) / min(size), min(max(width * height / 28**2, least), most)
    if most >= 2 * least and area / aspect >= 16:  # so the short side has about four cells or more
        assert 0.85 < (columns / rows) / (width / height) < 1.18
        assert 0.6 < rows * columns / area < 1.6


def test_an_image_that_fits_keeps_its_own_resolution():
    assert closest_grid(20 * 28, 15 * 28, 28, 1, 1000) == (15, 20)
    assert closest_grid(4000, 3000, 28, 1, 300) == closest_grid(4, 3, 28, 300, 1000) == (15, 20)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("encoders.image.max_tokens=15", r"max_tokens: a tile takes 16 tokens, so it must be at least 16"),
        ("encoders.image.min_tokens=4", r"max_tokens: is required with min_tokens"),
        ("encoders.image.window=3", r"image\.window: is for audio encoders"),
        ("encoders.audio.max_tokens=3", r"audio\.max_tokens: is for image encoders"),
        ("encoders.audio.window=3", r"audio\.window: .* hears at most 0\.6 s"),
        ("encoders.image.modality=audio", r"image\.modality: is audio, but .* takes image"),
    ],
)
def test_sizes_that_an_encoder_cannot_meet_are_refused(override, message, both):
    with pytest.raises(MotleyError, match=message), trainer_of(both, override):
        pass


def test_a_published_vlms_tower_at_native_resolution_gives_the_features_that_were_planned(recipe, tmp_path):
    """This Llava keeps its class token, but a native grid has no place for one."""
    vision, text = transformers.Dinov2Config(**tiny.VISION), transformers.LlamaConfig(**tiny.TEXT)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, vision_feature_select_strategy="full")
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "llava")
    with trainer_of(recipe, f"encoders.image={{model: {tmp_path / 'llava'}, max_tokens: 30}}") as trainer:
        encoder, network = trainer.job.assembly.towers["image"].encoder, trainer.rank.parts["image.encoder"].network
        features = network(**on_device(encoder.prepare(IMAGES), torch.device("cpu")))
    assert len(features) == sum(np.prod(encoder.patches(*image.size)) for image in IMAGES)
