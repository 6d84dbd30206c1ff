"""A run of format 2 goes on to the same result, or stops with the mended fault that touched it."""

import json
import shutil

import numpy as np
import PIL.Image
import pytest

import motley
from motley import MotleyError
from motley.engine import prepare
from motley.engine.checkpoint import format as checkpoint
from motley.models.llm import fallback
from tests import tiny
from tests.drill import results
from tests.models.llm.fallback_models import MIXTRAL, MODELS
from tests.runs import train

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


def test_a_model_that_is_now_refused_still_exports_its_language_model(shelf, tmp_path, monkeypatch):
    recipe = tiny.recipe(tiny.qwen3_5(tmp_path / "base"), None, shelf.text, tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(prepare, "check_keeps_all_parts", lambda assembly: None)
        begun_in_format_2(recipe)
    assert_exports_stops_and_goes_on_when_allowed(recipe, "export loses its tower")
    assert json.loads((tmp_path / "run-export" / "config.json").read_text())["model_type"] == "qwen3_5_text"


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
