"""What `eval` shows of a model's answers: its file, `--compare`, the report and the model card."""

import base64
import io
import json
import shutil
from dataclasses import replace

import PIL.Image
import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import motley
from motley import MotleyError
from motley.cli.main import app
from motley.engine.inference import Run
from motley.engine.logging.reporter import Silent
from motley.exports import model_card
from tests import tiny, videos
from tests.pages import Page
from tests.runs import train

COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}
ODD = "<script>alert(1)</script>\u2028```\n# |"


@pytest.fixture(scope="module")
def recipe(shelf, tmp_path_factory):
    """Two colours to learn. Of the held-out rows, the first will be right and the second wrong."""
    folder = tmp_path_factory.mktemp("secret-folder")
    for colour in COLOURS:
        PIL.Image.new("RGB", (8, 8), colour).save(folder / f"{colour}.png")
    rows = [tiny.chat("what", f"a {colour} cat", image=f"{colour}.png") for colour in COLOURS]
    recipe = tiny.recipe(shelf.llm(), shelf.encoder(), tiny.write_rows(folder / "data.jsonl", rows), folder / "run")
    held_out = [rows[0], tiny.chat("what", ODD, image="blue.png"), {"text": "a cat"}, {"prompt": "why"}, rows[1]]
    recipe["data"] |= {"eval": tiny.write_rows(folder / "<b>`held|out.jsonl", held_out), "prompt": f"/{ODD}"}
    recipe["data"] |= {"media_root": str(folder), "cache": str(folder / "cache")}
    recipe["train"] |= {"steps": 30, "batch_size": 2, "lr": 3e-3}
    return recipe


@pytest.fixture(scope="module")
def trained(recipe):
    return train(recipe).output


@pytest.fixture(scope="module")
def compared(trained, tmp_path_factory):
    """A copy of the run after `eval --compare --output`, with the scores and the lines."""
    run = shutil.copytree(trained, tmp_path_factory.mktemp("compared") / "run")
    scores = motley.evaluate(run, compare=True, output=run / "out.jsonl", reporter=Silent())
    return run, scores, [json.loads(line) for line in (run / "out.jsonl").read_text(encoding="utf-8").splitlines()]


def test_each_row_has_a_line_with_its_expected_and_given_answer(compared):
    _, scores, lines = compared
    assert [(line["prediction"], line["expected"], line.get("correct")) for line in lines] == [
        ("a red cat", "a red cat", True),
        ("a blue cat", ODD, False),
        (None, None, None),
        (None, None, None),
        ("a blue cat", "a blue cat", True),
    ]
    assert [line["place"].rpartition(", ")[2] for line in lines] == [f"line {n}" for n in range(1, 6)]
    assert "plain text" in lines[2]["skipped"] and "no answer" in lines[3]["skipped"]
    assert scores.exact_match == 2 / 3 and not lines[0]["cut"]


def test_the_scores_before_are_those_of_the_recipe_and_of_a_run_of_no_steps(compared, recipe, tmp_path):
    _, scores, lines = compared
    untrained = train(recipe, "train.steps=0", f"output={tmp_path / 'untrained'}")
    assert scores.before == motley.evaluate(untrained, reporter=Silent()) != replace(scores, before=None)
    assert scores.before == motley.evaluate(recipe, reporter=Silent())
    assert lines[0]["before"] == motley.generate(untrained, "what", lines[0]["media"])
    with pytest.raises(MotleyError, match="--compare: needs a run"):
        motley.evaluate(recipe, compare=True, reporter=Silent())


