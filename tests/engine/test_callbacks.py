import json
from pathlib import Path

import pytest

import motley
from motley import MotleyError
from motley.engine import callbacks, trainer
from tests import tiny
from tests.drill import results
from tests.engine.checkpoint.saved import steps_saved
from tests.runs import train

PLUGIN = """
import json
import motley
from motley.engine import callbacks

class Asking(motley.Callback):
    def on_step(self, metrics, control):
        with (control.run / "seen").open("a") as file:
            print(json.dumps([metrics["step"], metrics["loss"]]), file=file)
        if metrics["step"] == 1:
            control.save()
        if metrics["step"] == 3:
            control.stop()

callbacks.register(Asking())
"""


@pytest.fixture
def recipe(shelf, tmp_path, monkeypatch):
    monkeypatch.setattr(callbacks, "_REGISTERED", [])
    return tiny.recipe(shelf.llm(), None, shelf.text, tmp_path / "run", steps=5, batch_size=2)


class Recording(motley.Callback):
    def __init__(self, stop_at=None):
        self.steps, self.evaluations, self.stop_at = [], [], stop_at

    def on_step(self, metrics, control):
        self.steps.append(dict(metrics))
        metrics["loss"] = -1

    def on_evaluation(self, metrics, control):
        self.evaluations.append(metrics)
        if metrics["step"] == self.stop_at:
            control.stop()


def test_a_callback_sees_what_is_logged_and_its_stop_resumes_to_the_same_result(recipe, shelf, tmp_path):
    evaluated = [f"data.eval={shelf.text}", "train.eval_every=2"]
    recording = Recording(stop_at=2)
    assert len(train(recipe, *evaluated, callbacks=[recording]).metrics) == 2
    run = train(recipe, *evaluated, callbacks=[recording])
    assert results(run) == results(train(recipe, *evaluated, f"output={tmp_path / 'plain'}"))

    losses = {line["step"]: line["eval_loss"] for line in run.metrics if "eval_loss" in line}
    assert recording.steps == [{key: line[key] for key in line if key != "eval_loss"} for line in run.metrics]
    assert [(seen["step"], seen["eval_loss"]) for seen in recording.evaluations] == [*losses.items()]
    assert [*losses] == [2, 4, 5] and recording.evaluations[-1]["best_eval_loss"] == min(losses.values())


def test_a_plugins_callback_steers_all_ranks_and_no_other_recipe(recipe, tmp_path):
    (tmp_path / "asking.py").write_text(PLUGIN)
    run = train(recipe, f"plugins=[{tmp_path / 'asking.py'}]", nproc=2)
    assert steps_saved(run.output) == [1, 3]
    seen = [json.loads(line) for line in (run.output / "seen").read_text().splitlines()]
    assert seen == [[line["step"], line["loss"]] for line in run.metrics]
    assert len(train(recipe, f"output={tmp_path / 'other'}").metrics) == 5


def test_a_callback_that_fails_loses_no_step(recipe, tmp_path):
    class Failing(motley.Callback):
        def on_step(self, metrics, control):
            return 1 / (metrics["step"] - 2)

    with pytest.raises(ZeroDivisionError):
        train(recipe, callbacks=[Failing()])
    assert steps_saved(tmp_path / "run") == [2] and len(results(tmp_path / "run")) == 2


def test_a_callback_that_could_not_work_is_refused_before_the_run(recipe, tmp_path):
    class Misnamed(motley.Callback):
        def on_step_end(self, metrics, control): ...

    class Local(motley.Callback): ...

    for given, options, message in [
        ([Misnamed()], {}, "on_step_end would never be called"),
        ([Recording], {}, "no instance of a subclass"),
        (Recording(), {}, "takes a list"),
        ([Local()], {"nproc": 2}, "Local cannot be copied to the ranks"),
    ]:
        with pytest.raises(MotleyError, match=message):
            train(recipe, callbacks=given, **options)
    assert not (tmp_path / "run").exists()


def test_the_callback_in_the_docs_saves_and_stops(recipe, shelf, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    (tmp_path / "good.py").write_text(page.partition("## A callback")[2].split("```")[1].removeprefix("python"))
    losses = iter([0.9, 0.8, 0.4])
    monkeypatch.setattr(trainer, "evaluation_means", lambda *_: {"loss": next(losses)})
    run = train(recipe, f"plugins=[{tmp_path / 'good.py'}]", f"data.eval={shelf.text}", "train.eval_every=1")
    assert steps_saved(run) == [1, 3]
