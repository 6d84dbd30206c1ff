import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import motley
from motley import MotleyError
from motley.data import indexing
from motley.data.order import Order
from motley.engine.report import Silent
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
    tiny.noise(tmp_path / "b.png")
    assert len(inspect(None, "data.on_bad_sample=skip")) == 2


def test_the_index_is_built_again_only_when_what_it_depends_on_changes(inspect, tmp_path, monkeypatch):
    builds, read = [], indexing.read_rows
    monkeypatch.setattr(indexing, "read_rows", lambda file: builds.append(file) or read(file))
    (tmp_path / "other.jinja").write_text(tiny.CHATML.replace("\n", " "))
    inspect([tiny.chat("a", "b", images=["a.png"])])
    inspect(None, "train.lr=1", "train.micro_tokens=5")
    assert len(builds) == 1
    inspect(None, "encoders.image.image_size=8")
    inspect(None, f"data.chat_template={tmp_path / 'other.jinja'}")
    assert inspect([tiny.chat("a", "c", images=["a.png"])])[0].supervised == ["c<|im_end|>"]
    assert len(builds) == 4


def test_samples_are_found_across_files_and_batches(recipe, tmp_path):
    for name, numbers in (("1", range(1500)), ("2", []), ("3", range(1500, 1600))):
        tiny.write_rows(tmp_path / f"{name}.jsonl", [tiny.chat("a", str(number)) for number in numbers])
    views = motley.inspect(recipe, [f"data.train={tmp_path}/*.jsonl"], reporter=Silent())
    assert [view.supervised for view in views] == [[f"{number}<|im_end|>"] for number in range(1600)]


@given(size=st.integers(1, 300), seed=st.integers(0, 2**70), cut=st.integers(0, 600))
def test_each_epoch_holds_every_sample_once_wherever_it_is_entered(size, seed, cut):
    order = Order(np.ones(size), seed, 1)
    stream = order.samples(range(max(2 * size, cut)))
    assert sorted(stream[:size]) == sorted(stream[size : 2 * size]) == list(range(size))
    assert (order.samples(range(cut, len(stream))) == stream[cut:]).all()


def test_the_shuffle_is_even_and_follows_seed_and_epoch():
    epochs = Order(np.ones(1000), 0, 1).samples(range(200_000)).reshape(200, 1000)
    assert np.abs(epochs.mean(axis=0) - 499.5).max() < 5 * 289 / 200**0.5
    assert abs(np.corrcoef(epochs[:, :-1].ravel(), epochs[:, 1:].ravel())[0, 1]) < 0.01
    assert (epochs[0] != Order(np.ones(1000), 1, 1).samples(range(1000))).mean() > 0.99


def test_batches_by_tokens_take_as_many_samples_as_fit():
    order = Order(np.array([5, 5, 20, 1, 9, 1]), None, None, batch_tokens=10, limit=6)
    assert list(order.batches()) == [range(2), range(2, 3), range(3, 5), range(5, 6)]
    assert list(order.batches(3)) == list(order.batches())[2:]
