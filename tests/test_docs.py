"""The docs' own code and commands, run as they stand."""

import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import motley
from motley import MotleyError
from motley.cli.main import main
from motley.data import formats
from motley.engine.logging.reporter import Silent
from motley.models import encoders, families
from motley.models.llm.decoder import Decoder
from tests import tiny
from tests.oracle import Stock, error, first_step, trainer_of

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S | re.M)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Imports one of the examples as a module of its own. What it registers is taken out again."""
    monkeypatch.setattr(encoders, "ENCODERS", dict(encoders.ENCODERS))
    monkeypatch.setattr(families, "FAMILIES", dict(families.FAMILIES))
    monkeypatch.setattr(formats, "FORMATS", list(formats.FORMATS))
    monkeypatch.syspath_prepend(tmp_path)

    def follow(number):
        (tmp_path / f"example_{number}.py").write_text(blocks("extending.md", "python")[number])
        monkeypatch.delitem(sys.modules, f"example_{number}", raising=False)
        importlib.import_module(f"example_{number}")

    return follow


def test_an_added_encoder_trains_under_a_layout(follow, recipe, tmp_path):
    follow(0)
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "config.json").write_text('{"model_type": "resnet"}')
    overrides = [f"encoders.image.model={tmp_path / 'own'}", "encoders.image.layout.ranks=0-1"]
    comparison = motley.verify(recipe, overrides, nproc=3, tolerance=1e-5, reporter=Silent())
    assert comparison.ok and comparison.gradients["image.encoder"].weight.startswith("image.encoder.linear.")
    assert motley.plan(recipe, overrides, gpus=2, top=1, reporter=Silent())


def test_an_added_family_equals_transformers(follow, shelf, tmp_path):
    follow(1)
    with trainer_of(tiny.recipe(shelf.llm("arcee"), None, shelf.text, tmp_path / "run")) as trainer:
        assert isinstance(trainer.rank.parts["llm"].network, Decoder)
        loss, expected = (stock := Stock(trainer)).gradients(stock.rows[:6], tmp_path)
        metrics, gradients = first_step(trainer)
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    assert max(error(gradients[name], wanted) for name, wanted in expected.items()) <= 1e-5


def test_an_added_format_is_read_and_its_mistakes_are_placed(follow, shelf, tmp_path):
    follow(2)
    (file := tmp_path / "own.txt").write_text("# pairs\nwhat is this => a cat\n\nwhy\nand this => a dog\n")
    recipe = tiny.recipe(shelf.llm(), None, str(file), tmp_path / "run")
    with pytest.raises(MotleyError, match="line 4: no arrow"):
        motley.index(recipe, reporter=Silent())
    views = motley.inspect(recipe, ["data.on_bad_sample=skip"], reporter=Silent())
    assert [view.supervised for view in views] == [["a cat<|im_end|>"], ["a dog<|im_end|>"]]


LFM2 = {"layer_types": ["conv", "full_attention", "conv", "conv"], "block_multiple_of": 16}


def test_an_added_block_equals_transformers(follow, shelf, tmp_path):
    follow(3)
    with trainer_of(tiny.recipe(shelf.llm("lfm2", **LFM2), None, shelf.text, tmp_path / "run")) as trainer:
        assert isinstance(trainer.rank.parts["llm"].network, Decoder)
        stock = Stock(trainer)
        loss, expected = stock.gradients(stock.rows[:6], tmp_path)
        metrics, gradients = first_step(trainer)
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    assert "llm.layers.0.conv.taps" in expected
    assert max(error(gradients[name], wanted) for name, wanted in expected.items()) <= 1e-5


def test_an_added_block_is_planned_and_refuses_by_name_what_it_does_not_describe(follow, shelf, tmp_path):
    follow(3)
    recipe = tiny.recipe(shelf.llm("lfm2", **LFM2), None, shelf.text, tmp_path / "run", steps=1)
    assert motley.plan(recipe, gpus=4, top=1, reporter=Silent())
    with pytest.raises(MotleyError, match=r"llm\.layout\.cp: the model's conv block mixes tokens"):
        motley.train(recipe, ["llm.layout.cp=2"], nproc=2, reporter=Silent())
    motley.train(recipe, reporter=Silent())
    with pytest.raises(MotleyError, match="its conv block keeps no cache"):
        motley.generate(tmp_path / "run", "what is this")


@pytest.mark.slow
def test_a_block_from_a_plugin_trains_under_pp_and_dp_from_the_command_line(shelf, tmp_path):
    (tmp_path / "lfm2.py").write_text(blocks("extending.md", "python")[3])
    (tmp_path / "train.jsonl").write_text(Path(shelf.text).read_text())
    recipe = yaml.safe_load(*blocks("extending.md", "yaml"))
    recipe["llm"]["model"] = shelf.llm("lfm2", **LFM2)
    recipe["train"] = {"batch_size": 6, "micro_tokens": 120, "device": "cpu", "tensorboard": False}
    tiny.write_recipe(tmp_path, recipe)
    commands = "".join(blocks("extending.md", "sh")).splitlines()
    for command in [*commands, "motley verify recipe.yaml llm.layout.dp=2 --nproc 2"]:
        done = subprocess.run(
            [sys.executable, "-m", *shlex.split(command)], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "trains through transformers" not in done.stdout + done.stderr
    assert (tmp_path / "my-model" / "model.safetensors").exists()


def test_the_tutorial_leads_from_a_table_to_an_export(shelf, tmp_path, monkeypatch, capsys):
    """Only its model is exchanged, for a tiny one."""
    monkeypatch.chdir(tmp_path)
    exec(*blocks("tutorial.md", "python"), {})
    assert Path("data/train.csv").read_text().startswith(*blocks("tutorial.md", "csv"))
    recipe = yaml.safe_load(*blocks("tutorial.md", "yaml"))
    recipe["llm"]["model"] = shelf.vlm("idefics3")
    tiny.write_recipe(tmp_path, recipe)
    for command in "".join(blocks("tutorial.md", "sh")).splitlines():
        monkeypatch.setattr(sys, "argv", shlex.split(command))
        with pytest.raises(SystemExit) as ending:
            main()
        assert ending.value.code == 0, command
    assert "⟦ 1<end_of_utterance>⟧" in capsys.readouterr().out
    assert Path("runs/digits/report.html").exists() and Path("my-model/model.safetensors").exists()


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target
