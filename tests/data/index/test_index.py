import multiprocessing
import os
import re
from pathlib import Path

import pytest

import motley
from motley import MotleyError
from motley.data.index import indexer as indexing
from motley.engine.logging.reporter import Silent
from tests import tiny


@pytest.fixture
def inspect(recipe, tmp_path):
    tiny.noise(tmp_path / "a.png")

    def inspect(rows, *overrides):
        if rows is not None:
            tiny.write_rows(tmp_path / "data.jsonl", rows)
        return list(motley.inspect(recipe, [f"data.train={tmp_path / 'data.jsonl'}", *overrides]))

    return inspect


def test_a_sample_is_shown_as_the_model_sees_it(inspect):
    (view,) = inspect([tiny.chat("the <image> cat", "dog", images=["a.png"])], "encoders.image.projector.merge=2")
    assert view.text == "<|im_start|>user\nthe <image> cat<|im_end|>\n<|im_start|>assistant\ndog<|im_end|>\n"
    assert (view.supervised, view.media) == (["dog<|im_end|>"], [{"kind": "image", "tokens": 4}])


def test_truncation_never_cuts_an_image_and_is_reported(inspect, capsys):
    rows = [
        tiny.chat("the", "cat", "<image>", "dog", images=["a.png"]),
        tiny.chat("the " * 40, "cat"),
        tiny.chat("a", "cat"),
    ]
    cut, _ = inspect(rows, "data.max_length=25")
    assert cut.text.endswith("<|im_start|>user\n") and (cut.media, cut.supervised) == ([], ["cat<|im_end|>"])
    assert re.search(
        "1 sample truncated.*1 × no answer left after truncation.*line 2", capsys.readouterr().err, re.DOTALL
    )
    assert len(inspect(None, "data.max_length=25", "data.too_long=skip")) == 1
    with pytest.raises(MotleyError, match=r"line 1: \d+ tokens, over data.max_length 25"):
        inspect(None, "data.max_length=25", "data.too_long=error")


def test_a_skipped_sample_is_listed_and_returns_once_its_file_does(inspect, tmp_path, capsys):
    rows = [tiny.chat("a", "b", images=[name]) for name in ("a.png", "b.png")]
    assert len(inspect(rows, "data.on_bad_sample=skip")) == 1
    assert f"line 2: missing image: there is no file {tmp_path / 'b.png'}" in capsys.readouterr().err
    (tmp_path / "b.png").write_text("not yet")
    assert len(inspect(None, "data.on_bad_sample=skip")) == 1
    tiny.noise(tmp_path / "b.png")
    assert len(inspect(None, "data.on_bad_sample=skip")) == 2


def test_the_index_is_built_again_only_when_what_it_depends_on_changes(inspect, tmp_path, monkeypatch):
    builds, read = [], indexing.read_rows
    monkeypatch.setattr(indexing, "read_rows", lambda file: builds.append(file.path) or read(file))
    (tmp_path / "other.jinja").write_text(tiny.CHATML.replace("\n", " "))
    inspect([tiny.chat("a", "b", images=["a.png"])])
    inspect(None, "train.lr=1", "train.micro_tokens=5")
    assert len(builds) == 1
    inspect(None, "encoders.image.image_size=8")
    inspect(None, f"data.chat_template={tmp_path / 'other.jinja'}")
    assert inspect([tiny.chat("a", "c", images=["a.png"])])[0].supervised == ["c<|im_end|>"]
    assert len(builds) == 4
    for most in (32, 33):
        inspect(None, f"encoders.image.max_tokens={most}")
    assert len(builds) == 6

    other = tiny.write_rows(tmp_path / "other.jsonl", [tiny.chat("a", "d")])
    inspect(None, f"data.train={tmp_path}/*.jsonl")
    assert list(map(str, builds[6:])) == [other]


def test_samples_are_found_across_files_and_batches(recipe, tmp_path):
    for name, numbers in (("1", range(1500)), ("2", []), ("3", range(1500, 1600))):
        tiny.write_rows(tmp_path / f"{name}.jsonl", [tiny.chat("a", str(number)) for number in numbers])
    views = motley.inspect(recipe, [f"data.train={tmp_path}/*.jsonl"], reporter=Silent())
    assert [view.supervised for view in views] == [[f"{number}<|im_end|>"] for number in range(1600)]


def numbered(path, count):
    return tiny.write_rows(path, [tiny.chat("a", str(number)) for number in range(count)])


