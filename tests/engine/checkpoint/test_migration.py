"""A run of format 2 goes on to the same result, or stops with what has changed: its tokens, or a mended fault."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import motley
from motley import MotleyError
from motley.engine import prepare
from motley.engine.checkpoint import continuation
from motley.engine.checkpoint import format as checkpoint
from motley.engine.logging.reporter import Silent
from motley.models.assembly import Pinned
from motley.models.llm import fallback
from tests import tiny
from tests.drill import results
from tests.models.llm.fallback_models import MIXTRAL, MODELS
from tests.runs import assert_same_weights, train

STORED = Path(__file__).parents[2] / "stored"
STEADY = ["train.decay=constant", "train.warmup=0"]


def begun_in_format_2(recipe, *overrides):
    """One step, stored without all that format 3 added. `tests/stored` has a run that was really made so."""
    run = train(recipe, *STEADY, *overrides, "train.steps=1").output
    (run / "run.json").unlink()
    shutil.rmtree(run / "models")
    [file] = run.glob("checkpoints/*/manifest.json")
    manifest = {key: value for key, value in json.loads(file.read_text()).items() if key not in ("sha256", "rolling")}
    manifest["format"] = 2
    file.write_text(json.dumps({**manifest, "sha256": checkpoint._digest(manifest)}))
    return run


def assert_exports_stops_and_goes_on_when_allowed(recipe, cause, *overrides):
    motley.export(recipe["output"], f"{recipe['output']}-export")
    with pytest.raises(MotleyError, match=f"(?s){cause}.*mended.*--allow-changes"):
        train(recipe, *STEADY, *overrides, "train.steps=2")
    train(recipe, *STEADY, *overrides, "train.steps=2", allow_changes=True)
    assert train(recipe, *STEADY, *overrides).metrics[2]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("falcon_h1", "scaling of its embeddings"), ("gemma3n_text", "per-layer embeddings"), ("phi3", "rotary")],
)
def test_a_model_that_trained_another_function_says_so(kind, cause, shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm(kind, **MODELS[kind]), None, shelf.text, tmp_path / "run")
    begun_in_format_2(recipe)
    assert_exports_stops_and_goes_on_when_allowed(recipe, cause)


def test_adapters_on_a_tower_are_left_behind(shelf, tmp_path, monkeypatch):
    recipe = tiny.recipe(tiny.gemma3(tmp_path / "base"), None, shelf.text, tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(fallback, "layers_of", lambda model, depth: model.model.vision_tower.encoder.layers)
        begun_in_format_2(recipe, "llm.train=lora")
    assert_exports_stops_and_goes_on_when_allowed(recipe, "adapters were on the vision tower", "llm.train=lora")


def begun_as_a_language_model(recipe, monkeypatch):
    """As 0.1.0 ran every multimodal model but LLaVA and AyaVision, and Qwen3.5 in any form."""
    as_released = Pinned(llm_alone=True, fallback_types=frozenset({"qwen3_5", "qwen3_5_text"}))
    with monkeypatch.context() as patch:
        patch.setattr(continuation, "_pinned_by_start_from", lambda recipe: as_released)
        patch.setattr(prepare, "check_keeps_all_parts", lambda assembly: None)
        return begun_in_format_2(recipe)


def test_a_multimodal_model_that_began_on_text_alone_goes_on_so(shelf, tmp_path, monkeypatch):
    recipe = tiny.recipe(shelf.vlm("gemma3"), None, shelf.text, tmp_path / "run")
    run = begun_as_a_language_model(recipe, monkeypatch)
    names = checkpoint.Checkpoint.latest(run).weights.shapes().keys()
    motley.export(run, tmp_path / "export")
    train(recipe, *STEADY, "train.steps=2")
    assert len(train(recipe, *STEADY).metrics) == 3  # by now it is a run of today's format
    assert checkpoint.Checkpoint.latest(run).weights.shapes().keys() == names
    assert all(name.startswith("llm.") for name in names)


def test_a_model_that_began_without_its_tower_still_exports_its_language_model(shelf, tmp_path, monkeypatch):
    recipe = tiny.recipe(shelf.vlm("qwen3_5"), None, shelf.text, tmp_path / "run")
    begun_as_a_language_model(recipe, monkeypatch)
    assert_exports_stops_and_goes_on_when_allowed(recipe, "export loses its tower")
    assert json.loads((tmp_path / "run-export" / "config.json").read_text())["model_type"] == "qwen3_5_text"


def test_a_model_that_began_before_it_had_a_family_goes_on_through_transformers(shelf, tmp_path, monkeypatch):
    recipe = tiny.recipe(shelf.llm("qwen3_5_text"), None, shelf.text, tmp_path / "run")
    run = begun_as_a_language_model(recipe, monkeypatch)
    assert "llm.model.layers.0.linear_attn.in_proj_qkv.weight" in checkpoint.Checkpoint.latest(run).weights.shapes()
    train(recipe, *STEADY, "train.steps=2")
    resumed = train(recipe, *STEADY)
    motley.export(run, tmp_path / "export")

    native = train(recipe, *STEADY, f"output={tmp_path / 'native'}")
    assert "llm.layers.0.delta.q.weight" in checkpoint.Checkpoint.latest(native.output).weights.shapes()
    losses = [line["loss"] for line in resumed.metrics]
    assert losses == pytest.approx([line["loss"] for line in native.metrics], rel=1e-5)
    from_each = [
        train(recipe, f"start_from={start.output}", "train.steps=1", f"output={tmp_path / name}").metrics[0]["loss"]
        for name, start in (("a", resumed), ("b", native))
    ]
    assert from_each[0] == pytest.approx(from_each[1], rel=1e-5) != losses[0]


@pytest.mark.parametrize("kind", ["llava", "aya_vision", "built"])
def test_a_run_keeps_the_images_that_it_began_with_however_often_it_resumes(kind, shelf, tmp_path, monkeypatch):
    models = (shelf.llm(), shelf.encoder()) if kind == "built" else (shelf.vlm(kind), None)
    recipe = tiny.recipe(*models, shelf.data, tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(continuation, "_pinned_by_start_from", lambda recipe: Pinned(plain_images=True))
        whole = train(recipe, *STEADY, f"data.eval={shelf.data}", f"output={tmp_path / 'whole'}")
        begun_in_format_2(recipe)
    train(recipe, *STEADY, "train.steps=2")
    resumed = train(recipe, *STEADY)  # by now it is a run of today's format
    assert_same_weights(resumed, whole, within=0)
    scores = motley.evaluate(resumed, [f"data.eval={shelf.data}"], reporter=Silent())
    assert scores.loss == pytest.approx(whole.metrics[-1]["eval_loss"], rel=1e-6)
    motley.export(resumed, tmp_path / "export")

    new = train(recipe, *STEADY, f"output={tmp_path / 'new'}")
    assert new.metrics[-1]["loss"] != whole.metrics[-1]["loss"]


def test_images_that_were_read_as_black_are_named(recipe, tmp_path):
    PIL.Image.fromarray(np.full((8, 8), 0.5, dtype=np.float32)).save(tmp_path / "a.tif")
    rows = [tiny.chat("a", "b")] * 3 + [tiny.chat("a", "b", image="a.tif")] * 12
    recipe["data"]["train"] = tiny.write_rows(tmp_path / "data.jsonl", rows)
    begun_in_format_2(recipe)
    assert_exports_stops_and_goes_on_when_allowed(recipe, "floats .* line 4")


def test_experts_that_began_without_a_balance_loss_go_on_without_one(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("mixtral", **MIXTRAL), None, shelf.text, tmp_path / "run")
    whole = train(recipe, *STEADY, "llm.balance_loss=0", f"output={tmp_path / 'whole'}")
    file = begun_in_format_2(recipe, "llm.balance_loss=0") / "recipe.yaml"
    file.write_text(file.read_text().replace("  balance_loss: 0.0\n", ""))
    train(recipe, *STEADY, "train.steps=2")
    assert results(train(recipe, *STEADY)) == results(whole)


class Warnings(Silent):
    def __init__(self):
        self.texts = []

    def warn(self, text):
        self.texts.append(text)


def stored_run_on_long(kind, tmp_path):
    """The user's recipe of a run that 0.1.0 really made. It sets no `max_length`, and its third sample was cut."""
    stored = shutil.copytree(STORED, tmp_path / "stored")
    data = str(stored / "data" / f"long-{kind}.jsonl")
    settings = {"batch_size": 1, "warmup": 0, "decay": "constant", "lr": 1e-2}
    recipe = tiny.recipe(str(stored / "llm"), None, data, stored / f"format-2-long-{kind}", **settings)
    recipe["llm"] |= {"train": "lora", "lora": {"rank": 1}}
    return recipe


