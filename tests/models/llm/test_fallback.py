"""Models that transformers runs train the function that it computes, or are refused at the start."""

from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import motley
from motley import MotleyError
from motley.engine.checkpoint.format import Checkpoint
from motley.engine.logging.reporter import Silent
from tests import tiny
from tests.models.llm.fallback_models import MIXTRAL, MODELS
from tests.oracle import Stock, error, first_step, trainer_of
from tests.runs import train


def assert_gradients_equal(gradients, model):
    expected = {f"llm.{name}": weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    largest = max(gradient.norm() for gradient in expected.values())
    for name, wanted in expected.items():
        assert wanted.norm() < 1e-6 * largest or error(gradients[name], wanted) <= 1e-4, name


@pytest.mark.parametrize("kind", MODELS)
def test_loss_and_gradients_are_those_of_the_stock_model_given_each_samples_ids(kind, shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm(kind, **MODELS[kind]), None, shelf.text, tmp_path, micro_tokens=1000)
    with trainer_of(recipe) as trainer:
        (loss := (stock := Stock(trainer)).loss(stock.rows[:6])).backward()
        metrics, gradients = first_step(trainer)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_gradients_equal(gradients, stock.model)


@pytest.mark.parametrize("kind", ["falcon_h1", "gemma3n_text"])
def test_a_model_that_needs_its_ids_exports_with_an_encoder(kind, recipe, shelf, tmp_path):
    run = train(recipe, f"llm.model={shelf.llm(kind, **MODELS[kind])}", "train.steps=1")
    assert motley.export(run, tmp_path / "export").classes == ("MotleyForConditionalGeneration",)


def test_experts_get_transformers_balance_loss_for_each_sample(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("mixtral", **MIXTRAL), None, shelf.text, tmp_path)
    with trainer_of(recipe, "llm.balance_loss=0.5") as trainer:
        stock, balance = Stock(trainer), 0
        samples = [stock.inputs(row)[0]["input_ids"] for row in stock.rows[:6]]
        for ids in samples:
            for logits in stock.model(ids, output_router_logits=True).router_logits:
                share = ids.numel() / sum(own.numel() for own in samples)
                balance += 0.5 * share * load_balancing_loss_func((logits,), 4, 2) / 2
        (stock.loss(stock.rows[:6]) + balance).backward()
        metrics, gradients = first_step(trainer)
    assert metrics["balance_loss"] == pytest.approx(balance.item(), rel=1e-5)
    assert_gradients_equal(gradients, stock.model)


def test_the_default_balance_loss_is_on_and_does_not_depend_on_the_layout(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("mixtral", **MIXTRAL), None, shelf.text, tmp_path)
    assert train(recipe, "train.steps=1").metrics[0]["balance_loss"] == pytest.approx(2e-4, rel=0.5)
    layout = ["llm.balance_loss=0.5", "llm.recompute=blocks"]
    assert motley.verify(recipe, layout, nproc=3, tolerance=1e-5, reporter=Silent()).ok


def test_a_model_that_attends_to_later_tokens_is_refused_before_the_first_step(shelf, tmp_path):
    llm = shelf.llm("gemma3_text", head_dim=16, use_bidirectional_attention=True)
    with pytest.raises(MotleyError, match="cannot be trained: in a padded batch its logits differ"):
        train(tiny.recipe(llm, None, shelf.text, tmp_path))
    assert not (tmp_path / "metrics.jsonl").exists()


def test_lora_lands_on_the_language_model_though_the_tower_is_as_deep(shelf, tmp_path):
    base = tiny.gemma3(tmp_path / "base")
    run = train(tiny.recipe(base, None, shelf.text, tmp_path / "run"), "llm.train=lora")
    names = Checkpoint.latest(run.output).weights.shapes()
    assert names and all("language_model" in name for name in names)
    assert run.metrics[0]["grad_norm"] > 0


def test_a_tower_rides_along_untouched_while_its_model_learns_text(shelf, tmp_path):
    base = tiny.gemma3(tmp_path / "base")
    run = train(tiny.recipe(base, None, shelf.text, tmp_path / "run", weight_decay=0.5))
    folder = Path(motley.export(run, tmp_path / "export"))
    before, after = (transformers.AutoModelForImageTextToText.from_pretrained(own) for own in (base, folder))
    for name, weight in before.named_parameters():
        assert torch.equal(weight, after.get_parameter(name)) == ("language_model" not in name), name
    assert (folder / "preprocessor_config.json").exists()


def test_a_multimodal_model_without_a_processor_is_refused_if_it_would_lose_a_part(recipe, shelf, tmp_path):
    with pytest.raises(MotleyError, match="gemma has no usable processor"):
        train(recipe, f"llm.model={tiny.gemma3(tmp_path / 'gemma')}", "encoders.image={}")
    with pytest.raises(MotleyError, match="qwen has no usable processor"):
        train(recipe, f"llm.model={tiny.qwen3_5(tmp_path / 'qwen')}", "encoders={}", f"data.train={shelf.text}")
    assert not (tmp_path / "run").exists()
