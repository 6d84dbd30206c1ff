import json

import PIL.Image
import pytest
import transformers

import motley
from motley import MotleyError
from motley import recipe as recipes
from motley.engine.report import Silent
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
@pytest.mark.timeout(1200)
def test_the_demo_reads_digits_as_well_as_a_plain_script_and_not_when_they_are_shuffled(tmp_path):
    demo = motley.demo(tmp_path, reporter=Silent())
    assert demo.scores.exact_match >= 0.87
    assert demo.scores.shuffled_exact_match <= 0.2
    assert demo.exported.classes == ("AyaVisionForConditionalGeneration",)

    content = [{"type": "image", "image": str(demo.example)}, {"type": "text", "text": QUESTION}]
    pipeline = transformers.pipeline("image-text-to-text", str(demo.exported.folder), device="cpu")
    (answer,) = pipeline(text=[{"role": "user", "content": content}], return_full_text=False)
    assert answer["generated_text"] == motley.generate(demo.run, QUESTION, demo.example)
