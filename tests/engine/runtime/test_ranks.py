"""What a rank holds, and how ranks start and end."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import motley
from motley import MotleyError
from motley import recipe as recipes
from motley.engine.input.collate import Collator
from motley.engine.logging.reporter import Silent
from motley.engine.model import loading as loader
from motley.engine.prepare import prepare
from motley.engine.runtime import launch
from motley.engine.runtime.consistency import check_ranks_alike
from motley.engine.runtime.world import join
from motley.engine.step.pipeline_stage import PipelineStage
from motley.engine.trainer import Trainer
from motley.errors import RankFailed
from motley.kernels.triton_operator import on_hopper
from motley.recipe import Train
from tests.faults import hanging
from tests.oracle import first_step, trainer_of


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            self.made.append((result.untyped_storage(), result.numel()))
        return result


def loading(job, launch_info):
    read, load = [], loader._load
    loader._load = lambda weight, fill: load(weight, lambda box: read.append(piece := fill(box)) or piece)
    with join(job.recipe.train, launch_info) as world, Allocations() as allocations:
        trainer = Trainer(job, world, Silent())
        held = sum(w.value().untyped_storage().nbytes() // 4 for w in trainer.rank.parts["llm"].weights)
        gather_buffers = [w.parameter.untyped_storage() for w in trainer.rank.parts["llm"].weights]
        assert not any(storage.nbytes() for storage in gather_buffers)
        largest = max(size for storage, size in allocations.made if storage not in gather_buffers)
        return world.gather((held, sum(piece.numel() for piece in read), largest))


@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_a_rank_reads_and_holds_only_its_share(init, recipe, shelf):
    del recipe["encoders"]
    overrides = [f"data.train={shelf.text}", f"llm.init={init}", "llm.layout={tp: 2, pp: 2}"]
    job, _ = prepare(recipes.load(recipe, overrides), 8, Silent())
    sizes = [parameter.numel() for parameter in job.assembly.llm.build().parameters()]
    for held, read, largest in launch.launch(partial(loading, job), 8):
        assert read <= held < 1.05 * sum(sizes) / 8
        assert largest < 1.05 * max(sizes) / 4


def test_a_rank_that_only_encodes_gets_no_tokens_and_only_its_own_images(recipe):
    job, _ = prepare(recipes.load(recipe, ["encoders.image.layout.ranks=0-1", "llm.layout.ranks=[2]"]), 3, Silent())
    samples = job.order().samples(range(6))
    steps = [Collator(job.train, job.scheduler(True), job.assembly.towers, rank)(samples) for rank in (2, 0, 1)]
    assert [bool(step.packs) for step in steps] == [True, False, False]
    assert steps[0].items == {}
    assert [sum(len(route.sent) for route in step.routes["image"].values()) for step in steps] == [0, 4 * 16, 4 * 16]


def listening(launch_info):
    """The addresses of this job's listening sockets."""
    with join(Train(device="cpu"), launch_info) as world:
        links = {os.readlink(fd) for fd in Path("/proc/self/fd").iterdir() if fd.exists()}
        tables = (Path(f"/proc/net/{name}").read_text().splitlines()[1:] for name in ("tcp", "tcp6"))
        rows = [line.split() for table in tables for line in table]
        own = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]
        return world.gather([row[1].partition(":")[0] for row in own])


@pytest.mark.skipif(not Path("/proc/net/tcp6").exists(), reason="reads Linux's socket tables")
def test_ranks_listen_on_loopback_only():
    addresses = {address for found in launch.launch(listening, 2) for address in found}
    assert addresses and addresses <= {"0100007F", "00000000000000000000000001000000"}


def failing(how, launch_info):
    with join(Train(device="cpu"), launch_info) as world:
        if world.rank == 1:
            time.sleep(0.2)
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise MotleyError("the first cause") if how == "mistake" else KeyError("the first cause")
        world.gather(None)


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("mistake", MotleyError, "^the first cause$"),
        ("bug", RankFailed, "(?s)^rank 1 failed.*KeyError: 'the first cause'"),
        ("killed", RankFailed, "^rank 1 was killed by SIGKILL$"),
    ],
)
def test_a_failure_on_one_rank_ends_all_with_the_first_cause(how, kind, message):
    with pytest.raises(kind, match=message):
        launch.launch(partial(failing, how), 3)
    assert multiprocessing.active_children() == []


