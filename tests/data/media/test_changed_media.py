"""A medium that is no longer what was indexed is read as it now is, or refused with the cure."""

import io
import tarfile

import PIL.Image
import pytest

import motley
from motley import MotleyError
from motley.data.index import indexer as indexing
from motley.data.problems import BadSample
from motley.engine.input.items import read_lazily
from motley.engine.logging.reporter import Silent
from tests import tiny
from tests.runs import train


@pytest.fixture
def one_clip(both, tmp_path):
    tiny.hiss(tmp_path / "a.wav", seconds=0.2)
    both["data"]["train"] = tiny.write_rows(tmp_path / "data.jsonl", [tiny.chat("a", "b", audio="a.wav")])
    return both


def test_a_new_run_reads_a_replaced_clip_at_its_new_length(one_clip, tmp_path):
    [short] = motley.inspect(one_clip, reporter=Silent())
    tiny.hiss(tmp_path / "a.wav", seconds=0.4)
    [long] = motley.inspect(one_clip, reporter=Silent())
    assert (short.media[0]["tokens"], long.media[0]["tokens"]) == (3, 5)


@pytest.mark.parametrize("seconds", [0.4, 0.15])
def test_a_clip_that_was_not_looked_at_is_refused_when_it_is_read(seconds, one_clip, tmp_path, monkeypatch):
    motley.index(one_clip, reporter=Silent())
    tiny.hiss(tmp_path / "a.wav", seconds=seconds)
    monkeypatch.setattr(indexing, "_cached", lambda table, watched, cached=indexing._cached: cached(table, 0))
    with pytest.raises(MotleyError, match=f"is {seconds} s at 16,000 Hz, but was 0.2 s .* touch the data file"):
        train(one_clip)
    (tmp_path / "data.jsonl").touch()
    assert train(one_clip).metrics[0]["updated"]


def test_an_archive_that_is_rewritten_during_a_run_gives_no_other_image(recipe, tmp_path):
    def write(colour):
        PIL.Image.new("RGB", (8, 8), colour).save(image := io.BytesIO(), "BMP")
        with tarfile.open(tmp_path / "data.tar", "w") as archive:
            for name, content in (("a.bmp", image.getvalue()), ("a.txt", colour.encode())):
                (member := tarfile.TarInfo(name)).size = len(content)
                archive.addfile(member, io.BytesIO(content))

    write("red")
    [item] = motley.index(recipe, [f"data.train={tmp_path / 'data.tar'}"], reporter=Silent())["train"].items_of(0)
    write("blue")
    with pytest.raises(BadSample, match=r"changed image: .*data\.tar holds other bytes"):
        read_lazily([item], None)[0]
