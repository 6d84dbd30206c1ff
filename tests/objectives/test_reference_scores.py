"""The reference's scores outlive a job that ends before the first checkpoint, but never a change of what made them."""

import math
import shutil
import signal
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

import motley
from motley import Stopped
from motley.engine import reference
from motley.engine.step.update import Updater
from motley.errors import RankFailed
from tests.faults import Counting
from tests.objectives import rows
from tests.runs import assert_same_weights, train

PAIRS = 14
SETTINGS = ("train.epochs=1", "train.micro_tokens=60")  # the pairs are scored in several batches


@pytest.fixture
def dpo(recipe, tmp_path):
    """With its own copies of the LLM and the images."""
    dpo = rows.for_dpo(recipe, tmp_path)
    dpo["data"]["media_root"] = str(shutil.copytree(dpo["data"]["media_root"], tmp_path / "media"))
    dpo["llm"]["model"] = str(shutil.copytree(dpo["llm"]["model"], tmp_path / "llm"))
    return dpo


def fail_in_the_first_step(recipe):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Updater, "agree_and_update", lambda *_: 1 / 0)
        train(recipe, *SETTINGS)


def scored_by_the_next_job(recipe, tmp_path, *overrides, nproc=None):
    """That job must give what it gives in a new folder: bit for bit, if it has the same settings as those before."""
    counting = Counting(tmp_path / "count")
    run = motley.train(recipe, [*SETTINGS, *overrides], nproc=nproc, reporter=counting)
    fresh = train(recipe, *SETTINGS, *overrides, f"output={tmp_path / 'fresh'}", nproc=nproc)
    within = 1e-5 if overrides else 0
    expected = [line["loss"] for line in fresh.metrics]
    assert expected[0] == pytest.approx(math.log(2), abs=1e-6)
    assert [line["loss"] for line in run.metrics] == pytest.approx(expected, rel=0, abs=within)
    assert_same_weights(run, fresh, within)
    return counting.scored


@pytest.mark.parametrize("nproc", [1, 2])
def test_sigterm_keeps_what_has_been_scored(dpo, tmp_path, nproc):
    stopping = Counting(tmp_path / "first count", signal_after=2)
    with pytest.raises(Stopped) as stopped:
        motley.train(dpo, SETTINGS, nproc=nproc, reporter=stopping)
    assert stopped.value.signal == signal.SIGTERM
    assert 2 <= stopping.scored < PAIRS
    assert scored_by_the_next_job(dpo, tmp_path, nproc=nproc) == PAIRS - stopping.scored


def test_a_killed_job_leaves_the_scores_of_its_last_save(dpo, tmp_path):
    killing = Counting(tmp_path / "first count", signal_after=PAIRS, number=signal.SIGKILL)
    with pytest.raises(RankFailed, match="SIGKILL"):
        motley.train(dpo, [*SETTINGS, "train.save_minutes=1e-9"], nproc=2, reporter=killing)
    assert 0 < scored_by_the_next_job(dpo, tmp_path, nproc=2) < PAIRS


def test_a_failure_while_scoring_keeps_the_batches_before_it(dpo, tmp_path):
    def failing_after_two(rank, index, batches, whole=reference.scored_batches):
        kept.extend([*batches[0], *batches[1]])
        yield from whole(rank, index, batches[:2])
        raise ZeroDivisionError

    kept = []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(reference, "scored_batches", failing_after_two)
        train(dpo, *SETTINGS)
    assert 0 < scored_by_the_next_job(dpo, tmp_path) == PAIRS - len(kept)


def test_settings_that_mend_a_first_step_cost_no_scores(dpo, tmp_path):
    fail_in_the_first_step(dpo)
    mended = ["train.micro_tokens=90", "llm.recompute=blocks", "llm.layout.tp=2", "train.lr=1e-4", "objective.beta=1"]
    assert scored_by_the_next_job(dpo, tmp_path, *mended, nproc=2) == 0


def test_only_the_pair_whose_image_was_replaced_is_scored_again(dpo, tmp_path):
    fail_in_the_first_step(dpo)
    file = tmp_path / "media" / "2-0.png"
    Image.open(file).rotate(180).save(file)
    assert scored_by_the_next_job(dpo, tmp_path) == 1


def test_weights_that_differ_a_little_score_all_again(dpo, tmp_path):
    fail_in_the_first_step(dpo)
    file = Path(dpo["llm"]["model"]) / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * 1.001}, file)
    assert scored_by_the_next_job(dpo, tmp_path) == PAIRS


def test_another_seed_for_a_new_projector_scores_all_again(dpo, tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "LARGEST_DRIFT", math.inf)
    fail_in_the_first_step(dpo)
    assert scored_by_the_next_job(dpo, tmp_path, "train.seed=7") == PAIRS


def test_a_later_checkpoint_of_start_from_scores_all_again(dpo, tmp_path):
    earlier = ("objective=cross_entropy", "train.lr=1e-5", f"output={tmp_path / 'earlier'}")
    dpo["start_from"] = str(train(dpo, *earlier, "train.steps=1").output)
    fail_in_the_first_step(dpo)
    train(dpo, *earlier, "train.steps=2", "start_from=null")
    assert scored_by_the_next_job(dpo, tmp_path) == PAIRS


def test_scores_that_the_model_does_not_give_again_are_dropped(dpo, tmp_path):
    """As after an edit of a plugin's code."""
    fail_in_the_first_step(dpo)
    file = Path(dpo["output"]) / "reference.safetensors"
    arrays = load_file(file)
    save_file(arrays | {"train.logprobs": arrays["train.logprobs"] - 0.2}, file)
    assert scored_by_the_next_job(dpo, tmp_path) == PAIRS
