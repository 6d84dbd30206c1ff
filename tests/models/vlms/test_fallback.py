"""A vision-language model of no family trains the function of its stock class, on its own processor's outputs."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import motley
from motley import MotleyError
from motley import recipe as recipes
from motley.engine.checkpoint.format import Checkpoint
from motley.engine.inference import Model
from motley.engine.input.processed import model_inputs
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare
from motley.models.vlms import VLMS
from motley.models.vlms.fallback import processing
from motley.models.vlms.fallback.networks import FallbackVlm
from tests import tiny, tiny_other_vlms, videos
from tests.drill import results
from tests.oracle import BF16, error, first_step, trainer_of
from tests.runs import train
from tests.vlm_oracle import StockVlm

# Softmax ignores what is added to all keys alike, so without rotation this gradient is zero, and only rounding.
KEY_BIAS = re.compile(r"image\.encoder\..*\.k_proj\.bias")
BUFFER = re.compile(r"put_m(in|ax)$|layer_scalar$")  # Gemma 4's, which every checkpoint holds
STEADY = ("train.decay=constant", "train.warmup=0")


class Warnings(Silent):
    def __init__(self):
        self.texts = []

    def warn(self, text):
        self.texts.append(text)


@pytest.fixture(autouse=True)
def without_the_family_of_qwen3_5(monkeypatch):
    monkeypatch.delitem(VLMS, "qwen3_5")


@pytest.fixture
def recipe_of(shelf, tmp_path):
    return lambda kind, data=None: tiny.recipe(shelf.vlm(kind), None, data or shelf.data, tmp_path / "run")


def with_video(folder):
    rows = [
        tiny.chat("what<video>is this", "a cat", videos=[videos.write(folder / "a.mp4", frames=21)]),
        tiny.chat("<image> and <video>", "a dog runs", images=[tiny.noise(folder / "a.png")], videos=["b.mp4"]),
    ]
    videos.write(folder / "b.mp4", frames=40, fps=8, size=(16, 40), seed=1)
    return tiny.write_rows(folder / "videos.jsonl", rows)


def first_inputs(recipe, *overrides):
    job, _ = prepare(recipes.load(recipe, overrides), 1, Silent())
    sample = job.train.sample(0)
    return model_inputs(sample.ids, sample.items, job.assembly.inline_encoder)


@pytest.mark.parametrize("kind", tiny_other_vlms.MAKERS)
def test_inputs_loss_gradients_and_answers_are_the_stock_classes(kind, recipe_of, shelf, tmp_path):
    data = shelf.data
    if kind in tiny_other_vlms.WITH_VIDEO:
        folder = shutil.copytree(Path(data).parent, tmp_path / "data")
        data = Path(with_video(folder))
        data.write_text(data.read_text() + Path(shelf.data).read_text())
    stock = StockVlm(shelf.vlm(kind), data)
    rows = stock.rows[:6]
    loss = stock.loss(rows)
    loss.backward()

    recomputed = ("llm.recompute=blocks", "encoders.image.recompute=blocks")
    with trainer_of(recipe_of(kind, str(data)), "encoders.image.train=full", *recomputed) as trainer:
        samples = [trainer.job.train.sample(number) for number in range(len(rows))]
        given = [model_inputs(sample.ids, sample.items, trainer.job.assembly.inline_encoder) for sample in samples]
        with torch.no_grad():
            prompts = [sample.cut(sample.answers[0][0]) for sample in samples[:3]]
            answers = Model(trainer.rank).generate(prompts, 4, [399])
        metrics, gradients = first_step(trainer)

    for inputs, row in zip(given, rows, strict=True):
        expected, _ = stock.inputs(row)
        assert inputs.keys() == expected.keys() - {"video_metadata"}
        assert all(torch.equal(value, expected[name]) for name, value in inputs.items())
    for answer, row in zip(answers, rows, strict=False):
        inputs = stock.encoded(stock.messages(row)[:1], prompt=True)
        inputs.pop("video_metadata", None)
        expected = stock.model.generate(**inputs, max_new_tokens=4, do_sample=False, eos_token_id=399, pad_token_id=0)
        assert answer == [token for token in expected[0, inputs["input_ids"].shape[1] :].tolist() if token != 399]

    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-6)
    unmatched = {name: weight.grad for name, weight in stock.model.named_parameters() if weight.grad is not None}
    for name, gradient in gradients.items():
        expected = unmatched.pop(re.sub(r"^(llm|image\.encoder|image\.projector)\.", "", name), 0 * gradient)
        if KEY_BIAS.match(name) and expected.norm() < 1e-6:
            assert gradient.norm() < 1e-6, name
        else:
            assert error(gradient, expected) <= 1e-5, name
    assert not unmatched


@pytest.mark.parametrize(
    ("kind", "connector"),
    [
        ("gemma3", "multi_modal_projector"),
        ("gemma4", "embed_vision"),
        ("internvl", "projector"),
        ("mistral3", "projector"),
    ],
)
def test_lora_trains_the_language_layers_and_the_connector_resumes_and_exports(
    kind, connector, recipe_of, shelf, tmp_path
):
    recipe = recipe_of(kind)
    recipe["llm"]["train"] = "lora"
    heard = Warnings()
    whole = motley.train(recipe, [*STEADY, f"output={tmp_path / 'whole'}"], reporter=heard)
    assert any("trains through transformers" in text for text in heard.texts)
    train(recipe, *STEADY, "train.steps=1")
    assert results(train(recipe, *STEADY)) == results(whole)

    names = Checkpoint.latest(whole.output).weights.shapes()
    adapters = {name for name in names if re.fullmatch(r"llm\..*language_model\.layers\..*lora_[ab]", name)}
    others = {name for name in names.keys() - adapters if not BUFFER.search(name)}
    assert adapters and others
    assert all(name.startswith("image.projector.") and connector in name for name in others)

    folder = Path(motley.export(whole, tmp_path / "export"))
    before, after = (load_file(Path(model) / "model.safetensors") for model in (shelf.vlm(kind), folder))
    assert before.keys() == after.keys()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert any(connector in key for key in changed) and any("q_proj" in key for key in changed)
    assert not any("_tower" in key or "embed_tokens" in key for key in changed)
    stock = StockVlm(folder, shelf.data)
    held_out = motley.evaluate(whole, [f"data.eval={shelf.data}"], limit=3, reporter=Silent())
    assert held_out.loss == pytest.approx(stock.loss(stock.rows[:3]).item(), rel=1e-5)


def test_an_adapter_holds_the_connector_unless_peft_has_no_place_for_it(recipe_of, tmp_path):
    run = train(recipe_of("internvl"), "llm.train=lora", "train.steps=1", *STEADY)
    folder = Path(motley.export(run, tmp_path / "adapter", adapter=True))
    assert any("projector" in key for key in load_file(folder / "adapter_model.safetensors"))
    run = train(
        recipe_of("llava_onevision"), "llm.train=lora", "train.steps=1", *STEADY, f"output={tmp_path / 'other'}"
    )
    with pytest.raises(MotleyError, match=r"--adapter: cannot hold model\.image_newline"):
        motley.export(run, tmp_path / "refused", adapter=True)


def test_the_blocks_are_the_language_layers_though_another_part_has_as_many():
    """Janus's image tokenizer has lists of two."""
    with torch.device("meta"):
        model = transformers.JanusForConditionalGeneration(
            transformers.JanusConfig(text_config={"num_hidden_layers": 2})
        )
    assert FallbackVlm(model, depth=2, top_k=0).blocks() == list(model.model.language_model.layers)


