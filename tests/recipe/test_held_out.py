import json

import jsonschema
import pytest

from motley import MotleyError
from motley import recipe as recipes
from motley.recipe.changes import result_changes
from motley.recipe.reference import schema_text
from motley.recipe.rules import idle_settings

BASE = {"llm": {"model": "a/b"}, "data": {"train": "a.jsonl"}}


@pytest.mark.parametrize("written", ["0.05", "5e-2", "5.0e-2"])
def test_a_fraction_is_a_share_of_the_training_data(written, tmp_path):
    recipe = recipes.load(BASE, [f"data.eval={written}"])
    assert (recipe.data.eval_share, recipe.data.eval_sets) == (0.05, ())
    recipes.save(recipe, tmp_path / "recipe.yaml")
    assert recipes.load(tmp_path / "recipe.yaml") == recipe


def test_the_json_schema_takes_a_share():
    checker = jsonschema.Draft202012Validator(json.loads(schema_text()))
    assert checker.is_valid(BASE | {"data": {"train": "a.jsonl", "eval": 0.05}})
    assert not checker.is_valid(BASE | {"data": {"train": "a.jsonl", "eval": 1.5}})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.eval=1.0"], "data.eval: a share of data.train is above 0 and below 1"),
        (["data.eval=-0.1"], "data.eval: a share of data.train is above 0 and below 1"),
        (["data.eval=.nan"], "data.eval: a share of data.train is above 0 and below 1"),
        (["data.eval={path: b.jsonl, wieght: 1}"], "data.eval.wieght: unknown key"),
        (["data.eval=0.1", "train.patience=2"], "train.patience: .* needs data.eval and train.eval_every"),
        (["data.eval=0.1", "train.eval_every=1", "train.patience=0"], "train.patience: must be at least 1"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(MotleyError, match=message):
        recipes.load(BASE, overrides)


def test_a_share_changes_the_result_and_held_out_files_and_patience_do_not():
    plain = recipes.load(BASE)
    with_file = recipes.load(BASE, ["data.eval=b.jsonl", "train.eval_every=1", "train.patience=2"])
    assert result_changes(plain, with_file) == []
    assert result_changes(with_file, recipes.load(BASE, ["data.eval=0.1"])) == ["data.eval: not set → 0.1"]


def test_a_seed_without_a_share_is_said_to_be_idle():
    assert list(idle_settings(recipes.load(BASE, ["data.eval=0.1", "data.eval_seed=1"]))) == []
    assert "data.eval_seed has no effect" in next(idle_settings(recipes.load(BASE, ["data.eval_seed=1"])))
