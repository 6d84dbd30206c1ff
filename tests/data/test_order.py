from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import motley
from motley import MotleyError
from motley.data.order import Order
from motley.engine.logging.reporter import Silent
from tests import tiny
from tests.drill import results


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


@given(
    sets=st.lists(st.tuples(st.integers(1, 40), st.floats(1e-3, 1e3)), min_size=2, max_size=6),
    start=st.integers(0, 2**40),
)
def test_a_mixture_keeps_its_shares_in_every_stretch_and_each_set_has_its_own_epochs(sets, start):
    sizes, weights = map(np.array, zip(*sets, strict=True))
    order, ends = Order(np.ones(sizes.sum()), 0, 1, mixture=tuple(sets)), sizes.cumsum()
    stream = order.samples(range(start, start + 500))
    counts = np.bincount(np.searchsorted(ends, stream, side="right"), minlength=len(sets))
    assert np.abs(counts - 500 * weights / weights.sum()).max() < len(sets)
    assert (order.samples(range(start + 123, start + 500)) == stream[123:]).all()
    first = np.bincount(order.samples(range(500)), minlength=ends[-1])
    assert all(np.ptp(own) <= 1 for own in np.split(first, ends[:-1]))


def test_a_mixture_trains_by_its_weights_and_resumes_exactly(recipe, tmp_path):
    """A sample's supervised tokens show its set: 2 or 101."""
    short = tiny.write_rows(tmp_path / "short.jsonl", [tiny.chat(word, "a") for word in tiny.WORDS[:5]])
    (long := tmp_path / "long.csv").write_text("q,a\n" + "".join(f"{word},{'7' * 100}\n" for word in tiny.WORDS))
    recipe["data"] |= {
        "shuffle": True,
        "train": [
            {"path": short, "weight": 3},
            {"path": str(long), "weight": 1, "columns": {"prompt": "q", "completion": "a"}},
            {"path": str(tmp_path / "left out.jsonl"), "weight": 0},
        ],
    }
    settings = ["train.batch_size=8", "train.decay=constant", "train.warmup=0"]
    whole = motley.train(recipe, [*settings, "train.steps=4", f"output={tmp_path / 'whole'}"], reporter=Silent())
    assert Counter(line["supervised_tokens"] for line in whole.metrics) == {6 * 2 + 2 * 101: 4}
    for steps in (1, 4):
        resumed = motley.train(recipe, [*settings, f"train.steps={steps}"], reporter=Silent())
    assert results(resumed) == results(whole)

    recipe["data"]["train"][0]["weight"] = 1
    with pytest.raises(MotleyError, match=r"the mixture: 0.75 from 5 samples, 0.25 from 22 samples → 0.5 from"):
        motley.train(recipe, [*settings, "train.steps=5"], reporter=Silent())
    del recipe["data"]["train"][0]["weight"]
    with pytest.raises(MotleyError, match="give every data set a `weight`"):
        motley.train(recipe)