def test_a_frozen_connector_and_a_tower_with_adapters_of_its_own(recipe_of):
    settings = ("llm.train=frozen", "encoders.image.train=lora", "encoders.image.projector.train=frozen")
    run = train(recipe_of("qwen3_5"), *settings, "train.steps=1")
    names = Checkpoint.latest(run.output).weights.shapes()
    assert names and all(re.fullmatch(r"image\.encoder\.model\.visual\.blocks\..*lora_[ab]", name) for name in names)
    assert run.metrics[0]["grad_norm/image.encoder"] > 0


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma4", ["encoders.image.train=full", "llm.recompute=blocks"]),
        ("mistral3", ["llm.train=lora"]),
        ("mllama", []),
    ],
)
def test_ranks_with_and_without_images_equal_one_process_under_fsdp(kind, settings, recipe_of):
    """In the first step some ranks' samples have no image, and in the second none has."""
    settings = [*settings, "train.batch_size=5", "train.weight_decay=0.1"]
    assert motley.verify(recipe_of(kind), settings, nproc=2, steps=2, tolerance=1e-5, reporter=Silent()).ok


def test_a_run_is_scored_and_answers(recipe_of, shelf, tmp_path):
    run = train(recipe_of("internvl"), "train.lr=0", "train.steps=1")
    stock = StockVlm(shelf.vlm("internvl"), shelf.data)
    scores = motley.evaluate(run, [f"data.eval={shelf.data}"], limit=4, reporter=Silent())
    assert scores.loss == pytest.approx(stock.loss(stock.rows[:4]).item(), rel=1e-6)
    assert scores.shuffled_exact_match is not None

    image = tiny.noise(tmp_path / "a.png")
    inputs = stock.encoded(stock.messages(tiny.chat("<image>why", images=[image])), prompt=True)
    expected = stock.model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    answer = motley.generate(run, "<image>why", image, max_new_tokens=5)
    assert answer == stock.processor.decode(expected, skip_special_tokens=True).strip()


