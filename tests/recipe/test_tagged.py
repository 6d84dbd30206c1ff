"""A tagged union needs only its declaration. These tests declare one in a recipe of their own."""

import json
import re
from dataclasses import dataclass, replace
from typing import Literal

import jsonschema
import pytest
import yaml

from motley import MotleyError
from motley import recipe as recipes
from motley.recipe import files, reference
from motley.recipe.changes import result_changes
from motley.recipe.sections import Section, Tagged, setting
from motley.recipe.values import Amount, Count, Location

LEAST = "llm: {model: owner/name}\ndata: {train: train.jsonl}\n"


@dataclass(frozen=True, kw_only=True)
class Plain(Section):
    kind: Literal["plain"] = setting("Learns the answers.", "plain")


@dataclass(frozen=True, kw_only=True)
class Pairs(Section):
    kind: Literal["pairs"] = setting("Prefers one answer to another.", "pairs")
    margin: Amount = setting("The strength.", 0.1)
    reference: Location | None = setting("The model to stay near.")
    chunk: Count = setting("Rows at a time.", 4, changes_result=False)


@dataclass(frozen=True, kw_only=True)
class WithGoal(recipes.Recipe):
    goal: Tagged[Plain | Pairs] = setting("What is learnt.", Plain())


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "Recipe", WithGoal)
    monkeypatch.setattr(reference, "Recipe", WithGoal)

    def load(text="", *overrides):
        (tmp_path / "recipe.yaml").write_text(LEAST + text)
        return recipes.load(tmp_path / "recipe.yaml", overrides)

    return load


def fits_the_json_schema(text):
    return jsonschema.Draft202012Validator(json.loads(reference.schema_text())).is_valid(yaml.safe_load(LEAST + text))


@pytest.mark.parametrize(
    ("text", "goal"),
    [
        ("", Plain()),
        ("goal: {}", Plain()),
        ("goal: pairs", Pairs()),
        ("goal: {kind: pairs, margin: 3e-1}", Pairs(margin=0.3)),
    ],
)
def test_a_kind_stands_alone_or_with_its_settings_and_is_saved_as_it_was(text, goal, load, tmp_path):
    recipe = load(text)
    assert recipe.goal == goal
    assert fits_the_json_schema(text)
    recipes.save(recipe, tmp_path / "saved.yaml")
    assert recipes.load(tmp_path / "saved.yaml") == recipe


def test_an_override_sets_a_key_of_a_bare_kind_or_replaces_the_kind(load):
    assert load("goal: Pairs", "goal.margin=2").goal == Pairs(margin=2.0)
    assert load("goal: {kind: pairs, margin: 2}", "goal=plain").goal == Plain()
    with pytest.raises(MotleyError, match="model holds a value, not further keys"):
        load("", "llm.model.margin=2")


def test_a_path_in_a_kind_is_relative_to_the_recipe(load, tmp_path):
    assert load("goal: {kind: pairs, reference: base}").goal.reference == str(tmp_path / "base")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("goal: pears", "goal: must be plain or pairs, got 'pears'"),
        ("goal: {kind: pears}", "goal: must be plain or pairs, got 'pears'"),
        ("goal: [pairs]", "goal: expected `key: value` pairs, got \"['pairs']\""),
        ("goal: {kind: pairs, margin: -1}", "goal.margin: must be at least 0, got -1.0"),
        ("goal: {kind: pairs, margn: 1}", "goal.margn: unknown key; did you mean goal.margin?"),
        ("goal: {kind: plain, margin: 1}", "goal.margin: unknown key; the keys here are kind"),
        ("margin: 1", "margin: unknown key; did you mean goal.margin?"),
    ],
)
def test_a_mistake_is_named_at_its_key(text, message, load):
    with pytest.raises(MotleyError, match=re.escape(f"recipe.yaml: {message}") + "$"):
        load(text)
    assert not fits_the_json_schema(text)


def test_each_key_of_a_kind_says_whether_it_changes_the_result(load):
    pairs = load("goal: pairs")
    assert result_changes(pairs, replace(pairs, goal=Pairs(chunk=8))) == []
    assert result_changes(load(), pairs) == ["goal.kind: plain → pairs", "goal.margin: not set → 0.1"]


def test_the_reference_lists_each_kind_with_its_keys(load):
    assert (
        "| `goal` | `plain` | What is learnt. |  |\n"
        "| `goal.kind: plain` |  | Learns the answers. |  |\n"
        "| `goal.kind: pairs` |  | Prefers one answer to another. |  |\n"
        "| `goal.margin` | 0.1 | The strength. |  |\n"
    ) in reference.tables_text()
