import pickle
import re
from dataclasses import replace
from pathlib import Path

import pytest

from motley import MotleyError, init
from motley import recipe as recipes
from motley.recipe.changes import result_changes
from motley.recipe.rules import idle_settings

LEAST = "llm:\n  model: owner/name\ndata:\n  train: data/train.jsonl\n"


@pytest.fixture
def load(tmp_path):
    def load(text=LEAST, *overrides, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return recipes.load(tmp_path / "recipe.yaml", overrides)

    return load


def test_paths_are_relative_to_the_recipe_and_overrides_to_the_working_directory(load, tmp_path):
    (tmp_path / "local").mkdir()
    recipe = load(LEAST + "encoders: {image: {model: local}}", "data.eval=held/*.jsonl")
    assert recipe.data.train[0].path == str(tmp_path / "data/train.jsonl")
    assert recipe.output == str(tmp_path / "runs/first")
    assert recipe.data.eval[0].path == str(Path.cwd() / "held/*.jsonl")
    assert (recipe.llm.model, recipe.encoders["image"].model) == ("owner/name", str(tmp_path / "local"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_reads_alike_however_it_was_saved(load, encoding):
    assert load(LEAST.replace("\n", "\r\n") + "# größer\r\n", encoding=encoding) == load()


def test_numbers_are_read_as_people_write_them(load):
    train = load(LEAST + "train: {lr: 1e-4, steps: 1e3, micro_tokens: 16_384, compile: auto}").train
    assert (train.lr, train.steps, train.micro_tokens, train.compile) == (0.0001, 1000, 16384, None)


@pytest.mark.parametrize(
    ("written", "ranks"), [("0-3", (0, 1, 2, 3)), ("[7]", (7,)), ("4-5,0", (0, 4, 5)), ("[3, 0-1]", (0, 1, 3))]
)
def test_ranks_are_ranges_or_lists(load, written, ranks):
    assert load(LEAST, f"llm.layout.ranks={written}").llm.layout.ranks == ranks


def test_a_saved_recipe_loads_as_it_was(load, tmp_path):
    recipe = load(
        LEAST, "llm.layout={ranks: '1-2,5', stages: [3]}", "encoders.image={model: a/b, layout: {ranks: [0]}}"
    )
    recipes.save(recipe, tmp_path / "saved.yaml")
    assert recipes.load(tmp_path / "saved.yaml") == recipes.load(recipe) == recipe


def test_an_override_takes_the_place_of_its_rival(load):
    train = load(LEAST + "train: {epochs: 2, batch_size: 4}", "train.steps=5", "train.batch_tokens=99").train
    assert (train.steps, train.epochs, train.batch_size, train.batch_tokens) == (5, None, None, 99)


def test_an_override_leaves_an_anchored_twin_alone(load):
    text = LEAST.replace("name\n", "name\n  layout: &same {tp: 2}\n") + "encoders: {image: {layout: *same}}"
    recipe = load(text, "llm.layout.tp=4")
    assert (recipe.llm.layout.tp, recipe.encoders["image"].layout.tp) == (4, 2)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("train: {batchsize: 4}", "recipe.yaml: train.batchsize: unknown key; did you mean train.batch_size?"),
        ("trian: {}", "trian: unknown key; did you mean train?"),
        ("steps: 4", "steps: unknown key; did you mean train.steps?"),
        ("encoders: {image: {projector: {marge: 2}}}", "did you mean encoders.image.projector.merge?"),
        ("train: {steps: many}", "train.steps: expected a whole number, got 'many'"),
        ("train: {steps: 1.5}", "train.steps: expected a whole number"),
        ("train: {batch_size: 0}", "train.batch_size: must be at least 1"),
        ("train: {lr: .nan}", "train.lr: expected a number"),
        ("train: {decay: fast}", "train.decay: must be cosine, linear or constant"),
        ("train: {steps: 1, epochs: 1}", "train.epochs: cannot be set together with train.steps"),
        ("train: {eval_every: 5}", "train.eval_every: needs data.eval"),
        ("train: {lr: fast, zzz: 1}", "train.zzz: unknown key; the keys here are steps, epochs, batch_size"),
        ("train: {decay_to: 1}", "train.decay_to: must be at least 0 and below 1, got 1.0"),
        ("train: {betas: 0.9}", "train.betas: expected a list of 2 values, got 0.9"),
        ("train: {trace_steps: [1, 0]}", "train.trace_steps: must be at least 1, got 0"),
        ("train: {tensorboard: 1}", "train.tensorboard: expected true or false, got 1"),
        ("train: {wandb: no}", "train.wandb: expected text, got False"),
        ("open_keys: []", "open_keys: unknown key"),
        ("train: 3", "train: expected `key: value` pairs"),
        ("version: 2", "version: must be 1"),
        ("llm: {}", "line 5, column 1: invalid YAML: the key llm is repeated"),
        ("train: [", "line 5, column 9: invalid YAML"),
        ("output: !!python/object/apply:os.getcwd []", "invalid YAML"),
        ("encoders: {image: {layout: {ranks: 4}}}", "a bare 4 is ambiguous: write [4] for that one rank, or 0-3"),
        ("encoders: {image: {layout: {ranks: 3-1}}}", "runs backwards"),
        ("encoders: {image: {layout: {ranks: 0-99999999999}}}", "past the limit"),
        ("encoders: {image: {layout: {pp: 2}}}", "encoders.image.layout.pp: is for the LLM"),
        ("encoders: {image: {train: lora, prefetch: 2}}", "encoders.image.prefetch: needs a frozen encoder"),
        ("encoders: {eye: {}}", "encoders.eye.modality: is required"),
    ],
)
def test_a_mistake_is_named(load, extra, message):
    with pytest.raises(MotleyError, match=re.escape(message)):
        load(LEAST + extra)


def test_settings_with_nothing_to_act_on_are_named(load):
    warnings = list(idle_settings(load(LEAST, "llm.train=frozen", "llm.lr=1", "llm.lora.rank=2")))
    assert [warning.split()[0] for warning in warnings] == ["llm.lr", "llm.lora"]


def test_only_changes_to_the_result_count_as_changes(load):
    faster = load(LEAST, "llm.layout.tp=2", "train.micro_tokens=9", "train.steps=9", "llm.recompute=blocks")
    assert result_changes(load(), faster) == []
    assert result_changes(load(), load(LEAST, "train.lr=0.5")) == ["train.lr: 0.0001 → 0.5"]


@pytest.mark.parametrize(
    ("override", "change"),
    [
        ("llm.config={cache: 1}", "llm.config.cache: not set → 1"),
        ("llm.config={rope: {layout: a}}", "llm.config.rope.layout: not set → a"),
        ("llm.config={sliding_window: null}", "llm.config.sliding_window: not set → None"),
        ("data.columns={output: reply}", "data.columns.output: not set → reply"),
        ("data.template_args={steps: 2}", "data.template_args.steps: not set → 2"),
        ("encoders.cache={modality: image}", "encoders.cache.modality: not set → image"),
    ],
)
def test_a_name_of_the_users_choosing_counts_although_a_harmless_key_is_spelled_alike(load, override, change):
    assert change in result_changes(load(), load(LEAST, override))


def test_a_section_is_a_dataclass_that_is_replaced_without_being_read_again(load):
    recipe = load(LEAST, "llm.layout.ranks=0-1")
    moved = replace(recipe, output="elsewhere", llm=replace(recipe.llm, layout=replace(recipe.llm.layout, ranks=(3,))))
    assert (moved.output, moved.llm.layout.ranks, moved.data) == ("elsewhere", (3,), recipe.data)
    assert pickle.loads(pickle.dumps(recipe)) == recipe


def test_init_writes_a_valid_recipe_and_overwrites_nothing(tmp_path):
    assert recipes.load(init(tmp_path)).llm.train == "lora"
    with pytest.raises(MotleyError, match="exists"):
        init(tmp_path)


@pytest.mark.parametrize("body", ["[{}]", "{{<<: [{}]}}"], ids=["lists", "merges"])
def test_aliases_that_expand_without_bound_are_refused(body, tmp_path):
    levels = [f"    a{at}: &a{at} " + body.format(", ".join([f"*a{at - 1}"] * 9)) for at in range(1, 20)]
    text = "\n".join(["data: {train: a.jsonl}", "llm:", "  model: a/b", "  config:", "    a0: &a0 {x: 1}", *levels])
    for content in (text, "llm: &self {config: *self}"):
        (file := tmp_path / "recipe.yaml").write_text(content)
        with pytest.raises(MotleyError, match=r"line \d+, column \d+: .*aliases expand to more than 1,000,000"):
            recipes.load(file)
