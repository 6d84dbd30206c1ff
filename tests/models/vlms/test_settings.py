"""Bounds on images and videos, what is refused, and the engine's features on published VLMs."""

import shutil

import PIL.Image
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_sample_image
from transformers.video_utils import VideoMetadata

import motley
from motley import MotleyError
from motley import recipe as recipes
from motley.engine.inference import Model
from motley.engine.logging.reporter import Silent
from motley.models.assembly import assemble
from motley.schedule.media_layout import MediaSize
from tests import tiny, videos
from tests.engine.feature_cache import cached_runs
from tests.oracle import error, first_step, trainer_of
from tests.runs import assert_same_weights, train
from tests.vlm_oracle import IS_ORACLE_FOR_VIDEO, StockVlm

SIDES = st.integers(4, 150)
compares_video = pytest.mark.skipif(not IS_ORACLE_FOR_VIDEO, reason="needs transformers 5.27")


def tower_of(folder, *overrides):
    return assemble(recipes.load({"llm": {"model": folder}, "data": {"train": "none"}}, overrides)).towers["image"]


def loss_of(recipe, *overrides):
    with trainer_of(recipe, *overrides) as trainer:
        return first_step(trainer)[0]["loss"]


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl", "nemotron_h_omni", "aya_vision"])
@pytest.mark.parametrize("max_tokens", [None, 4, 14])
def test_an_image_of_any_size_takes_what_its_bounded_processor_gives_it(kind, max_tokens, shelf):
    tower = tower_of(shelf.vlm(kind), *([f"encoders.image.max_tokens={max_tokens}"] if max_tokens else []))
    processor = tower.encoder.processor

    @settings(max_examples=25)
    @given(SIDES, SIDES)
    def check(width, height):
        assume(max(width, height) <= 8 * min(width, height))
        pieces = tower.encoder.layout(MediaSize("image", width, height)).pieces
        tokens = sum(tower.projector.rows(piece.patches) for piece in pieces)
        ids = processor(text=processor.image_token, images=[PIL.Image.new("RGB", (width, height))])["input_ids"][0]
        assert tokens == list(ids).count(processor.image_token_id)
        if max_tokens and max(width, height) <= 2 * min(width, height):  # a thin one keeps a token across
            assert tokens <= max_tokens

    check()


@compares_video
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_vl", {"fps": 3, "max_frames": 6}),
        ("qwen2_5_vl", {"fps": 3, "max_frames": 6}),
        ("smolvlm", {"fps": 3, "num_frames": 6}),
    ],
)
def test_fps_and_max_frames_choose_the_frames_that_the_processor_chooses(kind, options, shelf, tmp_path):
    stock = StockVlm(shelf.vlm(kind), shelf.with_video)
    for name, value in {**options, "do_sample_frames": True}.items():
        setattr(stock.processor.video_processor, name, value)
    recipe = tiny.recipe(shelf.vlm(kind), None, shelf.with_video, tmp_path)
    bounded = loss_of(recipe, "encoders.image={fps: 3, max_frames: 6}")
    assert bounded == pytest.approx(stock.loss(stock.rows[:6]).item(), rel=1e-6)
    assert bounded != pytest.approx(loss_of(recipe), rel=1e-4)


@compares_video
@pytest.mark.parametrize(("kind", "fps"), [("qwen3_vl", 2), ("qwen2_5_vl", 2), ("smolvlm", 1)])
def test_a_list_of_frames_is_timed_as_if_the_model_had_sampled_it(kind, fps, shelf, tmp_path):
    frames = [PIL.Image.fromarray(picture) for picture in videos.pictures(3)]
    for number, frame in enumerate(frames):
        frame.save(tmp_path / f"{number}.png")
    data = tiny.write_rows(
        tmp_path / "data.jsonl", [tiny.chat("<video>why", "a", videos=[["0.png", "1.png", "2.png"]])]
    )
    stock = StockVlm(shelf.vlm(kind), data)
    metadata = VideoMetadata(total_num_frames=3, fps=fps, duration=3 / fps, frames_indices=[0, 1, 2])
    question = {"role": "user", "content": [{"type": "video", "video": frames}, {"type": "text", "text": "why"}]}
    stock.processor_options = {"do_sample_frames": False, "video_metadata": [metadata]}
    inputs = stock.encoded([question], prompt=True)
    with trainer_of(tiny.recipe(shelf.vlm(kind), None, data, tmp_path / "run")) as trainer, torch.no_grad():
        sample = trainer.job.train.sample(0)
        logits = Model(trainer.rank).logits(sample.cut(sample.answers[0][0]))
        assert error(logits, stock.model(**inputs).logits[0]) <= 1e-5


@pytest.mark.parametrize(
    ("kind", "override", "message"),
    [
        ("qwen3_vl", "encoders.image.image_size=16", "image_size: a published qwen3_vl model decides that itself"),
        ("qwen3_vl", "encoders.image.projector.merge=3", "merge: this model's own connector merges 2"),
        ("smolvlm", "encoders.image.projector.width=8", "width: this model's own connector has its sizes"),
        ("smolvlm", "encoders.image.max_tokens=3", "max_tokens: a tile takes 4 tokens"),
        ("idefics3", "encoders.image.fps=1", "fps: a published idefics3 model decides that itself"),
        (
            "qwen2_5_vl",
            "encoders.image.model=SIGLIP",
            "encoders.image: a published qwen2_5_vl model takes its own tower",
        ),
        ("qwen3_vl", "encoders.image.layout.tp=3", "tp: 3 does not divide the model's 4 attention heads"),
    ],
)
def test_what_a_published_model_cannot_take_is_refused_by_name(kind, override, message, shelf, tmp_path):
    recipe = tiny.recipe(shelf.vlm(kind), None, shelf.data, tmp_path)
    with pytest.raises(MotleyError, match=message):
        train(recipe, override.replace("SIGLIP", shelf.encoder()), nproc=3 if "tp=" in override else 1)


