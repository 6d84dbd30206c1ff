import json
import os
import subprocess
import sys
import time

import filelock
import pyarrow as pa
import pytest

import motley
from motley import MotleyError
from motley.engine.logging.reporter import Silent
from tests import tiny
from tests.drill import results
from tests.runs import train


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOTLEY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def index(cache, shelf, tmp_path):
    """Indexes a file with so many rows."""

    def index(rows):
        file = tmp_path / f"{rows}.jsonl"
        if not file.exists():
            tiny.write_rows(file, [tiny.chat("why", "a cat")] * rows)
        return motley.index(tiny.recipe(shelf.llm(), None, str(file), tmp_path / "run"), reporter=Silent())

    return index


def age(folder, days):
    """Moves the times of all files back."""
    for file in folder.rglob("*"):
        then = file.stat().st_mtime - days * 86_400
        os.utime(file, (then, then))


def names(entries):
    return [entry.about.rpartition("/")[2] for entry in entries]


def test_indexes_are_chosen_by_size_and_by_the_time_of_their_last_use(index, cache):
    for rows in (300, 1, 100):
        index(rows)
        age(cache, days=10)
    index(300)
    large, middle, small = entries = motley.cache()
    assert names(entries) == ["300.jsonl", "100.jsonl", "1.jsonl"]
    assert large.bytes + middle.bytes + small.bytes == sum(file.stat().st_size for file in cache.iterdir())
    assert time.time() - small.last_used.timestamp() == pytest.approx(20 * 86_400, abs=3600)
    assert motley.cache(older_than="1w") == [middle, small] and motley.cache(older_than="15 days") == [small]
    assert motley.cache(larger_than=f"{small.bytes}B", older_than="1h") == [middle]
    assert motley.cache(keep=large.bytes + middle.bytes) == [small] and motley.cache(keep="1G") == []

    assert [entry.removed for entry in motley.cache(older_than="1w", remove=True)] == [True, True]
    assert motley.cache() == [large] and large.bytes == sum(file.stat().st_size for file in cache.iterdir())


def test_an_index_stays_while_it_is_read_or_built(index, cache):
    held = index(2)
    index(3)
    command = [sys.executable, "-X", "importtime", "-m", "motley", "cache", "--remove", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert [(entry["in_use"], entry["removed"]) for entry in json.loads(done.stdout)] == [(False, True), (True, False)]
    assert " torch\n" not in done.stderr
    del held
    with filelock.FileLock(next(cache.glob("*.lock"))):
        assert not motley.cache(remove=True)[0].removed
    assert motley.cache(remove=True)[0].removed and motley.cache() == []


def test_features_are_found_wherever_they_lie_and_a_run_makes_them_again(recipe, cache, tmp_path):
    recipe["encoders"]["image"] |= {"train": "frozen", "cache": str(tmp_path / "features")}
    first = train(recipe, "train.steps=1")
    (features,) = motley.cache(kind="features")
    assert features.path.parent == tmp_path / "features" and features.bytes > 8 * 16 * 32 * 4
    assert motley.cache(recipe) == motley.cache() == motley.cache(cache, tmp_path / "features")

    age(tmp_path / "features", days=10)
    assert len(motley.cache(older_than="1d")) == 1
    train(recipe, "train.steps=1", f"output={tmp_path / 'only-hits'}")
    assert motley.cache(older_than="1d") == []

    assert [entry.removed for entry in motley.cache(remove=True)] == [True, True]
    assert list((tmp_path / "features").iterdir()) == []
    assert results(train(recipe, "train.steps=1", f"output={tmp_path / 'again'}")) == results(first)


def test_only_motleys_own_files_are_removed(index, cache):
    index(1)
    next(cache.glob("*.source")).unlink()  # as in version 0.1.0
    (cache / ("a" * 32)).mkdir()
    mine = [cache / name for name in ("notes.json", f"{'b' * 32}.json", f"{'a' * 32}/about.txt", f"{'c' * 32}.arrow")]
    for file in mine[:3]:
        file.write_text("mine")
    with pa.ipc.new_file(str(mine[3]), pa.schema({"ids": pa.int32()})):
        pass
    assert [(entry.about, entry.removed) for entry in motley.cache(remove=True)] == [("an unknown data file", True)]
    assert all(file.exists() for file in mine)


@pytest.mark.parametrize(
    "options", [{"keep": "20"}, {"keep": "-1GB"}, {"larger_than": "big"}, {"older_than": "30"}, {"older_than": "1m"}]
)
def test_a_size_or_an_age_needs_a_clear_unit(options, cache):
    with pytest.raises(MotleyError, match=f"--{next(iter(options)).replace('_', '-')}: takes a"):
        motley.cache(remove=True, **options)
