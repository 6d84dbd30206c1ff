"""Whole runs: the reference across a resume, the metrics, the commands on such a run, and a user's own objective."""

import json
import math
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import motley
from motley import MotleyError, objectives
from motley import recipe as recipes
from motley.cli.main import main
from motley.engine import trainer as trainers
from motley.engine.logging.reporter import Silent
from tests import tiny
from tests.objectives import rows
from tests.oracle import first_step, trainer_of
from tests.runs import assert_same_weights, train

STEADY = ("train.decay=constant", "train.warmup=0", "train.batch_size=4")


class StopAfterFirst(motley.Callback):
    def on_step(self, metrics, control):
        control.stop()


@pytest.fixture
def dpo(recipe, tmp_path):
    return rows.for_dpo(recipe, tmp_path)


def test_the_reference_is_still_the_starting_model_after_a_resume(dpo, tmp_path, monkeypatch):
    whole = train(dpo, *STEADY, "train.steps=5", f"output={tmp_path / 'whole'}")
    train(dpo, *STEADY, "train.steps=2", callbacks=[StopAfterFirst()])
    with monkeypatch.context() as patch:
        patch.setattr(trainers.Trainer, "_starting_model", lambda _: pytest.fail("scored again"))
        train(dpo, *STEADY, "train.steps=2")
    resumed = train(dpo, *STEADY, "train.steps=5", "llm.layout.cp=2", nproc=2)  # it draws pairs that have no scores yet

    assert whole.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert whole.metrics[-1]["margin"] > 0.1  # its pairs are in their second epoch
    for name in ("loss", "margin"):
        expected = [line[name] for line in whole.metrics]
        assert [line[name] for line in resumed.metrics] == pytest.approx(expected, abs=1e-5)
    assert_same_weights(resumed, whole)


def test_scoring_the_reference_shows_on_the_users_progress_bar(dpo):
    class Watching(Silent):
        def progress(self, label, done, total):
            seen.append((label, done, total))

    seen = []
    motley.train(dpo, ["train.steps=1", "train.batch_size=2"], reporter=Watching())
    assert seen == [("Reference", 1, 2), ("Reference", 2, 2)]


def test_a_starting_model_that_has_changed_cannot_score_further_pairs(dpo, tmp_path):
    first = train(dpo, "objective=cross_entropy", "train.steps=1", f"output={tmp_path / 'first'}")
    train(dpo, *STEADY, "train.steps=1", f"start_from={first.output}")
    train(dpo, "objective=cross_entropy", "train.steps=8", f"output={first.output}")
    with pytest.raises(MotleyError, match="start_from: further samples need the scores of the model that"):
        train(dpo, *STEADY, "train.steps=2", f"start_from={first.output}")


def test_a_run_on_pairs_is_evaluated_reported_exported_planned_and_scored(dpo, shelf, tmp_path, monkeypatch):
    run = train(dpo, "data.eval=0.3", "train.epochs=2", "train.eval_every=2", "llm.train=lora")
    last = run.metrics[-1]
    assert last["eval_margin"] == pytest.approx(last["eval_chosen_reward"] - last["eval_rejected_reward"], abs=1e-6)
    assert last["eval_margin"] != 0 and 0 <= last["eval_accuracy"] <= 1
    assert motley.evaluate(run, max_new_tokens=2, reporter=Silent()).samples == 5
    assert "Reward margin" in Path(motley.report(run)).read_text()
    motley.export(run, tmp_path / "export")
    assert motley.plan(dpo, gpus=2, top=1, reporter=Silent())

    output = tmp_path / "scores.jsonl"
    monkeypatch.setattr(
        sys, "argv", ["motley", "score", str(run.output), "--data", shelf.data, "--output", str(output)]
    )
    with pytest.raises(SystemExit) as ending:
        main()
    assert ending.value.code == 0
    logprobs = [value for line in rows.read_rows(output) for value in line["logprobs"]]
    scores = motley.evaluate(run, [f"data.eval={shelf.data}"], max_new_tokens=1, reporter=Silent())
    assert -sum(logprobs) / len(logprobs) == pytest.approx(scores.loss, rel=1e-5)
    assert rows.scores(run, shelf.data, "llm.layout.tp=2", nproc=2)[3]["logprobs"] == pytest.approx(
        rows.read_rows(output)[3]["logprobs"], abs=1e-5
    )


