import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from motley import MotleyError
from motley import recipe as recipes
from motley.recipe.files import as_plain
from motley.recipe.reference import schema_text, tables_text
from motley.recipe.sections import known_keys
from motley.tasks import demo, init

ROOT = Path(__file__).parents[2]
CHECKER = jsonschema.Draft202012Validator(json.loads(schema_text()))


def test_the_reference_has_every_key_and_is_up_to_date():
    """`scripts/reference` writes it."""
    assert (ROOT / "docs" / "recipe.md").read_text(encoding="utf-8").endswith(tables_text())
    assert (ROOT / "docs" / "recipe.schema.json").read_text(encoding="utf-8") == schema_text()
    listed = re.sub(r"kind: \w+` \|", "kind` |", tables_text())  # a tag has a row for each of its values
    assert [key for key in known_keys(recipes.Recipe) if f"{key.rpartition('.')[2]}` |" not in listed] == []


def test_each_keys_help_is_a_tooltip_that_names_all_of_its_values():
    schema = json.loads(schema_text())
    for section in (schema, *schema["$defs"].values()):
        for name, key in section["properties"].items():
            choices = [choice for form in key.get("anyOf", [key]) for choice in form.get("enum", ())]
            unexplained = [choice for choice in {*choices} - {"auto", None} if f"`{choice}`" not in key["description"]]
            assert unexplained == [], name
            assert "](" not in key["description"], name


def test_the_schema_takes_the_recipes_that_motley_ships_and_writes():
    CHECKER.check_schema(CHECKER.schema)
    for text in (init.RECIPE, demo.RECIPE, *(file.read_text(encoding="utf-8") for file in ROOT.glob("recipes/*.yaml"))):
        CHECKER.validate(values := yaml.safe_load(text))
        CHECKER.validate(json.loads(json.dumps(as_plain(recipes.load(values)))))


@pytest.mark.parametrize("objective", ["simpo", {"kind": "simpo", "gamma": 0.3}])
def test_the_schema_takes_the_short_forms_of_a_plugins_objective(objective):
    values = {"llm": {"model": "a/b"}, "data": {"train": "a.jsonl"}, "objective": objective}
    CHECKER.validate(values)
    assert recipes.load(values).objective.name == "simpo"


@pytest.mark.parametrize(
    "extra",
    [
        "trian: {}",
        "layout: {tp: 2}",
        "train: {batch_size: 0}",
        "train: {lr: fast}",
        "train: {decay_to: 1}",
        "train: {betas: [0.9]}",
        "encoders: {image: {train: half}}",
        "encoders: {image: {layout: {ranks: 4}}}",
        "data: {train: [{weight: 1}]}",
        "llm: {}",
        "objective: {kind: dpo, gamma: 0.3}",
    ],
)
def test_the_schema_refuses_what_motley_refuses(extra):
    values = {"llm": {"model": "a/b"}, "data": {"train": "a.jsonl"}} | yaml.safe_load(extra)
    assert not CHECKER.is_valid(values)
    with pytest.raises(MotleyError):
        recipes.load(values)
