"""`score` and `generate` go on from a stopped command's lines, to the file that an undisturbed one writes."""

import shutil
import signal
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

import motley
from motley import MotleyError
from motley.engine import answering
from motley.engine.logging.reporter import Silent
from motley.errors import RankFailed
from tests import tiny
from tests.faults import Counting, Watching
from tests.objectives.rows import read_rows
from tests.runs import train

ROWS = 14
STOP = 9
SMALL = "train.micro_tokens=60"  # several batches
SKIP = "data.on_bad_sample=skip"


@pytest.fixture
def data(shelf, tmp_path):
    return shutil.copytree(Path(shelf.data).parent, tmp_path / "data") / Path(shelf.data).name


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "lines.jsonl"


@pytest.fixture
def partial(output):
    return output.with_name("lines.jsonl.partial")


def stop_scoring(model, data, output, *overrides):
    with pytest.raises(KeyboardInterrupt):
        motley.score(model, [SMALL, *overrides], data=data, output=output, top_k=2, reporter=Watching(STOP))


def scored_again(model, data, output, *overrides, top_k=2):
    """How many samples the next command scores. Its file must be a fresh one's, byte for byte."""
    watching, fresh = Watching(), output.parents[1] / "fresh.jsonl"
    motley.score(model, [SMALL, *overrides], data=data, output=output, top_k=top_k, reporter=watching)
    motley.score(model, [SMALL, *overrides], data=data, output=fresh, top_k=top_k, reporter=Silent())
    assert output.read_bytes() == fresh.read_bytes()
    assert list(output.parent.iterdir()) == [output]
    return len(watching.counts)


def test_scoring_goes_on_after_its_last_line(recipe, data, output):
    stop_scoring(recipe, data, output)
    assert scored_again(recipe, data, output) == ROWS - (STOP - 1)


def test_a_row_of_several_samples_is_scored_whole(shelf, output, partial, tmp_path):
    rows = [{"text": " ".join(tiny.WORDS * 2)}, {"messages": 3}] * 4
    data = tiny.write_rows(tmp_path / "texts.jsonl", rows)
    recipe, settings = tiny.recipe(shelf.llm(), None, shelf.text, tmp_path / "run"), ("data.max_length=20", SKIP)
    stop_scoring(recipe, data, output, *settings)
    kept = sum(len(line.get("samples", ())) for line in read_rows(partial))
    scored = scored_again(recipe, data, output, *settings)
    assert 0 < kept < STOP - 1
    assert kept + scored == sum(len(line.get("samples", ())) for line in read_rows(output))


@pytest.mark.parametrize(
    ("damage", "kept"),
    [
        (lambda lines: [*lines[:5], lines[5][:40]], 5),
        (lambda lines: [*lines[:5], lines[5].rstrip()], 5),
        (lambda lines: [*lines[:3], bytes(len(lines[3])), *lines[4:]], 3),
        (lambda lines: [*lines[:2], *lines[3:]], 2),
    ],
    ids=["half a line", "no line end", "zeros after a power cut", "a line deleted"],
)
def test_a_damaged_file_is_kept_up_to_its_damage(damage, kept, recipe, data, output, partial):
    stop_scoring(recipe, data, output)
    partial.write_bytes(b"".join(damage(partial.read_bytes().splitlines(keepends=True))))
    assert scored_again(recipe, data, output) == ROWS - kept


def test_an_edited_row_is_scored_again(recipe, data, output):
    stop_scoring(recipe, data, output)
    rows = read_rows(data)
    rows[4]["messages"][-1]["content"] += " cat"
    tiny.write_rows(data, rows)
    assert scored_again(recipe, data, output) == ROWS - 4


def test_a_row_that_is_edited_beyond_its_cut_gets_its_new_digest(shelf, output, tmp_path):
    """A student finds its teacher's scores by that."""
    rows = [tiny.chat("why", "a cat " * 20)] * ROWS
    data = tiny.write_rows(tmp_path / "long.jsonl", rows)
    recipe = tiny.recipe(shelf.llm(), None, shelf.text, tmp_path / "run")
    stop_scoring(recipe, data, output, "data.max_length=30")
    tiny.write_rows(data, [*rows[:4], tiny.chat("why", "a cat " * 21), *rows[5:]])
    assert scored_again(recipe, data, output, "data.max_length=30") == ROWS - 4


def test_a_replaced_image_is_scored_again(recipe, data, output):
    stop_scoring(recipe, data, output)
    file = data.with_name("2-0.png")
    Image.open(file).rotate(180).save(file)
    assert scored_again(recipe, data, output) == ROWS - 2


def test_data_that_ends_within_the_kept_lines_needs_no_scoring(recipe, data, output, partial):
    stop_scoring(recipe, data, output)
    expected = read_rows(partial)[:3]
    tiny.write_rows(data, read_rows(data)[:3])
    motley.score(recipe, [SMALL], data=data, output=output, top_k=2, reporter=Watching(stop=1))
    assert read_rows(output) == expected


