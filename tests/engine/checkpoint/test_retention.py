"""The rolling checkpoint, the best one, and room on the disk."""

import shutil
from types import SimpleNamespace

import pytest

import motley
from motley import MotleyError
from motley.engine.checkpoint import retention, saver
from motley.engine.checkpoint.format import Checkpoint, newest_first
from motley.engine.checkpoint.retention import RollingTimer
from motley.engine.logging.reporter import Reporter, Silent
from tests import tiny
from tests.drill import results
from tests.engine.checkpoint.saved import steps_saved
from tests.runs import train


class Clock(Silent):
    """Each step takes a minute. It notes the checkpoints that a crash after each would leave."""

    def __init__(self, run):
        self.run, self.now, self.left = run, 0.0, {}

    def step(self, metrics, steps):
        self.now += 60
        self.left[metrics["step"]] = steps_saved(self.run)


@pytest.fixture
def clock(tmp_path, monkeypatch):
    clock = Clock(tmp_path / "run")
    monkeypatch.setattr(retention, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_by_default_a_crash_loses_at_most_ten_minutes_and_one_checkpoint_remains(recipe, clock):
    motley.train(recipe, ["train.steps=30", "train.save_in_background=false"], reporter=clock)
    assert all(step - max(saved, default=0) <= 10 for step, saved in clock.left.items())
    assert max(map(len, clock.left.values())) == 1 and len({*map(tuple, clock.left.values())}) <= 6
    assert steps_saved(clock.run) == [30]


def test_a_rolling_checkpoint_pushes_out_none_that_was_asked_for(recipe, clock):
    asked = ["train.steps=40", "train.save_every=12", "train.keep_checkpoints=2", "train.save_in_background=false"]
    motley.train(recipe, asked, reporter=clock)
    assert clock.left[36][:2] == [12, 24] and 24 < clock.left[36][2] < 36
    assert steps_saved(clock.run) == [36, 40]


@pytest.mark.parametrize(("step_s", "save_s"), [(1, 0.5), (20, 45), (100, 50)])
def test_the_newest_whole_checkpoint_is_never_too_old(step_s, save_s, clock):
    timer, state_of, ages = RollingTimer(10), 0.0, []
    for _ in range(3000 // step_s):
        clock.now += step_s
        if timer.due():
            timer.save_begins()
            began, clock.now = clock.now, clock.now + save_s
            timer.save_ends()
            ages.append(clock.now - state_of)
            state_of = began
    assert len(ages) >= 4 and 300 < min(ages) <= max(ages) <= 600


class Crash(Silent):
    def step(self, metrics, steps):
        if metrics["step"] == 4:
            raise SystemExit  # which saves nothing


def test_all_ranks_write_the_same_rolling_checkpoint_and_it_resumes(recipe, tmp_path):
    shared = ["train.steps=5", "train.save_minutes=1e-6", "train.save_in_background=false"]
    whole = train(recipe, "train.steps=5", f"output={tmp_path / 'whole'}", nproc=2)
    with pytest.raises(RuntimeError, match="rank 0 exited"):
        motley.train(recipe, shared, nproc=2, reporter=Crash())
    [rolling] = map(Checkpoint, newest_first(tmp_path / "run"))
    assert rolling.rolling and 1 <= rolling.progress.step <= 3
    assert results(train(recipe, *shared, nproc=2)) == results(whole)


def test_a_host_without_memory_for_a_copy_saves_without_one(recipe, monkeypatch):
    monkeypatch.setattr(saver, "host_has_room", lambda wanted: False)
    monkeypatch.setattr(saver, "StagingBuffers", None)
    assert steps_saved(train(recipe, "train.save_every=1")) == [1, 2, 3]


def test_the_best_checkpoint_on_held_out_data_is_never_removed(recipe, shelf, tmp_path):
    held_out = tiny.ragged(tmp_path / "other", [0] * 8, seed=3)
    every = ["train.save_every=5", "train.eval_every=5", "train.keep_checkpoints=1", "train.lr=1e-2"]
    run = train(recipe, *every, f"data.train={shelf.text}", f"data.eval={held_out}", "train.steps=40")
    best = min((line for line in run.metrics if "eval_loss" in line), key=lambda line: line["eval_loss"])["step"]
    assert best < 35 and steps_saved(run) == [best, 40]


def test_the_last_checkpoint_takes_the_place_of_a_worse_best(recipe, shelf):
    every = ["train.save_every=1", "train.eval_every=1", "train.keep_checkpoints=1", f"data.eval={shelf.data}"]
    assert steps_saved(train(recipe, *every)) == [3]


@pytest.mark.parametrize(
    ("overrides", "needed"),
    [
        ([], 2),
        (["train.save_minutes=0"], 1),
        (["train.save_every=1"], 6),
        (["train.save_every=1", "train.keep_checkpoints=2"], 3),
        (["llm.train=lora", "encoders.image.train=frozen"], 2),
    ],
)
def test_a_disk_too_small_for_the_checkpoints_is_refused_before_the_first_step(
    overrides, needed, recipe, tmp_path, monkeypatch, capsys
):
    overrides = [*overrides, "train.steps=6"]
    measured = train(recipe, *overrides, f"output={tmp_path / 'measured'}")
    size = sum(size for size, _ in Checkpoint.latest(measured.output).files.values())
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=int((needed - 0.2) * size)))
    with pytest.raises(MotleyError, match=f"too small. A checkpoint takes .*iB, and .* room for {needed} more"):
        train(recipe, *overrides)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=needed * size))
    motley.train(recipe, overrides, reporter=Reporter())
    assert "A checkpoint takes" in capsys.readouterr().out
