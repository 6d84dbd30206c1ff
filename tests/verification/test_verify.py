"""`verify` can fail: each of these faults is planted in the layout's ranks alone."""

from dataclasses import replace
from functools import partial

import pytest
from typer.testing import CliRunner

import motley
from motley.cli.main import app
from motley.engine.input import collate
from motley.engine.logging.reporter import Silent
from motley.engine.model.part import Part
from motley.engine.model.weights import MasterWeight
from motley.engine.step.executor import Executor
from motley.optim import adamw
from motley.parallel.fsdp_unit import ShardedParameter
from motley.verification import replay
from motley.verification.replay import record
from tests import tiny


def wrong_route():
    def swapped(*arguments):
        right = route(*arguments)
        return replace(right, position=right.position[::-1].copy())

    route, collate.route = collate.route, swapped


def mean_for_a_sum():
    def averaging(parameter, piece):
        add(parameter, piece / 2)

    add, ShardedParameter.add_gradient = ShardedParameter.add_gradient, averaging


def missing_tp_reduction():
    def forgetful(part):
        everything, part.trained = part.trained, [weight for weight in part.trained if "q_norm" not in weight.name]
        finish(part)
        part.trained = everything

    finish, Part.finish_gradients = Part.finish_gradients, forgetful


def faulty(plant, job, *arguments):
    if job.topology.world > 1:
        plant()
    return record(job, *arguments)


@pytest.fixture
def layout(shelf):
    return [f"llm.model={shelf.llm('qwen3')}", "llm.layout={tp: 2, dp: 2}"]


def planted(monkeypatch, fault):
    monkeypatch.setattr(replay, "record", partial(faulty, fault))


def test_a_wrong_route_shows_in_the_loss(recipe, layout, monkeypatch):
    planted(monkeypatch, wrong_route)
    comparison = motley.verify(recipe, layout, nproc=4, reporter=Silent())
    assert not comparison.ok and comparison.loss > 1e-4


def test_a_mean_for_a_sum_shows_in_the_raw_gradients_though_adam_hides_it(recipe, layout, monkeypatch):
    planted(monkeypatch, mean_for_a_sum)
    comparison = motley.verify(recipe, layout, nproc=4, steps=1, reporter=Silent())
    assert not comparison.ok and comparison.loss < 1e-6
    assert comparison.gradients["llm"].size == pytest.approx(0.5, rel=1e-3)
    assert comparison.gradients["image.projector"].size < 1e-5


@pytest.mark.parametrize("fault", [None, missing_tp_reduction])
def test_the_command_names_the_weight_that_a_missing_tp_reduction_spoils(fault, recipe, layout, tmp_path, monkeypatch):
    if fault:
        planted(monkeypatch, fault)
    tiny.write_recipe(tmp_path, recipe)
    result = CliRunner().invoke(app, ["verify", str(tmp_path / "recipe.yaml"), *layout, "--nproc", "4", "--steps", "1"])
    assert result.exit_code == bool(fault), result.output
    assert ("✗ The layout differs" if fault else "✓ The layout gives the result of one process") in result.output
    assert not fault or "q_norm" in result.output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("encoder", ["siglip", "dinov2"])
def test_shrink_checks_the_same_layout_on_fewer_layers(encoder, recipe, shelf, capsys):
    deep = [
        f"llm.model={shelf.llm('qwen2', num_hidden_layers=9)}",
        f"encoders.image.model={shelf.encoder(encoder, num_hidden_layers=5)}",
    ]
    assert motley.verify(recipe, [*deep, "llm.layout={pp: 3, stages: [4, 4, 1]}"], nproc=3, shrink=True).ok
    assert "llm layers 2 " in (printed := capsys.readouterr().out) and "first 3 of 9 layers" in printed


def slightly_wrong():
    def scaled(part):
        finish(part)
        part.trained[0].gradient().mul_(1.001)

    finish, Part.finish_gradients = Part.finish_gradients, scaled


def test_a_small_difference_passes_only_if_rounding_explains_it(recipe, layout, shelf, monkeypatch):
    touchy = f"llm.model={shelf.llm(initializer_range=0.5)}"
    comparison = motley.verify(recipe, [*layout, touchy], nproc=4, reporter=Silent())
    assert comparison.ok and comparison.largest > 1e-5

    planted(monkeypatch, slightly_wrong)
    comparison = motley.verify(recipe, layout, nproc=4, reporter=Silent())
    assert not comparison.ok and comparison.rounding < 1e-5


def no_update():
    adamw.adamw = lambda *_: None


def one_update_too_long():
    def longer(slots, rule, *others):
        update(slots[:1], rule._replace(lr=1.01 * rule.lr), *others)
        update(slots[1:], rule, *others)

    update, adamw.adamw = adamw.adamw, longer


def stale_rounded_weights():
    MasterWeight.rounded = lambda weight: None


def one_gradient_scaled(factor):
    def scaled(part):
        finish(part)
        for weight in part.trained:
            if weight.name == "llm.norm.weight":
                weight.gradient().mul_(factor)

    finish, Part.finish_gradients = Part.finish_gradients, scaled


def loss_too_large():
    def larger(executor, *arguments):
        return 1.0001 * run(executor, *arguments)

    run, Executor.run = Executor.run, larger


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(one_update_too_long, "update"), (loss_too_large, "loss"), (partial(one_gradient_scaled, 1.001), "gradient")],
    ids=["update", "loss", "gradient"],
)
def test_the_noise_of_a_badly_conditioned_model_hides_no_small_fault(fault, kind, recipe, layout, shelf, monkeypatch):
    planted(monkeypatch, fault)
    touchy = f"llm.model={shelf.llm(initializer_range=0.5)}"
    comparison = motley.verify(recipe, [*layout, touchy], nproc=4, reporter=Silent())
    assert not comparison.ok and comparison.worst.kind == kind


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (None, None),
        (no_update, "update"),
        (one_update_too_long, "update"),
        (partial(one_gradient_scaled, 1.05), "gradient"),
        (stale_rounded_weights, "gradient"),
    ],
    ids=["none", "no update", "update", "gradient", "stale weights"],
)
def test_bf16_passes_a_right_layout_and_no_fault(fault, kind, recipe, shelf, monkeypatch):
    if fault:
        planted(monkeypatch, fault)
    layout = [f"llm.model={shelf.llm('qwen3')}", "llm.layout.tp=2"]
    comparison = motley.verify(recipe, layout, nproc=2, precision="bf16", reporter=Silent())
    assert comparison.ok == (fault is None), comparison.worst
    assert fault is None or comparison.worst.kind == kind
