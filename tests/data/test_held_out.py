"""`data.eval` as a share of `data.train`."""

import pickle

import numpy as np
import pytest

import motley
from motley import MotleyError
from motley.data.index.reader import Index
from motley.engine.logging.reporter import Silent
from tests import tiny
from tests.drill import results
from tests.runs import train


@pytest.fixture
def numbered(shelf, tmp_path):
    """A recipe with 40 rows that all differ."""
    data = tiny.write_rows(tmp_path / "data.jsonl", [tiny.chat(f"what {n}", f"{n}") for n in range(40)])
    recipe = tiny.recipe(shelf.llm(), None, data, tmp_path / "run")
    recipe["data"]["eval"] = 0.25
    return recipe


def sides(recipe, *overrides):
    """The places of the samples to train on, and of the held-out ones."""
    indexes = motley.index(recipe, overrides, reporter=Silent())
    return [[index.place(n) for n in range(len(index))] for index in (indexes["train"], indexes["eval"])]


def test_the_seed_alone_picks_the_rows(numbered, shelf, tmp_path):
    training, held_out = sides(numbered)
    assert (len(training), len(held_out), len({*training, *held_out})) == (30, 10, 40)
    assert [view.place for view in motley.inspect(numbered, split="eval", reporter=Silent())] == held_out

    (tmp_path / "chat.jinja").write_text("Hello " + tiny.CHATML)
    others = [f"data.chat_template={tmp_path / 'chat.jinja'}", "data.shuffle=true", "train.batch_size=3"]
    assert sides(numbered, *others)[1] == held_out
    assert sides(numbered, "train.seed=1", "data.eval_seed=0")[1] == held_out
    assert sides(numbered, "train.seed=1")[1] == sides(numbered, "data.eval_seed=1")[1] != held_out
    assert {*sides(numbered, "data.eval=0.1")[1]} < {*held_out}


def test_a_skipped_row_moves_no_other_across(numbered, tmp_path):
    training, held_out = sides(numbered)
    lines = (tmp_path / "data.jsonl").read_text().splitlines()
    lines[0] = "{broken"
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    expected = [[place for place in side if not place.endswith("line 1")] for side in (training, held_out)]
    assert sides(numbered, "data.on_bad_sample=skip") == expected


def test_a_rows_captions_stay_together_and_a_long_text_comes_apart(recipe, tmp_path):
    tiny.noise(tmp_path / "a.png")
    data = tiny.write_rows(tmp_path / "data.jsonl", [{"image": "a.png", "text": ["a cat", f"{n}"]} for n in range(8)])
    training, held_out = sides(recipe, f"data.train={data}", "data.eval=0.25")
    assert (len(training), len(held_out), {*training} & {*held_out}) == (12, 4, set())

    (tmp_path / "book.txt").write_text("the cat sits " * 100)
    training, held_out = sides(recipe, f"data.train={tmp_path / 'book.txt'}", "data.eval=0.5", "data.max_length=20")
    assert len(held_out) - len(training) in (0, 1) and len(training) > 3


def test_each_set_of_a_mixture_gives_its_share(numbered, tmp_path):
    small = tiny.write_rows(tmp_path / "small.jsonl", [tiny.chat("why", f"{n}") for n in range(4)])
    numbered["data"]["train"] = [{"path": numbered["data"]["train"], "weight": 1}, {"path": small, "weight": 2}]
    indexes = motley.index(numbered, reporter=Silent())
    assert (indexes["train"].mixture, indexes["eval"].lengths) == (((30, 1), (3, 2)), [10, 1])
    assert indexes["eval"].mixture == ()


def test_a_side_has_the_sizes_and_counts_of_its_own_samples(both, monkeypatch):
    monkeypatch.setattr("motley.data.index.indexer.CHUNK_ROWS", 3)  # so that some batches have no held-out sample
    indexes = motley.index(both, ["data.eval=0.2", "data.max_length=1000"], reporter=Silent())
    whole = Index(indexes["train"].files)
    number_of = {whole.place(n): n for n in range(len(whole))}
    for index in map(pickle.loads, map(pickle.dumps, indexes.values())):
        numbers = np.array([number_of[index.place(n)] for n in range(len(index))])
        np.testing.assert_equal(vars(index.sizes(np.arange(len(index)))), vars(whole.sizes(numbers)))
        assert index.count("image") == sum(tiny.IMAGE_COUNTS[n] for n in numbers)
        assert index.count("audio") == sum(tiny.CLIP_COUNTS[n] for n in numbers)


def test_a_share_trains_and_scores_as_two_files_do_and_never_scores_what_it_trained_on(numbered, tmp_path):
    lines = (tmp_path / "data.jsonl").read_text().splitlines(keepends=True)
    for name, places in zip(("train", "eval"), sides(numbered), strict=True):
        (tmp_path / f"{name}.jsonl").write_text("".join(lines[int(place.split()[-1]) - 1] for place in places))
    files = [f"data.{name}={tmp_path / name}.jsonl" for name in ("train", "eval")]
    by_hand = train(numbered, *files, f"output={tmp_path / 'by-hand'}")
    run = train(numbered)
    assert results(run) == results(by_hand)
    scores = motley.evaluate(run, reporter=Silent())
    assert (scores.samples, scores.loss) == (10, pytest.approx(run.metrics[-1]["eval_loss"]))

    with pytest.raises(MotleyError, match=r"data.eval: 0.25 → 0.5"):
        train(numbered, "data.eval=0.5")
    (tmp_path / "data.jsonl").write_text("".join(reversed(lines)))
    with pytest.raises(MotleyError, match=r"trained on \d+ samples that this share now holds out"):
        motley.evaluate(run, reporter=Silent())


def test_too_little_data_and_a_count_in_place_of_a_share_are_refused(numbered, tmp_path):
    one = tiny.write_rows(tmp_path / "one.jsonl", [tiny.chat("a", "b")])
    with pytest.raises(MotleyError, match=r"data\.eval: a share of 0\.25 holds out no usable row"):
        sides(numbered, f"data.train={one}")
    with pytest.raises(MotleyError, match=r"data\.eval: there is no file .* give a share such as"):
        sides(numbered, "data.eval=500")