def test_a_run_whose_data_gives_the_same_tokens_resumes_silently_and_keeps_its_cut(tmp_path):
    recipe = stored_run_on_long("chat", tmp_path)
    heard = Warnings()
    motley.train(recipe, ["train.steps=2"], reporter=heard)
    run = motley.train(recipe, ["train.steps=4"], reporter=heard)  # by now it is a run of today's format
    assert ["truncated to data.max_length" in text for text in heard.texts] == [True, True]  # as 0.1.0 said too

    expected = json.loads((run.output / "expected.json").read_text())
    assert [line["tokens"] for line in run.metrics] == [line["tokens"] for line in expected]
    assert [line["loss"] for line in run.metrics] == pytest.approx([line["loss"] for line in expected], rel=1e-6)
    with pytest.raises(MotleyError, match="over the model's context"):  # a new run cuts no chat unasked
        train(recipe, f"output={tmp_path / 'new'}", "data.on_bad_sample=error")


def test_a_run_whose_data_gives_other_tokens_says_so_and_goes_on_when_allowed(tmp_path):
    recipe = stored_run_on_long("text", tmp_path)
    run = Path(recipe["output"])
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    told = r"(?s)3 → 4 samples.*first differ .*long-text.jsonl, line 3.*Motley now reads it differently"
    with pytest.raises(MotleyError, match=f"{told}.*--allow-changes"):
        train(recipe, "train.steps=4")
    assert {file: file.read_bytes() for file in before} == before

    heard = Warnings()
    motley.train(recipe, ["train.steps=2"], allow_changes=True, reporter=heard)
    assert sum(bool(re.search(told, text)) for text in heard.texts) == 1
    heard = Warnings()
    metrics = motley.train(recipe, ["train.steps=4"], reporter=heard).metrics  # the change is accepted for good
    assert heard.texts == []
    assert metrics[2]["tokens"] == 4096 and metrics[3]["tokens"] > 100  # the rest of the text is no longer lost


def test_a_max_length_that_was_taken_out_of_the_recipe_is_an_edit(recipe):
    begun_in_format_2(recipe, "data.max_length=60")
    with pytest.raises(MotleyError, match=r"(?s)as tokens, they first differ.*--allow-changes"):
        train(recipe, *STEADY)
