"""Motley writes only where it was asked to, and replaces nothing that it did not write."""

import errno
import fcntl
import socket
import threading
import time
from pathlib import Path

import filelock
import pytest

import motley
from motley import MotleyError, locks
from motley.engine import run_folder as output
from motley.engine.logging.reporter import Silent
from tests.runs import train

URL = "s3://key:secret@bucket/run?signature=secret"
REFUSAL = r"s3:/+bucket/run is a URL"


@pytest.mark.parametrize(
    "key",
    ["output", "start_from", "data.train", "data.cache", "data.media_root", "llm.model", "encoders.image.cache"],
)
def test_a_url_is_refused_in_place_of_a_path_in_a_recipe(key, recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MotleyError, match=f"{key}.*: {REFUSAL}"):
        train(recipe, f"{key}={URL}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("given", [str, Path], ids=["text", "as the command line gives it"])
def test_a_url_is_refused_in_place_of_a_commands_path(given, recipe, tmp_path, monkeypatch):
    run, url = train(recipe, "train.steps=0"), given(URL)
    monkeypatch.chdir(tmp_path)
    for command in (
        lambda: motley.train(url),
        lambda: motley.export(run, url),
        lambda: motley.export(url, "export"),
        lambda: motley.report(run, url),
        lambda: motley.init(url),
        lambda: motley.demo(url),
        lambda: motley.plan(recipe, gpus=1, trace=url),
    ):
        with pytest.raises(MotleyError, match=REFUSAL):
            command()
    assert [entry.name for entry in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    "names",
    [
        ["metrics.jsonl"],
        ["chat_template.jinja"],
        ["recipe.yaml", "chat_template.jinja"],
        ["run.json"],
        ["models/llm/config.json"],
        ["checkpoints/step-5/model.bin"],
        ["traces/step-9.json"],
    ],
    ids="+".join,
)
def test_a_folder_that_is_no_run_keeps_its_files(names, recipe, tmp_path):
    files = [tmp_path / "run" / name for name in names]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    with pytest.raises(MotleyError, match="is no run's and would be overwritten"):
        train(recipe)
    assert [file.read_text() for file in (tmp_path / "run").rglob("*") if file.is_file()] == ["mine"] * len(files)


def test_other_files_may_stand_beside_a_run_and_a_report_replaces_only_a_report(recipe, tmp_path):
    (tmp_path / "run").mkdir()
    (mine := tmp_path / "run" / "notes.html").write_text("mine")
    run = train(recipe)
    assert motley.report(run) == motley.report(run)
    with pytest.raises(MotleyError, match="would be overwritten"):
        motley.report(run, mine)
    with pytest.raises(MotleyError, match="would be overwritten"):
        motley.plan(recipe, gpus=1, trace=mine, reporter=Silent())
    assert mine.read_text() == "mine"


def test_an_export_fills_a_link_to_an_empty_folder(recipe, tmp_path):
    (tmp_path / "empty").mkdir()
    (link := tmp_path / "link").symlink_to(tmp_path / "empty")
    motley.export(train(recipe), link)
    assert link.is_symlink() and (tmp_path / "empty" / "model.safetensors").exists()
    assert not list(tmp_path.rglob("*.draft"))


def test_an_export_fills_an_empty_mount_point(recipe, small_disk):
    (small_disk / "lost+found").mkdir()
    motley.export(train(recipe), small_disk)
    assert (small_disk / "config.json").exists() and not list(small_disk.glob(".*"))


def test_a_file_that_a_network_file_system_shows_late_is_waited_for(recipe, monkeypatch):
    exists, until = Path.exists, []

    def late(path, **options):
        if path.name == output.RECIPE and exists(path):
            until.append(time.monotonic() + 1)
            return time.monotonic() > until[0]
        return exists(path, **options)

    monkeypatch.setattr(Path, "exists", late)
    assert len(train(recipe).metrics) == 3 and len(until) > 1


@pytest.fixture
def without_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)


def test_without_flock_a_living_job_keeps_its_lock_and_a_dead_hosts_is_taken_over(without_flock, recipe, tmp_path):
    (run := tmp_path / "run").mkdir()
    outcomes = []

    def second_job():
        with pytest.raises(filelock.Timeout) as raised, locks.locked(run / output.LOCK, 0.1):
            pass
        outcomes.append(raised.type)

    with locks.locked(run / output.LOCK, 0):
        (thread := threading.Thread(target=second_job)).start()
        thread.join()
        lease = (run / f"{output.LOCK}.lease").read_text()
    assert outcomes == [filelock.Timeout]
    assert socket.gethostname() in lease
    (run / f"{output.LOCK}.lease").write_text(lease.replace(socket.gethostname(), "another-host"))
    assert len(train(recipe).metrics) == 3


def test_waiting_for_an_index_ends_if_its_builder_makes_no_progress(recipe, tmp_path):
    cache = f"data.cache={tmp_path / 'cache'}"
    motley.index(recipe, [cache], reporter=Silent())
    for table in tmp_path.glob("cache/*.arrow"):
        table.unlink()
    [lock] = tmp_path.glob("cache/*.lock")
    with filelock.FileLock(lock), pytest.raises(MotleyError, match="has indexed nothing for 1 s"):
        motley.index(recipe, [cache, "train.timeout=1"], reporter=Silent())
