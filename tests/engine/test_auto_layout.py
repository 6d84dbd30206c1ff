"""`layout: auto`, `bench`, and what a run measures of itself."""

import json
import re
import subprocess
import sys

import pytest

import motley
from motley import MotleyError
from motley import recipe as recipes
from motley.engine.auto_layout import Planning
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare
from motley.hardware.machine import read_hardware
from motley.planner.search.space import Space
from motley.recipe.auto import plannable_keys
from motley.recipe.files import as_plain


@pytest.mark.parametrize("key", ["layout", "llm.layout", "encoders.image.layout"])
def test_auto_leaves_open_what_the_recipe_does_not_set(key, recipe):
    loaded = recipes.load(recipe, [f"{key}=auto", "llm.recompute=none"])
    assert set(plannable_keys(["image"])) - set(loaded.open_keys) == {"llm.recompute", "train.micro_tokens"}
    assert recipes.load(loaded) == recipes.load(as_plain(loaded)) == loaded


def test_a_layout_at_the_top_can_only_be_auto(recipe):
    with pytest.raises(MotleyError, match=re.escape("layout: can only be auto here; did you mean")):
        recipes.load(recipe, ["layout.tp=2"])


def test_auto_plans_around_what_is_set(recipe):
    overrides = ["llm.layout=auto", "encoders.image.layout={ranks: 2-3, tp: 2}", "llm.recompute=blocks"]
    chosen = prepare(recipes.load(recipe, overrides), 4, Silent())[0]
    assert (chosen.topology.encoders["image"].ranks, chosen.topology.encoders["image"].tp) == ((2, 3), 2)
    assert (chosen.recipe.llm.recompute, chosen.recipe.train.micro_tokens) == ("blocks", 120)


def test_auto_trains_in_the_best_plan_and_gives_the_result_of_one_process(recipe, tmp_path, capsys):
    del recipe["train"]["micro_tokens"]
    best = motley.plan(recipe, ["layout=auto"], gpus=2, reporter=Silent())[0]
    run = motley.train(recipe, ["layout=auto"], nproc=2)
    assert best.lines.replace("\n", "\n  ") in capsys.readouterr().out
    assert recipes.load(run.output / "recipe.yaml") == recipes.load(recipe, best.overrides)
    alone = motley.train(recipe, [f"output={tmp_path / 'alone'}"], reporter=Silent())
    assert [line["loss"] for line in run.metrics] == pytest.approx([line["loss"] for line in alone.metrics], rel=1e-5)


TRAIN_AND_LIST_PLANNER_MODULES = """
import json, sys
import motley
from motley import recipe as recipes
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare

def planner_modules():
    return [name for name in sys.modules if name.startswith("motley.planner")]

recipe = json.loads(sys.argv[1])
run = motley.train(recipe, ["llm.layout={dp: 1}", "train.steps=2"], reporter=Silent())
pipelined, _ = prepare(recipes.load(recipe, ["llm.layout.pp=2"]), 2, Silent())
found = {"steps": len(run.metrics), "stages": len(pipelined.stages), "with set layouts": planner_modules()}
prepare(recipes.load(recipe, ["layout=auto"]), 1, Silent())
print(json.dumps(found | {"with auto": planner_modules()}))
"""


