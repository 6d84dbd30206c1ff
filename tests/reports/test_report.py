import json
import re
from pathlib import Path

import numpy as np
import pytest

import motley
from motley import MotleyError
from motley.engine.logging.reporter import Silent
from tests import tiny
from tests.pages import Page

ODD = "<img src=x onerror=alert(1)>&\"'"


def test_a_report_shows_the_run_loads_nothing_and_keeps_text_as_text(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("nemotron_h"), shelf.encoder(), shelf.data, tmp_path / ODD)
    run = motley.train(recipe, [f"data.eval={shelf.data}"], reporter=Silent())
    page, last = Page(motley.report(run)), run.metrics[-1]
    assert ODD in page.texts
    for tag, attributes in page.tags:
        assert tag not in ("img", "script", "link") and not {"src", "href"} & {*attributes}
    assert {"Loss", "Gradient norm", "Tokens a second", "Step 3, measured", "Which ranks hold what"} <= {*page.texts}
    assert f"evaluation, step 3: {last['eval_loss']:.4g}" in page.texts
    assert f"llm, step 3: {last['grad_norm/llm']:.4g}" in page.texts
    assert "12 images" in page.texts

    cells = [re.match(r"layer (\d), expert \d: (\d+) tokens", text) for text in page.texts]
    loads = {layer: [int(cell[2]) for cell in cells if cell and cell[1] == layer] for layer in "15"}
    assert [sum(own) for own in loads.values()] == [2 * last["tokens"]] * 2  # each token has two experts
    assert last["busiest_expert"] == pytest.approx(max(max(own) / np.mean(own) for own in loads.values()))

    (run.output / "experts.json").write_text("{")
    assert any(text.startswith("experts.json is damaged") for text in Page(motley.report(run)).texts)


def test_a_report_shows_what_the_files_hold_and_the_samples_do_not(shelf, tmp_path):
    rows = [tiny.chat("what", "a" + " cat" * 40, **{ODD: 3})] * 2
    recipe = tiny.recipe(shelf.llm(), None, tiny.write_rows(tmp_path / "data.jsonl", rows), tmp_path / "run")
    (whole,) = {view.segments[1].tokens for view in motley.inspect(recipe, reporter=Silent())}
    run = motley.train(recipe, ["data.max_length=30"], reporter=Silent())
    learnt = run.metrics[0]["supervised_tokens"] / 2
    page = Page(motley.report(run))
    assert page.after("lost to max_length") == f"{1 - learnt / whole:.1%} of the supervised tokens"
    assert "onerror" in page.after("unread columns")
    assert "img" not in dict(page.tags)


def test_a_run_of_the_first_release_is_reported_with_its_figures(tmp_path):
    """`released/` has the files that 0.1.0 wrote for a short run with images, experts and two ranks."""
    page = Page(motley.report(Path(__file__).parent / "released", tmp_path))
    assert [text for text in page.texts if "damaged" in text] == []
    assert page.after("tokens of a sample") == "least 17, median 39, 95% up to 104, most 146"
    assert {"Loss", "Step 2, measured", "Tokens of each expert in step 2", "Which ranks hold what"} <= {*page.texts}


@pytest.mark.parametrize("steps", [0, 1, 20_000])
def test_metrics_alone_make_a_small_page_that_keeps_a_spike(steps, tmp_path):
    lines = ({"step": n + 1, "loss": {7: None, 999: 40.0}.get(n, 2.0), "lr": 0} for n in range(steps))
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": ')
    file = motley.report(tmp_path, tmp_path / "out" / "page.html")
    assert file.stat().st_size < 50_000 and "nan" not in file.read_text()
    assert ("40" in Page(file).texts) == (steps > 1)


@pytest.mark.parametrize("given", ["", "checkpoints/step-00000001"], ids=["the run", "a checkpoint"])
def test_a_run_may_lie_in_a_folder_called_checkpoints(given, tmp_path):
    (run := tmp_path / "checkpoints" / "first").mkdir(parents=True)
    tiny.write_rows(run / "metrics.jsonl", [{"step": 1, "loss": 2.0}])
    tiny.write_rows(tmp_path / "metrics.jsonl", [{"step": 1, "loss": 3.0}])
    assert motley.report(run / given) == run / "report.html"


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(MotleyError, match="holds no metrics"):
        motley.report(tmp_path)