def test_a_pair_with_a_damaged_image_is_skipped(dpo, shelf, tmp_path):
    media = shutil.copytree(Path(shelf.data).parent, tmp_path / "media")
    (media / "2-0.png").write_bytes((media / "2-0.png").read_bytes()[:60])
    run = train(dpo, f"data.media_root={media}", "data.on_bad_sample=skip", "train.steps=1")
    assert (run.metrics[0]["samples"], run.metrics[0]["updated"]) == (5, True)
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_every_row_has_its_line_of_scores_and_no_file_is_overwritten(shelf, tmp_path):
    text = " ".join(tiny.WORDS * 3)
    data = tiny.write_rows(tmp_path / "data.jsonl", [{"text": text}, {"messages": 3}, tiny.chat("why", "a cat")])
    recipe = tiny.recipe(shelf.llm(), None, shelf.text, tmp_path / "run")
    split, faulty, chat = rows.scores(recipe, data, "data.max_length=20", "data.on_bad_sample=skip")
    whole = rows.scores(recipe, data, "data.on_bad_sample=skip")[0]
    assert len(split["samples"]) > 2 and split["tokens"] == whole["tokens"]
    assert split["logprobs"][:19] == pytest.approx(whole["logprobs"][:19], abs=1e-5)
    assert faulty["logprobs"] is None and faulty["place"].endswith("line 2")
    assert len(chat["logprobs"]) == len(chat["tokens"]) == 3

    (notes := tmp_path / "notes.jsonl").write_text(json.dumps({"logprobs": [1]}))
    with pytest.raises(MotleyError, match="would be overwritten"):
        rows.scores(recipe, shelf.text, output=notes)
    with pytest.raises(MotleyError, match="--top-k: must be from 1 to the model's 331 tokens"):
        rows.scores(recipe, shelf.text, top_k=400)


@pytest.fixture
def simpo(dpo, tmp_path, monkeypatch):
    """A recipe with the objective that docs/extending.md shows."""
    monkeypatch.setattr(objectives, "_REGISTERED", {})
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    (tmp_path / "simpo.py").write_text(re.search(r"## An objective.*?```python\n(.*?)```", page, re.S)[1])
    return dpo | {"plugins": [str(tmp_path / "simpo.py")], "objective": {"kind": "simpo", "gamma": 0.3}}


def test_the_docs_own_objective_has_its_formula_under_a_layout(simpo):
    comparison = motley.verify(simpo, ["llm.layout.cp=2"], nproc=2, steps=1, tolerance=1e-5, reporter=Silent())
    assert comparison.ok

    data = simpo["data"]["train"]
    other_side = tiny.write_rows(
        Path(data).with_name("rejected.jsonl"),
        [
            row | {"messages": [*row["messages"][:-1], {"role": "assistant", "content": row["rejected_response"]}]}
            for row in rows.read_rows(data)
        ],
    )
    with trainer_of(simpo) as trainer:
        metrics, _ = first_step(trainer)
        counts = [[side.supervised for side in trainer.job.train.sample(number).sequences()] for number in range(6)]
    means = [
        [sum(line["logprobs"][-count[side] :]) / count[side] for line, count in zip(lines, counts, strict=False)]
        for side, lines in enumerate(rows.scores(simpo, file) for file in (data, other_side))
    ]
    margins = 2.0 * (torch.tensor(means[0]) - torch.tensor(means[1]))
    assert metrics["loss"] == pytest.approx(-torch.nn.functional.logsigmoid(margins - 0.3).mean().item(), rel=1e-5)
    assert metrics["margin"] == pytest.approx(margins.mean().item(), abs=1e-5)
    assert recipes.load(recipes.load(simpo)).objective.arguments == {"gamma": 0.3}


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("objective=dop", "objective: must be cross_entropy, dpo, distill, grpo or simpo, got 'dop'"),
        ("objective.gama=1", "objective: simpo does not take these settings: .*'gama'"),
        ("objective={kind: dpo, bet: 1}", "objective.bet: unknown key"),
        ("objective=distill", "objective.scores: "),
        ("objective={kind: distill, scores: a.jsonl, weight: 2}", "objective.weight: must be from 0 to 1"),
    ],
)
def test_a_mistake_in_the_objectives_settings_is_named(simpo, override, problem):
    with pytest.raises(MotleyError, match=problem):
        train(simpo, override)


def test_a_teacher_may_take_images_at_another_size_but_not_other_images(recipe, shelf, tmp_path):
    data = shutil.copytree(Path(shelf.data).parent, tmp_path / "data") / "data.jsonl"
    rows.scores(recipe, shelf.data, "encoders.image.projector.merge=2", top_k=3, output=tmp_path / "teacher.jsonl")
    student = [f"data.train={data}", "objective=distill", f"objective.scores={tmp_path / 'teacher.jsonl'}"]
    assert train(recipe, *student, "train.steps=1").metrics[0]["divergence"] > 0
    tiny.noise(data.with_name("2-0.png"), size=(31, 33))
    with pytest.raises(MotleyError, match=r"none for 1 sample of 14, first for .*line 3"):
        train(recipe, *student, f"output={tmp_path / 'other'}")


def test_a_vlm_that_transformers_runs_is_scored_and_distilled(shelf, tmp_path):
    recipe = tiny.recipe(shelf.vlm("gemma3"), None, shelf.data, tmp_path / "run", steps=1)
    lines = rows.scores(recipe, shelf.data, top_k=2)[:6]
    logprobs = [value for line in lines for value in line["logprobs"]]
    (metrics,) = train(rows.for_distill(recipe, tmp_path)).metrics
    assert metrics["cross_entropy"] == pytest.approx(-sum(logprobs) / len(logprobs), rel=1e-5)
