"""Real torchrun. It listens on every interface, so it runs in network namespaces of the test's own."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml

import motley
from motley.engine.metrics import read_metrics
from motley.engine.report import Silent
from tests.tasks.test_train import assert_same_weights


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


def torchrun(hosts, arguments, folder):
    """Two ranks on each host. Returns the exit codes, and all that was printed."""
    processes = []
    with (folder / "log").open("w") as log:
        for node, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
            command += [
                f"--nnodes={len(hosts)}",
                f"--node-rank={node}",
                "--master-addr=10.77.0.1",
                "--master-port=29500",
            ]
            own = {"GLOO_SOCKET_IFNAME": "cable", "MOTLEY_CACHE": str(folder / f"cache-{node}")}
            command += ["-m", "motley", "train", *map(str, arguments)]
            processes.append(subprocess.Popen(command, env=os.environ | own, stdout=log, stderr=log))
        try:
            return [process.wait(400) for process in processes], (folder / "log").read_text()
        finally:
            for process in processes:
                process.terminate()
                process.wait()


def test_two_hosts_equal_one_process(hosts, recipe, tmp_path):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    layout = ["encoders.image.layout.ranks=0-2", "llm.layout={pp: 2, tp: 2}", f"output={tmp_path / 'hosts'}"]
    codes, log = torchrun(hosts, [tmp_path / "recipe.yaml", *layout], tmp_path)
    assert codes == [0, 0], log
    assert log.count("step 3/3") == 1
    alone = motley.train(recipe, reporter=Silent())
    for key in ("loss", "grad_norm"):
        expected = [line[key] for line in alone.metrics]
        assert [line[key] for line in read_metrics(tmp_path / "hosts")] == pytest.approx(expected, rel=1e-5)
    assert_same_weights(tmp_path / "hosts", alone.output)


def test_a_mistake_is_printed_once(hosts, tmp_path):
    codes, log = torchrun(hosts[:1], [tmp_path / "absent.yaml"], tmp_path)
    assert codes != [0]
    assert log.count("no such recipe") == 1