def test_the_command_prints_before_beside_after_and_heeds_its_limits(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    command = ["eval", str(run), "--compare", "--limit", "1"]
    rows = [line.split() for line in CliRunner().invoke(app, command).stdout.splitlines()]
    assert ["exact", "match", "0.0%", "100.0%"] in rows and ["Answering:", "1/1"] in rows

    cut = ["--json", "--max-new-tokens", "1", "--output", str(tmp_path / "out.jsonl")]
    scores = json.loads(CliRunner().invoke(app, command + cut).stdout)
    assert (scores["exact_match"], scores["before"]["samples"]) == (0, 1)
    line = json.loads((tmp_path / "out.jsonl").read_text())
    assert (line["prediction"], line["cut"]) == ("a", True)

    printed = CliRunner().invoke(app, ["generate", str(run), "--data", line["place"].partition(", ")[0]]).stdout
    assert [json.loads(line)["prediction"] for line in printed.splitlines()][:2] == ["a red cat", "a blue cat"]


def test_the_report_shows_wrong_answers_first_with_their_images_and_all_as_text(compared, trained, tmp_path):
    page = Page(motley.report(compared[0], tmp_path))
    assert [text for text in page.texts if text in ("right", "wrong")] == ["wrong", "right", "right"]
    assert (page.after("expected"), page.after("given")) == (ODD, "a blue cat")
    assert page.after("exact match") == "0.0%" and "66.7%" in page.texts
    assert "script" not in dict(page.tags)
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    for source, colour in zip(sources, ["blue", "red", "blue"], strict=True):
        content = base64.b64decode(source.removeprefix("data:image/jpeg;base64,"), validate=True)
        assert PIL.Image.open(io.BytesIO(content)).getpixel((4, 4)) == pytest.approx(COLOURS[colour], abs=3)
    assert any("`motley eval` on this run adds" in text for text in Page(motley.report(trained, tmp_path)).texts)


def test_a_video_shows_its_first_frame_and_scores_go_when_their_steps_run_again(recipe, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    data = tiny.write_rows(tmp_path / "v.jsonl", [tiny.chat("what", "a", video=videos.write(tmp_path / "a.mp4", 4))])
    motley.evaluate(run, [f"data.eval={data}"], reporter=Silent())
    assert "img" in dict(Page(motley.report(run)).tags)
    shutil.rmtree(run / "checkpoints")
    train(recipe, f"output={run}", "train.steps=1")
    assert "img" not in dict(Page(motley.report(run)).tags)


def test_a_model_card_has_the_base_the_recipe_and_the_scores_and_no_path(compared, recipe, tmp_path):
    run, scores, _ = compared
    folder = motley.export(run, tmp_path / "export").folder
    card = ModelCard.load(folder / "README.md")
    assert card.data.to_dict() == {"library_name": "transformers", "tags": ["motley"]}
    assert f"| loss | {scores.before.loss:.4f} | {scores.loss:.4f} |" in card.text
    assert f"held-out loss in training was {scores.loss:.4f}" in card.text
    assert f"| `llm` | `{recipe['llm']['model'].rpartition('/')[2]}` |" in card.text
    for file in (file for file in folder.iterdir() if file.suffix != ".safetensors"):
        assert str(tmp_path.parent) not in file.read_text() and "secret-folder" not in file.read_text(), file

    markdown = MarkdownIt().enable("table")
    (fence,) = (token for token in markdown.parse(card.text) if token.type == "fence")
    shown = yaml.safe_load(fence.content)
    assert (shown["data"]["train"], shown["data"]["prompt"]) == ([{"path": "data.jsonl"}], f"/{ODD}")
    assert (shown["train"]["lr"], shown["train"]["precision"]) == (3e-3, "auto")
    html = markdown.render(card.text)
    assert "&lt;b&gt;`held|out.jsonl; greedy decoding</code>" in html and "<script>" not in html


def test_a_base_on_the_hub_is_named_in_the_cards_metadata(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    stored = yaml.safe_load((run / "recipe.yaml").read_text())
    stored["llm"] |= {"model": "owner/name", "revision": "abc123"}  # it trained in full, so nothing is fetched
    stored["data"]["train"] = ["owner/rows"]
    (run / "recipe.yaml").write_text(yaml.safe_dump(stored))
    model_card.write_model_card(tmp_path, Run(run), is_adapter=False)
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.base_model, card.data.datasets) == (["owner/name"], ["owner/rows"])
    assert "| `owner/name` | `abc123` | in full |" in card.text
