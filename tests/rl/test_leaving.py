"""However an engine's loop ends, its last step is saved, and the run goes on to the undisturbed one's result."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import closing
from functools import partial
from unittest.mock import patch

import pytest

from motley import MotleyError, Stopped
from motley.engine.logging.reporter import Reporter
from motley.engine.runtime.launch import launch
from motley.engine.step.optimizer import Optimizer
from motley.errors import RankFailed
from motley.rl import Engine
from tests import tiny
from tests.rl.drive import drive
from tests.rl.engines import (
    PROMPTS,
    ROLLOUT,
    as_a_context,
    assert_alike,
    assert_resumes_after_two_steps,
    fail_on_one_rank,
    opened,
    recipe_of,
    torchrun,
)


@pytest.fixture(scope="module")
def undisturbed(shelf, tmp_path_factory):
    with opened(recipe_of(shelf.llm(), tmp_path_factory.mktemp("undisturbed"))) as engine:
        return drive(engine, PROMPTS, 3)


@pytest.fixture
def recipe(shelf, tmp_path):
    return recipe_of(shelf.llm(), tmp_path / "run")


@pytest.fixture(autouse=True)
def usual_handlers():
    """Tests that run under nohup or in the background inherit others."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL, signal.SIGHUP: signal.SIG_DFL}
    previous = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in previous.items():
        signal.signal(number, handler)


def after_each_update(action):
    """It comes when the weights have changed, but the step has not been counted."""

    def step(self, *arguments, whole=Optimizer.step):
        whole(self, *arguments)
        action()

    return patch.object(Optimizer, "step", step)


def send(number):
    assert signal.getsignal(number) != signal.SIG_DFL, "the signal would end this process"
    signal.raise_signal(number)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_callers_own_work_at_once(recipe, undisturbed, number):
    with pytest.raises(Stopped) as stopped, opened(recipe) as engine:
        drive(engine, PROMPTS, 2)
        send(number)
    assert stopped.value.signal == number
    assert signal.getsignal(number) == signal.SIG_DFL
    assert_resumes_after_two_steps(recipe, undisturbed, within=0)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_within_an_update_waits_for_its_end(recipe, undisturbed, number):
    with pytest.raises(KeyboardInterrupt), opened(recipe) as engine:
        drive(engine, PROMPTS, 1)
        with after_each_update(partial(send, number)):
            drive(engine, PROMPTS, 3)
    assert_resumes_after_two_steps(recipe, undisturbed, within=0)


def test_a_second_sigterm_does_not_cut_the_way_out_short(recipe):
    """Slurm sends one to each process, and torchrun passes its own on."""
    tidied = False
    with pytest.raises(Stopped), opened(recipe):
        try:
            send(signal.SIGTERM)
        finally:
            send(signal.SIGTERM)
            tidied = True
    assert tidied


def test_a_frameworks_own_handler_stays_and_runs_between_steps(recipe):
    seen = []
    signal.signal(signal.SIGTERM, lambda *_: seen.append(engine.steps))
    with opened(recipe) as engine, after_each_update(partial(send, signal.SIGTERM)):
        drive(engine, PROMPTS, 2)
    send(signal.SIGTERM)
    assert seen == [1, 2, 2]


def test_a_process_that_the_caller_forks_still_ends_by_sigterm(recipe):
    context = multiprocessing.get_context("fork")
    started = context.Event()
    with opened(recipe):
        child = context.Process(target=lambda: (started.set(), time.sleep(60)))
        child.start()
        started.wait()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


def test_output_that_closes_within_a_step_stops_after_it(recipe, undisturbed):
    reader, writer = os.pipe()
    os.close(reader)
    reporter = Reporter()
    with open(writer, "w") as pipe, pytest.raises(Stopped) as stopped, Engine(recipe, reporter=reporter) as engine:
        drive(engine, PROMPTS, 1)
        with patch.object(sys, "stdout", pipe), after_each_update(partial(reporter.note, "hello")):
            drive(engine, PROMPTS, 3)
    assert stopped.value.signal == signal.SIGPIPE
    assert_resumes_after_two_steps(recipe, undisturbed, within=0)


def test_the_weights_of_a_step_that_failed_halfway_are_neither_used_nor_saved(recipe, undisturbed):
    with opened(recipe, "train.save_every=2") as engine:
        drive(engine, PROMPTS, 3)
        with pytest.raises(ZeroDivisionError), after_each_update(lambda: 1 / 0):
            drive(engine, PROMPTS, 4)
        for call in (engine.save, partial(engine.logprobs, [ROLLOUT]), lambda: next(engine.weights())):
            with pytest.raises(MotleyError, match="step 4 failed halfway"):
                call()
    with opened(recipe) as engine:
        assert engine.steps == 2
        assert_alike(drive(engine, PROMPTS, 3), undisturbed, within=0)


@pytest.mark.parametrize(("failing", "leaving"), [(0, as_a_context), (1, closing)])
def test_an_exception_on_one_rank_has_all_save(recipe, undisturbed, failing, leaving):
    with pytest.raises(RankFailed, match=f"(?s)rank {failing} failed.*the reward failed"):
        launch(partial(fail_on_one_rank, recipe, failing, leaving), 2)
    assert_resumes_after_two_steps(recipe, undisturbed, within=1e-5)


PREEMPTED = """
import os, signal, sys, time
from tests.rl.drive import drive
from tests.rl.engines import PROMPTS, opened

with opened(sys.argv[1]) as engine:
    drive(engine, PROMPTS, 2)
    if engine.rank == 1:
        time.sleep(1)
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(300)
    drive(engine, PROMPTS, 3)
"""


def test_sigterm_to_torchrun_saves_while_one_rank_samples_and_one_waits_for_it(recipe, undisturbed, tmp_path):
    tiny.write_recipe(tmp_path, recipe)
    (tmp_path / "loop.py").write_text(PREEMPTED)
    done = torchrun(tmp_path / "loop.py", tmp_path / "recipe.yaml")
    assert "SIGKILL" not in done.stderr
    assert_resumes_after_two_steps(recipe, undisturbed, within=1e-5)