@pytest.mark.parametrize(("how", "place"), [("stopped", "does not answer"), ("asleep", r"is in hanging \(.*py:\d+\)")])
def test_a_rank_that_hangs_is_named_with_its_action(how, place):
    lines = rf"  rank 1: step 0, dawdling; {place}\n  rank 0,2: step 0, summing; waits for other ranks$"
    with pytest.raises(RankFailed, match=rf"^no progress for 1 s \(train.timeout\).*\n{lines}"):
        launch.launch(partial(hanging, how, Train(device="cpu", timeout=1)), 3)
    assert multiprocessing.active_children() == []


def test_a_hang_in_a_step_names_the_plans_action(recipe, monkeypatch, capfd):
    monkeypatch.setattr(PipelineStage, "close_step", lambda stage: time.sleep(2.2))
    with trainer_of(recipe, "train.timeout=1") as trainer:
        first_step(trainer)
    assert "rank 0: step 1, Finish(module='image', stages=1); is in <lambda>" in capfd.readouterr().err


def comparing(recipe, second, launch_info):
    job, _ = prepare(recipes.load(recipe, second if launch_info.rank else ()), 2, Silent())
    with join(job.recipe.train, launch_info) as world:
        check_ranks_alike(job, world)


def test_ranks_that_read_other_recipes_data_or_models_are_refused_at_the_start(recipe, tmp_path):
    data, llm = (
        shutil.copytree(Path(path), tmp_path / name)
        for name, path in (("data", Path(recipe["data"]["train"]).parent), ("llm", recipe["llm"]["model"]))
    )
    copies = [f"data.train={data / 'data.jsonl'}", f"llm.model={llm}", "data.workers=1"]

    def compare(*more):
        launch.launch(partial(comparing, recipe, [*copies, *more]), 2)

    compare()
    with pytest.raises(MotleyError, match=r"rank 1 has train\.seed: 1, but rank 0 has 0"):
        compare("train.seed=1")
    (data / "data.jsonl").write_text((data / "data.jsonl").read_text().replace("cat", "dog"))
    with pytest.raises(MotleyError, match=r"rank 1 has other samples in data\.train"):
        compare()
    (llm / "config.json").write_text((llm / "config.json").read_text().replace("silu", "gelu"))
    with pytest.raises(MotleyError, match="rank 1 has another config"):
        compare()


@pytest.mark.parametrize(("hip", "expected"), [(None, True), ("7.0", False)])
def test_an_amd_card_is_no_hopper(hip, expected, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 4))
    assert on_hopper() is expected


def test_a_gpu_run_without_a_c_compiler_is_refused_with_that_cause(recipe, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(MotleyError, match="needs a C compiler"):
        motley.train(recipe, ["train.device=auto"])


STARVED_RANKS = """
import gc, os, sys, torch
from motley.engine.runtime.world import LaunchInfo, join
from motley.recipe import Train

def start(rank, store):
    if pid := os.fork():
        return pid
    global world, groups  # as a script's engine, they outlive the job
    with join(Train(device="cpu"), LaunchInfo(rank, 2, rank, 2, f"file://{store}", print)) as world:
        groups = [world.groups.group([[0, 1]]), world.groups.host_group([[0, 1]])]
        for thread in map(int, os.listdir("/proc/self/task")):
            os.sched_setaffinity(thread, {min(os.sched_getaffinity(0))})
            if thread != os.getpid():
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        for group in groups:
            group.sum_([torch.zeros(1)])
    names = [open(f"/proc/self/task/{thread}/comm").read() for thread in os.listdir("/proc/self/task")]
    assert not any("gloo" in name for name in names), names
    sys.exit()

gc.freeze()  # so that Python ends quickly
for job in range(3):
    pids = [start(rank, f"{sys.argv[1]}/{job}") for rank in range(2)]
    print(*(os.waitpid(pid, 0)[1] for pid in pids), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_a_script_ends_cleanly_even_if_gloos_thread_is_starved(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", STARVED_RANKS, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["0"] * 6, done.stderr
