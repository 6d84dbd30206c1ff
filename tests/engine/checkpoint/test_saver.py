"""Saving, damage, pruning and a full disk."""

import hashlib
import json
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import motley
from motley import MotleyError
from motley.engine.checkpoint import saver
from motley.engine.checkpoint.format import Checkpoint, folder_of, newest_first
from motley.engine.inference import Run
from motley.engine.logging.reporter import Silent
from motley.engine.trainer import Trainer
from tests.drill import results
from tests.runs import train


def seals(run, step):
    return list(Checkpoint(folder_of(Path(run), step)).files.values())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_own_reader_and_sha256_agree_with_a_sharded_checkpoint(recipe):
    run = train(recipe, "llm.layout.tp=2", nproc=4)
    folder = newest_first(run.output)[0]
    with Run(run).loaded() as model:
        expected = {weight.name: weight.value() for weight in model.rank.parts["llm"].weights}
    read = {name: torch.empty_like(weight) for name, weight in expected.items()}
    dcp.load(read, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    torch.testing.assert_close(read, expected, rtol=0, atol=0)
    contents = {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}
    assert json.loads((folder / "manifest.json").read_text())["files"] == {
        name: {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in contents.items()
    }


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_leak_into_it(recipe, tmp_path, monkeypatch):
    shared = ["train.steps=4", "train.save_every=2"]
    waited = train(recipe, *shared, "train.save_in_background=false", f"output={tmp_path / 'waited'}")
    write, released = saver.write_pieces, threading.Event()

    class Releasing(Silent):
        def step(self, metrics, steps):
            if metrics["step"] == 4:
                assert newest_first(tmp_path / "run") == []
                released.set()

    monkeypatch.setattr(saver, "write_pieces", lambda *arguments: released.wait(60) and write(*arguments))
    run = motley.train(recipe, shared, reporter=Releasing())
    assert seals(run, 2) == seals(waited, 2)
    assert ["save_pause_s" in line for line in run.metrics] == [False, False, True, False]


def flip(file):
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "a bit": ("optimizer-00001-000.safetensors", flip),
    "cut short": ("weights-00000-000.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-1])),
    "a lost shard": ("weights-00001-000.safetensors", Path.unlink),
    "no manifest": ("manifest.json", Path.unlink),
    "a wrong count": ("manifest.json", lambda f: f.write_text(f.read_text().replace('"samples": 12', '"samples": 13'))),
    "an empty manifest": ("manifest.json", lambda file: file.write_text("[]")),
}


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(recipe, tmp_path, capfd):
    train(recipe, "train.steps=2", "train.save_every=1", f"output={tmp_path / 'whole'}", nproc=2)
    for name, (file, damage) in DAMAGE.items():
        run = shutil.copytree(tmp_path / "whole", tmp_path / name)
        damage(folder_of(run, 2) / file)
        if "optimizer" not in file:
            assert Run(run).checkpoint.progress.step == 1
            with pytest.raises(MotleyError, match=file):
                Run(folder_of(run, 2))
        capfd.readouterr()
        ranks = 2 if name == "a bit" else 1
        motley.train(recipe, ["train.steps=2", f"output={run}"], nproc=ranks)
        assert ranks > 1 or f"{folder_of(run, 2) / file}: is" in capfd.readouterr().err
        assert results(run) == [pytest.approx(line, rel=1e-5) for line in results(tmp_path / "whole")]
        assert sorted(f.name[12:] for f in (run / "checkpoints").iterdir()) == ["1", "2", "2.damaged"]


def test_a_run_without_a_whole_checkpoint_is_left_as_it_is(recipe):
    run = train(recipe).output
    flip(file := next(run.glob("checkpoints/*/weights*")))
    before = {path: path.read_bytes() for path in run.rglob("*.*") if path.is_file() and path.name != ".lock"}
    with pytest.raises(MotleyError, match=f"(?s){file}: is damaged.*no whole checkpoint"):
        train(recipe, "train.steps=9")
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_later_format_is_refused_and_not_passed_over(recipe):
    run = train(recipe, "train.save_every=1").output
    (newest_first(run)[0] / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(MotleyError, match="format 99; upgrade"):
        train(recipe, "train.steps=9")


def test_the_last_few_are_kept_and_a_damaged_one_does_not_count(recipe):
    shared = ["train.save_every=1", "train.keep_checkpoints=2"]
    run = train(recipe, *shared, "train.steps=5").output
    assert sorted(folder.name[12:] for folder in (run / "checkpoints").iterdir()) == ["4", "5"]
    flip(next(folder_of(run, 5).glob("weights*")))
    train(recipe, *shared, "train.steps=5")
    assert [Checkpoint(folder).progress.step for folder in newest_first(run)] == [5, 4]


class Filling(Silent):
    """Another program leaves room for one checkpoint and a half, once the run has begun."""

    def __init__(self, disk):
        self.disk = disk

    def step(self, metrics, steps):
        if metrics["step"] == 1:
            (self.disk / "other").write_bytes(bytes(6 * 2**20))


def test_a_full_disk_leaves_the_last_checkpoint_whole_and_says_so(recipe, small_disk):
    shared = [
        f"output={small_disk / 'run'}",
        "train.save_every=1",
        "train.keep_checkpoints=1",
        "train.tensorboard=true",
    ]
    with pytest.raises(MotleyError, match=r"is full\. The last checkpoint, .*step-00000001, is whole"):
        motley.train(recipe, shared, nproc=2, reporter=Filling(small_disk))
    Checkpoint.latest(small_disk / "run").verify()
    with pytest.raises(MotleyError, match="is too small"):
        train(recipe, *shared)
    (small_disk / "other").unlink()
    assert [line["step"] for line in train(recipe, *shared).metrics] == [1, 2, 3]


def test_running_out_of_memory_names_only_settings_that_would_change_something(recipe, monkeypatch):
    def step(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has 1 GiB free. See the docs")

    monkeypatch.setattr(Trainer, "run_step", step)
    with pytest.raises(MotleyError, match="Tried to allocate 2 GiB") as raised:
        train(recipe, "train.micro_tokens=4000", "llm.recompute=blocks")
    message = str(raised.value)
    assert "train.micro_tokens=2000" in message and "encoders.image.recompute=blocks" in message
    assert "llm.recompute" not in message
