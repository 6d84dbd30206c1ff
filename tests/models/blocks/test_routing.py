"""The balance loss and the selection bias, worked out again from transformers' routers one document at a time."""

import pytest
import torch

import motley
from motley.engine.inference import Run
from motley.engine.logging.reporter import Silent
from tests import tiny
from tests.oracle import Stock, error, first_step, trainer_of


def routed(stock, rows):
    """The loss; and by router, each document's logits and choices."""
    seen = {}
    for module in stock.model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(lambda router, _, out: seen.setdefault(router, []).append((out[0], out[2])))
    return stock.loss(rows), list(seen.values())


@pytest.mark.parametrize("kind", ["qwen3_moe", "nemotron_h"])
@pytest.mark.parametrize("overrides", [["train.micro_tokens=1000"], ["train.micro_tokens=50", "llm.recompute=blocks"]])
def test_the_balance_loss_is_by_document_and_weighted_by_its_tokens(kind, overrides, shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm(kind), None, shelf.text, tmp_path)
    with trainer_of(recipe, "llm.balance_loss=0.5", *overrides) as trainer:
        stock = Stock(trainer)
        loss, routers = routed(stock, stock.rows[:6])
        balance = 0
        for documents in routers:
            for logits, choices in documents:
                scores = logits.softmax(1) if kind == "qwen3_moe" else logits.sigmoid()
                chosen = choices.flatten().bincount(minlength=8) / choices.numel()
                share = len(logits) / sum(len(own) for own, _ in documents)
                balance += 0.5 * share * 8 * (chosen * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()
        (loss + balance).backward()
        expected = stock.by_motley_name(lambda parameter: parameter.grad, tmp_path)
        metrics, gradients = first_step(trainer)
    assert (metrics["loss"], metrics["balance_loss"]) == pytest.approx((loss.item(), balance.item()), rel=1e-6)
    assert max(error(gradient, expected[name]) for name, gradient in gradients.items()) <= 1e-5


def biases(parts):
    return torch.stack(list(parts["llm"].network.states().values()))


def test_the_bias_moves_against_the_steps_counts_and_is_saved_and_exported(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("nemotron_h"), None, shelf.text, tmp_path / "run", steps=1)
    with trainer_of(recipe) as trainer:
        stock, before = Stock(trainer), biases(trainer.rank.parts)
        _, routers = routed(stock, stock.rows[:6])
    counts = torch.stack(
        [torch.cat([choices for _, choices in own]).flatten().bincount(minlength=8) for own in routers]
    )
    expected = before + 0.01 * (counts.float().mean(1, keepdim=True) - counts).sign()

    run = motley.train(recipe, ["llm.router_bias_rate=0.01", "llm.recompute=blocks"], reporter=Silent())
    with Run(run).loaded() as model:
        assert torch.allclose(biases(model.rank.parts).cpu(), expected, atol=1e-7, rtol=0)
    assert motley.export(run, tmp_path / "export").classes == ("NemotronHForCausalLM",)


def test_under_lora_the_routers_are_left_alone_and_mambas_projections_train(shelf, tmp_path):
    with trainer_of(tiny.recipe(shelf.llm("nemotron_h"), None, shelf.text, tmp_path), "llm.train=lora") as trainer:
        before = biases(trainer.rank.parts)
        metrics, gradients = first_step(trainer)
    assert metrics["balance_loss"] == 0 and torch.equal(biases(trainer.rank.parts), before)
    assert all(gradients[f"llm.layers.0.mamba.{piece}.lora_b"].any() for piece in ("z", "x", "b", "c", "dt", "out"))


def test_new_mamba_weights_have_transformers_rates_and_step_sizes(shelf, tmp_path):
    with trainer_of(tiny.recipe(shelf.llm("mamba2"), None, shelf.text, tmp_path), "llm.init=random") as trainer:
        mamba = trainer.rank.parts["llm"].network.layers["0"].mamba
    steps = torch.nn.functional.softplus(mamba.dt_bias)
    assert torch.allclose(mamba.A_log.exp(), torch.arange(1.0, 9))
    assert steps.min() >= 0.001 and steps.max() <= 0.1 and len(steps.unique()) == 8