@pytest.mark.parametrize(("kind", "bound"), [("internvl", 12), ("mistral3", 4), ("qwen3_5", 6)])
def test_max_tokens_bounds_an_image_through_its_processor(kind, bound, recipe_of, shelf, tmp_path):
    row = tiny.chat("<image>", "a", images=[tiny.noise(tmp_path / "a.png", size=(90, 100))])
    recipe = recipe_of(kind, tiny.write_rows(tmp_path / "data.jsonl", [row]))
    image_id = transformers.AutoConfig.from_pretrained(shelf.vlm(kind)).image_token_id
    unbounded = (first_inputs(recipe)["input_ids"] == image_id).sum()
    bounded = (first_inputs(recipe, f"encoders.image.max_tokens={bound}")["input_ids"] == image_id).sum()
    assert 0 < bounded <= bound < unbounded


def test_a_source_in_bf16_trains_in_bf16_and_its_export_keeps_the_dtype_and_the_bound(recipe_of, shelf, tmp_path):
    source = shutil.copytree(shelf.vlm("mistral3"), tmp_path / "source")
    transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.bfloat16).save_pretrained(source)
    recipe = recipe_of("mistral3")
    recipe["llm"]["model"] = str(source)
    settings = ("encoders.image.max_tokens=4", "encoders.image.train=full", "train.precision=bf16", "data.workers=1")
    run = train(recipe, *settings, "train.steps=1")
    folder = Path(motley.export(run, tmp_path / "export"))
    assert {weight.dtype for weight in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}
    assert transformers.AutoProcessor.from_pretrained(folder).image_processor.size.longest_edge == 16

    shutil.copyfile(folder / "processor_config.json", source / "processor_config.json")
    stock = StockVlm(source, shelf.data)
    assert run.metrics[0]["loss"] == pytest.approx(stock.loss(stock.rows[:6]).item(), rel=2 * BF16)
    assert run.metrics[0]["grad_norm/image.encoder"] > 0


