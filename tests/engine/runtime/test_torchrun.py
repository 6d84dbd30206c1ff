"""Real torchrun. It listens on every interface, so it runs in network namespaces of the test's own."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

import motley
from motley.engine.logging.metrics import read_metrics
from motley.engine.logging.reporter import Silent
from tests import tiny
from tests.drill import alive, descendants, wait_until
from tests.runs import assert_same_weights


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """Two hosts on one cable, at 10.77.0.1 and 10.77.0.2."""
    names = [f"motley-{os.getpid()}-{number}" for number in (1, 2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for number, name in enumerate(names, start=1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@contextmanager
def started(hosts, arguments, folder, program=("-m", "motley", "train"), options=()):
    """Two ranks on each host. All that is printed goes to `folder / "log"`."""
    processes = []
    with (folder / "log").open("w") as log:
        for node, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
            command += [f"--nnodes={len(hosts)}", f"--node-rank={node}", "--master-addr=10.77.0.1", *options]
            own = {"GLOO_SOCKET_IFNAME": "cable", "MOTLEY_CACHE": str(folder / f"cache-{node}")}
            command += [*program, *map(str, arguments)]
            processes.append(subprocess.Popen(command, env=os.environ | own, stdout=log, stderr=log))
        try:
            yield processes
        finally:
            for process in processes:
                process.terminate()
                process.wait()


def torchrun(hosts, arguments, folder, **how):
    """Returns the exit codes, and all that was printed."""
    with started(hosts, arguments, folder, **how) as processes:
        return [process.wait(400) for process in processes], (folder / "log").read_text()


# The command, with a fault on the last rank in step 3 of each attempt but the last.
FAULTY = """
import os, signal
from motley.cli.main import main
from motley.engine.trainer import Trainer

def step(self, *arguments, whole=Trainer.run_step):
    if self.progress.step == 2 and self.world.rank == self.world.everyone.size - 1:
        if (attempt := os.environ["TORCHELASTIC_RESTART_COUNT"]) == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        elif attempt == "1":
            raise KeyError("the first cause")
    return whole(self, *arguments)

Trainer.run_step = step
main()
"""


def test_two_hosts_equal_one_process_and_resume_after_a_death_and_an_exception(hosts, recipe, tmp_path):
    tiny.write_recipe(tmp_path, recipe)
    (tmp_path / "faulty.py").write_text(FAULTY)
    layout = ["encoders.image.layout.ranks=0-2", "llm.layout={pp: 2, tp: 2}", f"output={tmp_path / 'hosts'}"]
    arguments = [tmp_path / "recipe.yaml", *layout, "train.save_every=2", "train.save_in_background=false"]
    how = {"program": [tmp_path / "faulty.py", "train"], "options": ["--max-restarts=2"]}
    codes, log = torchrun(hosts, arguments, tmp_path, **how)
    assert codes == [0, 0], log
    once = ("step 1/3", "step 3/3", "error: rank 3 died in step", "error: rank 3 failed", "KeyError: 'the first cause'")
    assert [log.count(text) for text in (*once, "error: ", "Resuming after step 2")] == [1] * len(once) + [2, 2], log
    alone = motley.train(recipe, reporter=Silent())
    for key in ("loss", "grad_norm"):
        expected = [line[key] for line in alone.metrics]
        assert [line[key] for line in read_metrics(tmp_path / "hosts")] == pytest.approx(expected, rel=1e-5)
    assert_same_weights(tmp_path / "hosts", alone.output)


def test_ranks_learn_a_hub_models_commit_from_the_first(hosts, recipe, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--acme--tiny"
    shutil.copytree(recipe["llm"]["model"], repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    tiny.write_recipe(tmp_path, recipe)
    codes, log = torchrun(hosts[:1], [tmp_path / "recipe.yaml", "llm.model=acme/tiny", "train.steps=1"], tmp_path)
    assert codes == [0], log
    assert "a" * 40 in (tmp_path / "run" / "recipe.yaml").read_text()


def test_no_rank_outlives_a_killed_torchrun(hosts, recipe, tmp_path):
    tiny.write_recipe(tmp_path, recipe)
    with started(hosts[:1], [tmp_path / "recipe.yaml", "train.steps=9999", "data.workers=1"], tmp_path) as [agent]:
        wait_until(lambda: read_metrics(tmp_path / "run"))
        family = descendants(agent.pid)
        assert len(family) >= 4
        agent.kill()
        wait_until(lambda: not any(map(alive, family)), 20)


def test_a_mistake_is_printed_once(hosts, tmp_path):
    codes, log = torchrun(hosts[:1], [tmp_path / "absent.yaml"], tmp_path)
    assert codes != [0]
    assert log.count("no such recipe") == 1