def test_a_video_is_refused_by_a_model_that_takes_none(shelf, tmp_path):
    with pytest.raises(MotleyError, match=r"line 2: .*a video, but this model takes none"):
        train(tiny.recipe(shelf.vlm("idefics3"), None, shelf.with_video, tmp_path))


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl", "nemotron_h_omni"])
def test_an_image_that_is_too_long_and_thin_for_the_processor_is_a_bad_sample_or_fits(kind, shelf, tmp_path):
    tiny.noise(tmp_path / "thin.png", size=(1, 900))
    data = tiny.write_rows(tmp_path / "data.jsonl", [tiny.chat("<image>", "a", images=["thin.png"])])
    recipe = tiny.recipe(shelf.vlm(kind), None, data, tmp_path / "run")
    stock = StockVlm(shelf.vlm(kind), data)
    try:
        expected = stock.loss(stock.rows).item()
    except (ValueError, ZeroDivisionError, RuntimeError):
        with pytest.raises(MotleyError, match="line 1: unsuitable image: the model cannot take it"):
            loss_of(recipe)
    else:
        assert loss_of(recipe) == pytest.approx(expected, rel=1e-6)


def test_plain_text_around_an_image_gets_the_models_markers_and_learns_no_feature(shelf, tmp_path):
    tiny.noise(tmp_path / "a.png")
    data = tiny.write_rows(tmp_path / "data.jsonl", [{"text": "the cat<image>sits", "images": ["a.png"]}])
    (view,) = motley.inspect(tiny.recipe(shelf.vlm("qwen3_vl"), None, data, tmp_path / "run"), reporter=Silent())
    assert (
        "".join(segment.text for segment in view.segments)
        == "the cat<|vision_start|><image><|vision_end|>sits<|im_end|>"
    )
    assert "<image>" not in "".join(view.supervised)


@pytest.mark.parametrize("kind", ["qwen3_vl", "smolvlm"])
def test_cached_features_of_tiles_and_frames_give_the_same_steps(kind, shelf, tmp_path):
    recipe = tiny.recipe(shelf.vlm(kind), None, shelf.with_video, tmp_path / "run")
    expected = cached_runs.run(recipe)
    cache = f"encoders.image.cache={tmp_path / 'features'}"
    cold, warm = cached_runs.run(recipe, cache), cached_runs.run(recipe, cache)
    cached_runs.assert_same(cold, expected)
    cached_runs.assert_same(warm, expected)
    assert cold.decoded and not warm.decoded


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "smolvlm"])
def test_a_run_resumes_and_a_planned_layout_trains(kind, shelf, tmp_path):
    recipe = tiny.recipe(shelf.vlm(kind), None, shelf.with_video, tmp_path / "whole", save_every=1, eps=1e-5)
    whole = train(recipe, "llm.train=lora")
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed" / "checkpoints" / "step-00000003")
    resumed = train(recipe, "llm.train=lora", f"output={tmp_path / 'resumed'}")
    assert_same_weights(resumed, whole, within=0)
    assert len(motley.plan(recipe, gpus=8, hardware="h100", top=3, reporter=Silent())) >= 3


@pytest.mark.parametrize(("kind", "depth_field"), [("qwen3_vl", "depth"), ("nemotron_h_omni", "num_hidden_layers")])
def test_verify_shrinks_a_published_model(kind, depth_field, shelf, tmp_path, capsys):
    recipe = tiny.recipe(shelf.vlm(kind), None, shelf.data, tmp_path)
    deep_tower = [f"encoders.image.config.{depth_field}=4", "encoders.image.init=random"]
    assert motley.verify(recipe, deep_tower, nproc=2, shrink=True).ok
    assert "at most 2 of each encoder" in capsys.readouterr().out


@pytest.mark.hub
@pytest.mark.slow
def test_real_smolvlm_has_the_first_loss_of_transformers(tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    photograph = PIL.Image.fromarray(load_sample_image("china.jpg"))
    photograph.crop((0, 100, 640, 250)).save(tmp_path / "wide.png")  # a row of four tiles, and the whole
    rows = [tiny.chat("<image>What is this?", "A pagoda by a lake.", images=["wide.png"]), tiny.chat("Hello", "Hi!")]
    data = tiny.write_rows(tmp_path / "data.jsonl", rows)
    stock = StockVlm(name, data)
    with torch.no_grad():
        expected = stock.loss(rows).item()
    assert loss_of(tiny.recipe(name, None, data, tmp_path / "run"), "llm.train=lora") == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.hub
@pytest.mark.slow
def test_real_smolvlm2_has_the_loss_of_transformers_on_a_video(tmp_path):
    name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    videos.write(tmp_path / "drift.mp4", frames=22, fps=10, size=(96, 64))
    rows = [tiny.chat("<video>What happens?", "A pattern drifts to the left.", videos=["drift.mp4"])]
    data = tiny.write_rows(tmp_path / "data.jsonl", rows)
    stock = StockVlm(name, data)
    with torch.no_grad():
        expected = stock.loss(rows).item()
    assert loss_of(tiny.recipe(name, None, data, tmp_path / "run"), "llm.train=lora") == pytest.approx(
        expected, rel=1e-5
    )
