"""Tiny engines, and how to compare what they have said."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from motley.engine.logging.metrics import read_metrics
from motley.engine.logging.reporter import Silent
from motley.engine.runtime.launch_info import LaunchInfo
from motley.rl import Engine, Rollout
from tests.oracle import error
from tests.rl.drive import drive

PROMPTS = [list(range(5, 5 + length)) for length in (3, 40, 1, 17, 60, 8, 25, 2)]
ROLLOUT = Rollout([5, 6], [7, 8])


def recipe_of(model, output, **train):
    """A large eps keeps Adam from turning a gradient that is only rounding into a full step."""
    train = {"micro_tokens": 120, "lr": 1e-2, "eps": 1e-2, "tensorboard": False, "device": "cpu", **train}
    return {"llm": {"model": model}, "data": {"workers": 0}, "train": train, "output": str(output)}


def opened(recipe, *overrides, **options):
    return Engine(recipe, overrides, reporter=Silent(), **options)


def assert_alike(got, expected, within=1e-5):
    assert got["weights"].keys() == expected["weights"].keys()
    for name, tensor in expected["weights"].items():
        assert error(got["weights"][name], tensor) <= within, name
    assert got["said"]
    for mine, theirs in zip(got["said"], expected["said"][-len(got["said"]) :], strict=True):
        torch.testing.assert_close(mine, theirs, rtol=within, atol=within)


def assert_resumes_after_two_steps(recipe, undisturbed, within):
    assert [line["step"] for line in read_metrics(Path(recipe["output"]))] == [1, 2]
    with opened(recipe) as engine:
        assert engine.steps == 2
        assert_alike(drive(engine, PROMPTS, 3), undisturbed, within)


def fail_on_one_rank(recipe, failing, leaving, launch_info):
    with patch.object(LaunchInfo, "from_torchrun", lambda: launch_info), leaving(opened(recipe)) as engine:
        drive(engine, PROMPTS, 2)
        if engine.rank == failing:
            raise KeyError("the reward failed")
        drive(engine, PROMPTS, 3)  # which waits in a collective


def as_a_context(engine):
    return engine


def torchrun(*arguments):
    """Two ranks. torchrun listens on every interface, so it runs in a network namespace that has only loopback."""
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [*isolated, *launcher, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