def test_processes_build_the_index_of_one_and_name_the_first_fault(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "CHUNK_ROWS", 7)
    data, shares = numbered(tmp_path / "data.jsonl", 200), []
    reporter = type("Watching", (Silent,), {"indexing": lambda self, share, rows: shares.append((share, rows))})()
    settings = ([f"data.train={data}", f"data.workers={n}", f"data.cache={tmp_path}/{n}"] for n in (0, 3))
    one, three = (motley.index(recipe, own, reporter=reporter)["train"] for own in settings)
    assert len(one) == 200 and (one.digests() == three.digests()).all()
    assert shares[-1] == (1.0, 200) and shares[: len(shares) // 2] == sorted(shares[len(shares) // 2 :])

    lines = Path(data).read_text().splitlines()
    Path(data).write_text("[" + ",\n".join([*lines[:90], "{}", *lines[:5], "{]"]))
    with pytest.raises(MotleyError, match="line 91: no known shape"):
        motley.index(recipe, [f"data.train={data}", "data.workers=3"], reporter=Silent())


def in_a_process(work):
    (process := multiprocessing.get_context("fork").Process(target=work)).start()
    return process


def test_ranks_that_ask_together_read_the_file_once(recipe, tmp_path, monkeypatch):
    read, data = indexing.read_rows, numbered(tmp_path / "data.jsonl", 500)
    monkeypatch.setattr(indexing, "read_rows", lambda file: (tmp_path / f"{os.getpid()}.read").touch() or read(file))
    ranks = [in_a_process(lambda: motley.index(recipe, [f"data.train={data}"], reporter=Silent())) for _ in range(4)]
    assert [rank.join() or rank.exitcode for rank in ranks] == [0] * 4
    assert len(list(tmp_path.glob("*.read"))) == 1


def test_a_killed_build_keeps_the_files_that_were_done_and_leaves_no_worker(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "CHUNK_ROWS", 10)
    for name in "ab":
        numbered(tmp_path / f"{name}.jsonl", 200)
    overrides = [f"data.train={tmp_path}/*.jsonl", "data.workers=2", f"data.cache={tmp_path / 'cache'}"]
    dying = type("Dying", (Silent,), {"indexing": lambda self, share, rows: rows > 300 and os.kill(os.getpid(), 9)})()
    process = in_a_process(lambda: motley.index(recipe, overrides, reporter=dying))
    assert process.join() or process.exitcode == -9

    builds, read = [], indexing.read_rows
    monkeypatch.setattr(indexing, "read_rows", lambda file: builds.append(file.path.name) or read(file))
    views = motley.inspect(recipe, overrides, reporter=Silent())  # a worker that lived on would hold the lock
    assert [view.supervised for view in views] == [[f"{number}<|im_end|>"] for number in range(200)] * 2
    assert builds == ["b.jsonl"]


def test_a_damaged_cache_is_built_again(inspect, tmp_path):
    cache = f"data.cache={tmp_path / 'cache'}"
    before = inspect([tiny.chat("a", "b")], cache)
    for suffix in ("arrow", "json"):
        (file,) = (tmp_path / "cache").glob(f"*.{suffix}")
        file.write_bytes(file.read_bytes()[:20])
        assert inspect(None, cache) == before


def test_the_summary_counts_what_was_kept_cut_and_left_out(both, tmp_path):
    tiny.noise(tmp_path / "a.png"), tiny.hiss(tmp_path / "a.wav", seconds=0.4)
    rows = [{"text": "cat" + " cat" * count} for count in (3, 8)] + [tiny.chat("a", "cat" + " cat" * 60)]
    rows += [tiny.chat("a", "b", image="a.png", audio="a.wav"), {"text": "a", "image": "b.png"}, {"prompt": "a"}]
    settings = ["data.max_length=50", "data.on_bad_sample=skip", "train.micro_tokens=80"]
    inspection = motley.inspect(both, [f"data.train={tiny.write_rows(tmp_path / 'data.jsonl', rows)}", *settings])
    lengths = [sum(segment.tokens for segment in view.segments) for view in inspection]
    summary = inspection.summary()
    assert (summary.samples, summary.truncated, summary.lengths.total) == (4, 1, sum(lengths))
    assert (summary.lengths.least, summary.lengths.most) == (min(lengths), 50)
    assert summary.skipped == {"missing image": 1, "nothing supervised": 1}
    assert {name: (rows.count, rows.total) for name, (_, rows) in summary.items.items()} == {
        "image": (1, 16),
        "audio": (1, 5),
    }
    assert (summary.packs_a_step, summary.pack_fill) == (2, pytest.approx(sum(lengths) / 160))