def test_a_bad_image_can_be_skipped_from_there_on_but_is_not_skipped_unasked(recipe, data, output):
    whole = Path(tiny.noise(data.with_name("a.jpg"), size=(200, 200))).read_bytes()
    data.with_name("a.jpg").write_bytes(whole[: len(whole) // 2])
    rows = read_rows(data)
    rows[2]["images"][0] = "a.jpg"
    tiny.write_rows(data, rows)
    for _ in range(2):
        with pytest.raises(MotleyError, match="line 3: unreadable image"):
            motley.score(recipe, [SMALL], data=data, output=output, top_k=2, reporter=Silent())
        stop_scoring(recipe, data, output, SKIP)
    assert scored_again(recipe, data, output, SKIP) == ROWS - (STOP - 1)


@pytest.mark.parametrize(("overrides", "top_k"), [([], 3), (["train.seed=7"], 2)], ids=["top k", "a new projector"])
def test_other_settings_start_over(overrides, top_k, recipe, data, output):
    stop_scoring(recipe, data, output)
    assert scored_again(recipe, data, output, *overrides, top_k=top_k) == ROWS


def test_other_weights_start_over(recipe, data, output, tmp_path):
    recipe["llm"]["model"] = str(shutil.copytree(recipe["llm"]["model"], tmp_path / "llm"))
    stop_scoring(recipe, data, output)
    tensors = load_file(file := tmp_path / "llm" / "model.safetensors")
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * 1.001}, file)
    assert scored_again(recipe, data, output) == ROWS


@pytest.mark.parametrize("through_start_from", [False, True])
def test_a_later_checkpoint_starts_over(through_start_from, recipe, data, output, tmp_path):
    run = train(recipe, "train.steps=1").output
    model = recipe | {"start_from": str(run), "output": str(tmp_path / "next")} if through_start_from else run
    stop_scoring(model, data, output)
    train(recipe, "train.steps=2")
    assert scored_again(model, data, output) == ROWS


def test_a_fully_trained_run_needs_no_source_weights(recipe, data, output, tmp_path):
    recipe["llm"]["model"] = str(shutil.copytree(recipe["llm"]["model"], tmp_path / "llm"))
    run = train(recipe, "llm.train=full", "train.steps=1").output
    stop_scoring(run, data, output)
    shutil.rmtree(tmp_path / "llm")
    assert scored_again(run, data, output) == ROWS - (STOP - 1)


@pytest.mark.parametrize(("name", "file"), [("./edited.py", "edited.py"), ("edited_package", "edited_package/a.py")])
def test_an_edited_plugin_starts_over(name, file, recipe, data, output, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("SCALE = 1")
    recipe["plugins"] = [name]
    stop_scoring(recipe, data, output)
    Path(file).write_text("SCALE = 2")
    assert scored_again(recipe, data, output) == ROWS


def test_a_killed_job_goes_on_under_another_layout(recipe, data, output, partial, tmp_path):
    killing = Counting(tmp_path / "count", signal_after=STOP, number=signal.SIGKILL)
    with pytest.raises(RankFailed, match="SIGKILL"):
        motley.score(recipe, [SMALL], data=data, output=output, nproc=2, reporter=killing)
    left = partial.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        motley.score(recipe, data=data, output=output, reporter=(watching := Watching(STOP + 2)))
    assert watching.counts[0] == STOP
    motley.score(recipe, [SMALL, "llm.layout.tp=2"], data=data, output=output, nproc=2, reporter=Silent())
    assert output.read_bytes().startswith(left)
    for line, expected in zip(read_rows(output), motley.score(recipe, data=data, reporter=Silent()), strict=True):
        assert line == expected | {"logprobs": pytest.approx(expected["logprobs"], abs=1e-5)}


@pytest.mark.parametrize(("seed", "first_count"), [(3, 4), (4, 0)], ids=["the same seed", "another"])
def test_answering_goes_on_to_the_same_samples(seed, first_count, recipe, output, tmp_path, monkeypatch):
    """A prompt that is asked again gets another seed, so those that are passed over must still count."""
    monkeypatch.setattr(answering, "WINDOW", 4)
    data = tiny.write_rows(tmp_path / "questions.jsonl", [{"prompt": "why"}] * 10)
    options = {"data": data, "max_new_tokens": 6, "temperature": 1.0}
    with pytest.raises(KeyboardInterrupt):
        motley.generate(recipe, output=output, seed=3, reporter=Watching(stop=7), **options)
    lines = motley.generate(recipe, output=output, seed=seed, reporter=(watching := Watching()), **options)
    assert watching.counts[0] == first_count
    assert lines == read_rows(output) == motley.generate(recipe, seed=seed, reporter=Silent(), **options)
    assert len({line["prediction"] for line in lines}) > 5


def test_answering_goes_on_within_a_window(recipe, output, partial, tmp_path):
    whole = Path(tiny.noise(tmp_path / "a.jpg", size=(200, 200))).read_bytes()
    (tmp_path / "half.jpg").write_bytes(whole[: len(whole) // 2])
    rows = [{"prompt": "why", "image": name} for name in ("a.jpg", "a.jpg", "half.jpg", "a.jpg")]
    options = {"data": tiny.write_rows(tmp_path / "rows.jsonl", rows), "temperature": 1.0, "max_new_tokens": 4}
    with pytest.raises(MotleyError, match="line 3: unreadable image"):
        motley.generate(recipe, output=output, reporter=Silent(), **options)
    assert len(read_rows(partial)) == 2
    lines = motley.generate(recipe, output=output, overrides=[SKIP], reporter=Silent(), **options)
    assert lines == motley.generate(recipe, overrides=[SKIP], reporter=Silent(), **options)
