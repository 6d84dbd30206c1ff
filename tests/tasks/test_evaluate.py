import json

import numpy as np
import PIL.Image
import pytest
import soundfile
import transformers
from hypothesis import given
from hypothesis import strategies as st

import motley
from motley import MotleyError
from motley import recipe as recipes
from motley.engine.eval_scores import word_error_rate
from motley.engine.logging.reporter import Silent
from motley.tasks.demo import HELD_OUT, QUESTION, write_demo
from tests import tiny


def test_a_model_that_reads_its_images_scores_and_fails_when_they_are_shuffled(recipe, tmp_path):
    """Each colour has one sample, so another sample's image always asks for another answer."""
    colours = ["red", "blue", "white", "black"]
    for colour in colours:
        PIL.Image.new("RGB", (8, 8), colour).save(tmp_path / f"{colour}.png")
    rows = [tiny.chat("what is this", f"a {colour} cat", images=[f"{colour}.png"]) for colour in colours]
    data = tiny.write_rows(tmp_path / "data.jsonl", rows)
    run = motley.train(
        recipe, [f"data.train={data}", "train.steps=60", "train.batch_size=4", "train.lr=3e-3"], reporter=Silent()
    )

    with pytest.raises(MotleyError, match=r"add data\.eval=FILE"):
        motley.evaluate(run)
    scores = motley.evaluate(run, [f"data.eval={data}"], reporter=Silent())
    assert (scores.samples, scores.exact_match, scores.shuffled_exact_match) == (4, 1.0, 0.0)
    rows[0]["messages"][1]["content"] = "a red"
    tiny.write_rows(data, rows)
    assert motley.eval(run, [f"data.eval={data}"], limit=2, reporter=Silent()).exact_match == 0.5
    assert motley.generate(run, "what is this", tmp_path / "blue.png") == "a blue cat"
    with pytest.raises(MotleyError, match="--image: missing image"):
        motley.generate(run, "what is this", tmp_path / "green.png")
    with pytest.raises(MotleyError, match="--audio: no encoder: it has audio"):
        motley.generate(run, audio=tiny.hiss(tmp_path / "a.wav"))


def test_the_demo_holds_out_digits_that_it_does_not_train_on(tmp_path):
    recipe = recipes.load(write_demo(tmp_path))
    train, held = (
        {json.loads(line)["images"][0] for line in (tmp_path / "data" / name).read_text().splitlines()}
        for name in ("train.jsonl", "test.jsonl")
    )
    assert (len(train | held), len(held), train & held) == (1797, HELD_OUT, set())
    assert recipe.data.eval[0].path == str(tmp_path / "data" / "test.jsonl")


def test_the_demo_overwrites_nobodys_files(tmp_path):
    (tmp_path / "export").mkdir()
    with pytest.raises(MotleyError, match="would overwrite"):
        motley.demo(tmp_path)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_demo_reads_digits_as_well_as_a_plain_script_and_not_when_they_are_shuffled(tmp_path):
    scores = motley.demo(tmp_path, reporter=Silent()).scores
    assert scores.exact_match >= 0.87
    assert scores.shuffled_exact_match <= 0.2


@pytest.mark.hub
def test_a_shortened_demo_exports_a_model_that_answers_as_its_run_does(tmp_path):
    recipe, held_out = write_demo(tmp_path), tmp_path / "data" / "test.jsonl"
    recipe.write_text(recipe.read_text(encoding="utf-8").replace("steps: 140", "steps: 3"), encoding="utf-8")
    held_out.write_text("".join(held_out.read_text().splitlines(keepends=True)[:4]))
    demo = motley.demo(tmp_path, reporter=Silent())
    assert demo.exported.classes == ("AyaVisionForConditionalGeneration",)

    content = [{"type": "image", "image": str(demo.example)}, {"type": "text", "text": QUESTION}]
    pipeline = transformers.pipeline("image-text-to-text", str(demo.exported.folder), device="cpu")
    (answer,) = pipeline(text=[{"role": "user", "content": content}], return_full_text=False, max_new_tokens=8)
    assert answer["generated_text"].strip() == motley.generate(demo.run, QUESTION, demo.example, max_new_tokens=8)


def test_a_model_that_hears_transcribes_and_fails_when_the_clips_are_shuffled(both, tmp_path):
    pitches = {"red cat": 300, "blue dog": 900, "small bird": 2000, "large tree": 5000}
    for at, pitch in enumerate(pitches.values()):
        soundfile.write(tmp_path / f"{pitch}.flac", np.sin(np.arange(3000 + 2000 * at) * pitch / 2546) / 2, 16_000)
    rows = [{"audio_filepath": f"{pitch}.flac", "text": text} for text, pitch in pitches.items()]
    data = tiny.write_rows(tmp_path / "data.jsonl", rows)
    settings = [f"data.train={data}", f"data.eval={data}", "data.prompt=what", "train.steps=60", "train.batch_size=4"]
    run = motley.train(both, [*settings, "train.lr=3e-3"], reporter=Silent())
    scores = motley.evaluate(run, reporter=Silent())
    assert (scores.word_error_rate, scores.shuffled_word_error_rate, scores.shuffled_exact_match) == (0, 1, 0)
    assert motley.generate(run, audio=tmp_path / "900.flac") == "blue dog"

    rows[0]["text"], rows[1]["text"] = "Red, cat!", "a blue cat"
    tiny.write_rows(data, [*rows, {"text": "the house"}])
    scores = motley.evaluate(run, reporter=Silent())
    assert (scores.samples, scores.exact_match, scores.word_error_rate) == (5, 0.5, 2 / 9)


@given(right=st.text("abc", min_size=1, max_size=6), heard=st.text("abc", max_size=6))
def test_the_word_error_rate_counts_the_fewest_edits(right, heard):
    def edits(one, other):
        if not one or not other:
            return len(one + other)
        return min(
            edits(one[1:], other) + 1, edits(one, other[1:]) + 1, edits(one[1:], other[1:]) + (one[0] != other[0])
        )

    pairs = [(" ".join(right), ", ".join(heard).upper()), ("it's", "It’s.")]
    assert word_error_rate(pairs) == edits(right, heard) / (len(right) + 1)


def test_words_heard_in_silence_are_errors_and_silence_alone_has_no_rate():
    assert word_error_rate([("", "a cat"), ("the\tred\ndog sits", "the red-dog sits")]) == 2 / 4
    assert word_error_rate([("...", "a cat")]) is None
    assert word_error_rate([]) is None
