"""The best checkpoint, `RUN@best`, and stopping early."""

import math
import os
import shutil
import signal

import pytest

import motley
from motley import MotleyError, Stopped
from motley.engine import trainer
from motley.engine.checkpoint.format import folder_of
from motley.engine.logging.reporter import Reporter, Silent
from tests import tiny
from tests.drill import results
from tests.engine.checkpoint.saved import steps_saved
from tests.faults import After
from tests.runs import assert_same_weights, train


def overfitting(shelf, folder):
    """Its held-out loss falls for a few steps, and then rises."""
    recipe = tiny.recipe(shelf.llm(), None, shelf.text, folder / "run", steps=30, eval_every=2, lr=1e-2, patience=2)
    recipe["data"]["eval"] = tiny.ragged(folder / "held-out", [0] * 4, seed=3)
    return recipe


@pytest.fixture(scope="module")
def stopped(shelf, tmp_path_factory):
    """A run that has stopped early, and its best step."""
    run = train(overfitting(shelf, tmp_path_factory.mktemp("stopped")))
    return run, min((line["eval_loss"], line["step"]) for line in run.metrics if "eval_loss" in line)[1]


@pytest.fixture
def scripted(shelf, tmp_path, monkeypatch):
    """Makes a recipe that is evaluated at every step, and gets these losses."""

    def scripted(*losses):
        monkeypatch.setattr(
            trainer, "evaluation_means", lambda rank, *_: {"loss": losses[rank.world.watchdog.step - 1]}
        )
        recipe = tiny.recipe(shelf.llm(), None, shelf.text, tmp_path / "run", steps=len(losses), eval_every=1)
        recipe["data"]["eval"] = shelf.text
        recipe["train"] |= {"batch_size": 1, "save_in_background": False}
        return recipe

    return scripted


def test_each_better_evaluation_takes_the_place_of_the_former_best(scripted, tmp_path):
    before_step = {}

    class Watching(Silent):
        def step(self, metrics, steps):
            before_step[metrics["step"]] = steps_saved(tmp_path / "run")

    run = motley.train(scripted(5.0, 4.0, 6.0, math.nan, 4.0, 3.0, 7.0), reporter=Watching())
    assert before_step == {1: [], 2: [1], 3: [2], 4: [2], 5: [2], 6: [2], 7: [6, 7]}
    assert run.best == folder_of(run.output, 6)


def test_patience_counts_ties_and_nan_and_a_better_loss_renews_it(scripted, capsys):
    recipe = scripted(5.0, 6.0, 4.0, 4.0, math.nan, 5.0, 3.0, 9.0)
    assert len(train(recipe, "train.patience=2").metrics) == 5
    assert len(motley.train(recipe, ["train.patience=2"], reporter=Reporter()).metrics) == 5
    assert "2 evaluations brought no better held-out loss. Raise train.patience" in capsys.readouterr().out
    run = train(recipe, "train.patience=4")
    assert (len(run.metrics), run.best.name) == (8, "step-00000007")


def test_losses_on_other_held_out_data_are_not_compared(scripted, tmp_path, capsys):
    recipe = scripted(1.0, 2.0, 9.0, 8.0, 8.5, 8.5, 1.0)
    train(recipe, "train.steps=2")
    other = tiny.ragged(tmp_path / "other", [0] * 2, seed=3)
    run = motley.train(recipe, [f"data.eval={other}", "train.patience=2"], reporter=Reporter())
    assert "data.eval has other samples" in capsys.readouterr().err
    assert (len(run.metrics), steps_saved(run), run.best.name) == (6, [2, 4, 6], "step-00000004")


def test_a_run_stops_after_its_patience_and_its_best_has_that_steps_weights(stopped):
    run, best = stopped
    assert 2 < best < 26 and steps_saved(run) == [best, best + 4] and len(run.metrics) == best + 4
    for name, step in ((f"{run.output}@best", best), (f"{run.output}/@best", best), (run, best + 4)):
        assert motley.evaluate(name, reporter=Silent()).loss == pytest.approx(run.metrics[step - 1]["eval_loss"])


def test_all_ranks_stop_together(stopped, shelf, tmp_path):
    run, best = stopped
    pipelined = train(overfitting(shelf, tmp_path), "llm.layout.pp=2", nproc=2)
    assert steps_saved(pipelined) == [best, best + 4]
    assert pipelined.metrics[-1]["eval_loss"] == pytest.approx(run.metrics[-1]["eval_loss"], rel=1e-3)


def test_patience_survives_a_signal_that_takes_the_place_of_an_evaluation(stopped, shelf, tmp_path):
    run, best = stopped
    recipe = overfitting(shelf, tmp_path)
    with pytest.raises(Stopped):  # the signal comes after one step, so the next is the last
        motley.train(recipe, reporter=After(best + 1, lambda: os.kill(os.getpid(), signal.SIGTERM)))
    assert "eval_loss" not in results(tmp_path / "run")[best + 1]
    resumed = train(recipe)
    assert results(resumed) == results(run)
    assert_same_weights(resumed.best, run.best, within=0)


def test_every_command_takes_the_best(stopped, shelf, tmp_path, capsys):
    run, best = stopped
    name, folder = f"{run.output}@best", folder_of(run.output, best)
    assert motley.generate(name, "why", max_new_tokens=8) == motley.generate(folder, "why", max_new_tokens=8)
    assert f"best checkpoint, step {best}" in motley.report(name, tmp_path).read_text()

    second = overfitting(shelf, tmp_path) | {"start_from": name}
    assert_same_weights(train(second, "train.steps=0"), folder, within=0)
    assert motley.evaluate(second, reporter=Silent()).loss == pytest.approx(run.metrics[best - 1]["eval_loss"])

    capsys.readouterr()
    assert motley.export(name, tmp_path / "best").better is None and "worse" not in capsys.readouterr().err
    assert f"Trained for {best} steps" in (tmp_path / "best" / "README.md").read_text()
    assert motley.export(run, tmp_path / "last").better == folder
    assert f"at step {best}. To export that one, give {name}" in capsys.readouterr().err


def test_a_run_without_an_evaluation_has_no_best(stopped, tmp_path):
    copy = shutil.copytree(stopped[0], tmp_path / "run")
    tiny.write_rows(copy / "metrics.jsonl", [{"step": 1, "loss": 1.0}])
    for command in (motley.evaluate, motley.report):
        with pytest.raises(MotleyError, match=r"run@best: no checkpoint .* has a held-out loss"):
            command(f"{copy}@best")
    with pytest.raises(MotleyError, match="absent: holds no checkpoint"):
        motley.evaluate(tmp_path / "absent@best")
