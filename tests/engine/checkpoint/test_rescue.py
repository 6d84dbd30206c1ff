"""Whatever ends a run, its last finished step is saved, and the run goes on from there to the same result."""

import os
import signal
from functools import partial

import pytest

import motley
from motley import MotleyError
from motley.engine import trainer
from motley.engine.checkpoint.format import Checkpoint
from motley.engine.logging.metrics import read_metrics
from motley.engine.step.pipeline_stage import PipelineStage
from motley.errors import RankFailed
from tests.drill import results
from tests.faults import (
    STEPS,
    After,
    fail,
    kill_the_worker,
    run_out_of_memory,
    train_task,
    with_a_fault,
)
from tests.runs import assert_same_weights, train


def assert_goes_on_as_if_undisturbed(recipe, overrides, ranks, tmp_path, at_least):
    saved = Checkpoint.latest(tmp_path / "run")
    saved.verify()
    assert at_least <= saved.progress.step == len(read_metrics(tmp_path / "run"))
    resumed = train(recipe, *overrides, nproc=ranks)
    whole = train(recipe, *overrides, f"output={tmp_path / 'whole'}", nproc=ranks)
    assert results(resumed) == results(whole)
    assert_same_weights(resumed, whole, within=0)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("action", "message"),
    [(fail, "the first cause"), (kill_the_worker, "data worker of rank 0 was killed by SIGKILL")],
    ids=["a reporter raises", "a worker is killed"],
)
def test_a_failure_between_steps_saves(action, message, ranks, recipe, tmp_path):
    with pytest.raises((KeyError, MotleyError, RankFailed), match=message):
        motley.train(recipe, STEPS, nproc=ranks, reporter=After(2, action))
    assert_goes_on_as_if_undisturbed(recipe, STEPS, ranks, tmp_path, at_least=2)


def test_a_failure_of_one_rank_in_the_middle_of_a_step_saves_the_step_before(recipe, tmp_path, monkeypatch):
    layout = [*STEPS, "llm.layout.pp=2"]
    with monkeypatch.context() as patch, pytest.raises(MotleyError, match="ran out of memory"):
        patch.setattr(train_task, "_train", partial(with_a_fault, partial(run_out_of_memory, 3)))
        train(recipe, *layout, nproc=4)
    assert_goes_on_as_if_undisturbed(recipe, layout, 4, tmp_path, at_least=2)


def test_a_failure_of_one_process_in_the_middle_of_a_step_saves_the_step_before(recipe, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(MotleyError, match="ran out of memory"):
        patch.setattr(PipelineStage, "backward", PipelineStage.backward)  # so that both are put back
        patch.setattr(trainer.Trainer, "feed", trainer.Trainer.feed)
        run_out_of_memory()
        train(recipe, *STEPS)
    assert_goes_on_as_if_undisturbed(recipe, STEPS, 1, tmp_path, at_least=2)


def die_in_the_evaluation():
    trainer.evaluation_means = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_a_death_in_the_last_evaluation_costs_only_that(recipe, shelf, tmp_path, monkeypatch):
    evaluated = [f"data.eval={shelf.data}"]
    with monkeypatch.context() as patch, pytest.raises(RankFailed, match="SIGKILL"):
        patch.setattr(train_task, "_train", partial(with_a_fault, die_in_the_evaluation))
        train(recipe, *evaluated, nproc=2)
    assert_goes_on_as_if_undisturbed(recipe, evaluated, 2, tmp_path, at_least=3)
    assert "eval_loss" in read_metrics(tmp_path / "run")[-1]