def test_training_imports_the_planner_only_for_auto(recipe):
    """A process of its own trains, and balances a pipeline's stages, which needs the layers' FLOPs."""
    command = [sys.executable, "-c", TRAIN_AND_LIST_PLANNER_MODULES, json.dumps(recipe)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    found = json.loads(process.stdout)
    assert found["steps"] == found["stages"] == 2
    assert found["with set layouts"] == []
    assert "motley.planner.search.search" in found["with auto"]


def test_a_traced_step_has_each_ranks_actions_and_the_waits_that_were_logged(recipe):
    layouts = ["encoders.image.layout.ranks=[0]", "llm.layout={ranks: 1-2, pp: 2}", "train.micro_tokens=60"]
    run = motley.train(recipe, [*layouts, "train.trace_steps=[1]"], nproc=3, reporter=Silent())
    assert [file.name for file in (run.output / "traces").iterdir()] == ["step-00000001.json"]
    events = json.loads((run.output / "traces" / "step-00000001.json").read_text())["traceEvents"]
    rows = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    assert list(rows) == ["rank 0: image", "rank 1: llm stage 0", "rank 2: llm stage 1"]
    eye, first, last = ([e for e in events if e["ph"] == "X" and e["tid"] == tid] for tid in rows.values())
    assert [event["name"] for event in eye[:3]] == ["Wait: data", "Encode image 0", "Project image 0"]
    passes = [event["name"] for event in last if event["cat"] in ("forward", "backward")]
    assert passes[:3] == ["Forward 0", "Backward 0", "Forward 1"]

    line = run.metrics[0]
    for cause in ("exchange", "pipeline"):
        waits = [event["dur"] / 1e6 for event in first + last if event["name"] == f"Wait: {cause}"]
        assert waits and line[f"{cause}_wait_s"] == pytest.approx(sum(waits) / 2, abs=1e-4)
    assert line["peak_gib"] > 0.05 and line["utilisation"] > 0


def test_bench_measures_the_recipes_layout_beside_the_best_and_writes_nothing(recipe, tmp_path):
    results = motley.bench(recipe, ["llm.recompute=blocks"], top=1, steps=2, reporter=Silent())
    assert [own.predicted.as_written for own in results] == [False, True]
    run = motley.train(recipe, ["train.steps=5", f"output={tmp_path / 'other'}"], reporter=Silent())
    tokens = sum(line["tokens"] for line in run.metrics[3:])
    assert [2 * own.step_s * own.tokens_per_s for own in results] == pytest.approx([tokens] * 2)
    assert not (tmp_path / "run").exists()


def test_weights_and_biases_gets_every_step_and_the_recipe(recipe, monkeypatch, tmp_path):
    wandb, logged = pytest.importorskip("wandb"), []
    offline = {"MODE": "offline", "ERROR_REPORTING": "false", "CONFIG_DIR": tmp_path, "CACHE_DIR": tmp_path}
    for name, value in offline.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    plain = wandb.Run.finish

    def finish(run, *arguments, **named):
        logged.append((run.id, run.project, run.config["train"]["lr"], dict(run.summary)))
        plain(run, *arguments, **named)

    monkeypatch.setattr(wandb.Run, "finish", finish)
    try:
        for steps in (1, 2):
            run = motley.train(recipe, ["train.wandb=digits", f"train.steps={steps}"], reporter=Silent())
    finally:
        wandb.teardown()
    assert logged[0][:3] == logged[1][:3] == (logged[0][0], "digits", 1e-3)
    assert [summary["loss"] for *_, summary in logged] == [line["loss"] for line in run.metrics]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["llm.layout={ranks: [0]}", "encoders.image.layout={ranks: [1]}"], "no module is on rank 2 of 3"),
        (["llm.layout.tp=3"], "llm.layout.tp: 3 does not divide the model's 8 attention heads"),
        (["train.precision=fp8", "train.hardware=a100"], "train.precision: A100 has no fp8"),
    ],
)
def test_what_is_set_beside_auto_is_checked(overrides, message, recipe):
    with pytest.raises(MotleyError, match=re.escape(message)):
        motley.plan(recipe, ["layout=auto", *overrides], gpus=3, reporter=Silent())


def test_in_fp8_no_plan_cuts_a_weight_to_a_size_that_fp8_cannot_take(recipe, shelf):
    """An MLP of 80 has halves of 40."""
    overrides = [f"llm.model={shelf.llm(intermediate_size=80)}", "train.hardware=h100", "layout=auto"]
    for precision, sizes in (("bf16", {1, 2}), ("fp8", {1})):
        loaded = recipes.load(recipe, [*overrides, f"train.precision={precision}"])
        planning = Planning.of(loaded, read_hardware("h100"), Silent())
        assert {family["tp"] for family in Space(planning.predictor, 2, planning.open_keys).shapes()} == sizes


def test_fp8_is_refused_on_a_cpu(recipe):
    with pytest.raises(MotleyError, match="a CPU has no fp8"):
        motley.train(recipe, ["train.precision=fp8"], reporter=Silent())