@pytest.mark.parametrize(("setting", "frames"), [("max_frames=2", 2), ("fps=2.4", 5)])
def test_fps_and_max_frames_choose_the_frames(setting, frames, recipe_of, tmp_path):
    inputs = first_inputs(recipe_of("internvl", with_video(tmp_path)), f"encoders.image.{setting}")
    assert len(inputs["pixel_values"]) == frames


def test_frames_are_shrunk_as_they_are_decoded_if_together_they_are_too_large(recipe_of, tmp_path, monkeypatch):
    monkeypatch.setattr(processing, "VIDEO_PIXELS", 3 * 16 * 12)
    shapes = []
    call = transformers.InternVLVideoProcessor.__call__

    def noting(self, videos, **options):
        shapes.append(tuple(videos[0][0].shape))
        return call(self, videos, **options)

    monkeypatch.setattr(transformers.InternVLVideoProcessor, "__call__", noting)
    first_inputs(recipe_of("internvl", with_video(tmp_path)))
    assert shapes[-1] == (3, 3, 12, 16)


def test_a_count_of_tokens_that_differs_from_the_index_is_an_error(recipe_of):
    with trainer_of(recipe_of("mistral3"), "data.on_bad_sample=error") as trainer:
        trainer.job.assembly.inline_encoder.processor.image_processor.size.longest_edge = 8
        with pytest.raises(MotleyError, match=r"line \d.*gives one image 1 tokens, but gave \d+ at indexing"):
            first_step(trainer)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("llm.layout.tp=2", "llm.layout.tp: gemma3 trains through transformers"),
        ("llm.layout.pp=2", "llm.layout.pp: gemma3 trains through transformers"),
        ("llm.layout=auto", "llm.layout: the planner does not cover gemma3"),
        ("encoders.image.layout.ranks=[1]", "encoders.image.layout.ranks: .* a whole tower on each"),
        ("encoders.image.layout.tp=2", "encoders.image.layout.tp: .* a whole tower on each"),
        ("encoders.image.prefetch=1", "encoders.image.prefetch: gemma3 trains through transformers"),
        ("encoders.image.cache=features", "encoders.image.cache: gemma3 trains through transformers"),
        ("encoders.image.model=other/siglip", "encoders.image: .* no other encoder"),
        ("encoders.audio.model=other/whisper", "encoders.audio: .* no audio"),
        ("encoders.image.max_tokens=2", "encoders.image.max_tokens: .* has no means"),
        ("encoders.image.max_frames=2", "encoders.image.max_frames: .* takes no video"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(setting, cause, recipe_of):
    with pytest.raises(MotleyError, match=cause):
        prepare(recipes.load(recipe_of("gemma3"), [setting]), 2, Silent())


def test_a_clip_is_refused_by_name(recipe_of, shelf):
    with pytest.raises(MotleyError, match=r"it has .*(audio|clip).*, but this model takes none"):
        train(recipe_of("gemma4", shelf.mixed), "data.on_bad_sample=error")


def test_other_kinds_of_models_are_refused_by_name(shelf, tmp_path):
    bare = shutil.copytree(shelf.vlm("internvl"), tmp_path / "bare")
    (bare / "chat_template.jinja").unlink()
    with pytest.raises(MotleyError, match="internvl model without a chat template"):
        train(tiny.recipe(str(bare), None, shelf.data, tmp_path / "run"))

    transformers.Florence2Config().save_pretrained(tmp_path / "florence")
    with pytest.raises(MotleyError, match=r"is an encoder-decoder model \(florence2\)"):
        train(tiny.recipe(str(tmp_path / "florence"), None, shelf.data, tmp_path / "run"))

    both_ways = shelf.vlm("gemma4", use_bidirectional_attention="all")
    with pytest.raises(MotleyError, match="so it is not causal"):
        train(tiny.recipe(both_ways, None, shelf.data, tmp_path / "run"))
