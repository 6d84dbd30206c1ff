"""The real command, and signals as terminals and schedulers send them."""

import fcntl
import os
import pty
import signal
import subprocess
import sys
import termios
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from motley.engine.checkpoint.format import Checkpoint
from motley.engine.logging.metrics import read_metrics
from tests import tiny
from tests.drill import alive, descendants, wait_until

pytestmark = pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs Linux")


@contextmanager
def training(recipe, folder, ranks):
    """The launcher and all that it has started, after their first step. None of them may be left afterwards."""
    tiny.write_recipe(folder, recipe)
    command = [sys.executable, "-m", "motley", "train", folder / "recipe.yaml", "train.steps=99999", "data.workers=1"]
    with (folder / "log").open("w") as log:
        launcher = subprocess.Popen(
            [*command, f"--nproc={ranks}"],
            stdout=log,
            stderr=log,
            env=os.environ | {"TMPDIR": str(folder)},
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )
    try:
        wait_until(lambda: read_metrics(folder / "run"))
        yield launcher, (family := descendants(launcher.pid))
        wait_until(lambda: not any(map(alive, family)), 20)
    finally:
        launcher.kill()
        launcher.wait()


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGTERM, 2), (signal.SIGINT, 1)], ids=["SIGTERM", "Ctrl-C"])
def test_a_signal_to_every_process_finishes_the_step_saves_and_exits(number, ranks, recipe, tmp_path):
    with training(recipe, tmp_path, ranks) as (launcher, _):
        os.killpg(launcher.pid, number)
        assert launcher.wait(100) == 128 + number, (tmp_path / "log").read_text()
    step, log = Checkpoint.latest(tmp_path / "run").progress.step, (tmp_path / "log").read_text()
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == list(range(1, step + 1))
    assert log.count(f"Stopped after step {step} ") == 1 and "Traceback" not in log


@pytest.mark.parametrize("how", ["a second Ctrl-C", "kill -9"])
def test_no_process_outlives_the_launcher_even_if_it_hangs(how, recipe, tmp_path):
    with training(recipe, tmp_path, 2) as (launcher, family):
        assert len(family) == 6  # two helpers of multiprocessing, then the ranks, then their workers
        for process in family[-3:]:
            os.kill(process, signal.SIGSTOP)
        if how == "kill -9":
            launcher.kill()
        else:
            launcher.send_signal(signal.SIGINT)
            time.sleep(1)
            assert launcher.poll() is None
            launcher.send_signal(signal.SIGINT)
            assert launcher.wait(30) == 130
    assert Checkpoint.latest(tmp_path / "run") is None


@contextmanager
def started(recipe, folder, ranks, output, prepare=lambda: None):
    """The command, writing to this descriptor."""

    def in_the_child():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        prepare()

    command = [sys.executable, "-m", "motley", "train", tiny.write_recipe(folder, recipe), "train.steps=99999"]
    launcher = subprocess.Popen(
        [*command, "data.workers=1", f"--nproc={ranks}"],
        stdout=output,
        stderr=output,
        env=os.environ | {"TMPDIR": str(folder)},
        start_new_session=True,
        preexec_fn=in_the_child,
    )
    os.close(output)
    try:
        yield launcher
    finally:
        launcher.kill()
        launcher.wait()


def read_until_a_step(descriptor, run):
    while len(read_metrics(run)) < 2:
        assert os.read(descriptor, 2**16)


def assert_saved_its_last_step(run):
    assert Checkpoint.latest(run).progress.step == len(read_metrics(run)) >= 2


@pytest.mark.parametrize(("interrupted", "ranks"), [(True, 1), (False, 2)], ids=["Ctrl-C with tee", "head"])
def test_a_pipe_that_closes_ends_the_run_with_a_save(interrupted, ranks, recipe, tmp_path):
    reader, writer = os.pipe()
    with started(recipe, tmp_path, ranks, writer) as launcher:
        read_until_a_step(reader, tmp_path / "run")
        if interrupted:
            os.killpg(launcher.pid, signal.SIGINT)
        os.close(reader)
        assert launcher.wait(100) == 128 + (signal.SIGINT if interrupted else signal.SIGPIPE)
    assert_saved_its_last_step(tmp_path / "run")


def test_a_terminal_that_closes_ends_the_run_with_a_save(recipe, tmp_path):
    window, terminal = pty.openpty()
    with started(recipe, tmp_path, 2, terminal, lambda: fcntl.ioctl(1, termios.TIOCSCTTY, 0)) as launcher:
        read_until_a_step(window, tmp_path / "run")
        os.close(window)
        os.killpg(launcher.pid, signal.SIGHUP)  # as a shell does to its jobs
        assert launcher.wait(100) == 128 + signal.SIGHUP
    assert_saved_its_last_step(tmp_path / "run")
