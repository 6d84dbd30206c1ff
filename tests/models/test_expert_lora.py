"""LoRA on routed experts. The oracle is transformers, with `W + scale × B @ A` in place of each expert's weights."""

import shutil

import pytest
import torch

import motley
from motley import MotleyError
from tests import tiny
from tests.exports.sources import source_of
from tests.oracle import Stock, error, first_step, trainer_of
from tests.runs import train

EXPERTS = 8
ALPHA = 6


def lora(rank):
    return "llm.train=lora", f"llm.lora={{rank: {rank}, alpha: {ALPHA}, targets: [experts]}}"


def add_to_experts(model, adapters, rank):
    """Makes the stock model's experts functions of the `adapters`, which are under Motley's names."""

    def update(layer, name):
        a, b = (adapters[f"llm.layers.{layer}.moe.experts.{name}_lora_{half}"] for half in "ab")
        return ALPHA / rank * b.unflatten(0, (EXPERTS, -1)) @ a.unflatten(0, (EXPERTS, -1))

    for path, weight in list(model.named_parameters()):
        owner, _, attribute = path.rpartition(".")
        if owner.endswith(".experts"):
            layer = owner.split(".")[2]
            updates = [update(layer, name) for name in attribute.removesuffix("_proj").split("_")]
            experts = model.get_submodule(owner)
            delattr(experts, attribute)
            setattr(experts, attribute, weight + torch.cat(updates, dim=1))


@pytest.mark.parametrize(
    ("kind", "changes", "rank"),
    [("qwen3_moe", {}, 3), ("nemotron_h", {"moe_latent_size": 16}, 8), ("qwen3_5_moe_text", {}, 4)],
)
def test_loss_and_gradients_are_those_of_transformers_with_merged_weights(kind, changes, rank, shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm(kind, **changes), None, shelf.text, tmp_path)
    with trainer_of(recipe, *lora(rank)) as trainer:
        torch.manual_seed(0)
        adapters = {}
        for weight in trainer.rank.parts["llm"].trained:
            if weight.name.endswith("lora_b"):
                assert not weight.value().any()
                weight.value().detach().normal_(std=0.1)
            adapters[weight.name] = weight.value().detach().clone().requires_grad_()
        stock = Stock(trainer)
        add_to_experts(stock.model, adapters, rank)
        expected_loss = stock.loss(stock.rows[:6])
        expected_loss.backward()
        metrics, gradients = first_step(trainer)
    assert metrics["loss"] == pytest.approx(expected_loss.item(), rel=1e-5)
    for name, adapter in adapters.items():
        assert adapter.grad.any()
        assert error(gradients[name], adapter.grad) <= 1e-5, name


def test_a_later_stage_merges_the_adapters_into_shards_that_cut_through_experts(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("qwen3_moe", num_hidden_layers=2), None, shelf.text, tmp_path / "first")
    shared = [f"data.eval={shelf.text}", "train.steps=2"]
    first = train(recipe, *shared, *lora(4), "train.lr=1e-2")
    start = [*shared, "train.lr=0", f"start_from={first.output}", f"output={tmp_path / 'second'}"]
    second = train(recipe, *start, "train.steps=1", nproc=3)
    assert second.metrics[-1]["eval_loss"] == pytest.approx(first.metrics[-1]["eval_loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("kind", "key", "message"),
    [
        ("llama", "llm", "this model has none"),
        ("mixtral", "llm", "transformers runs this model's"),
        ("qwen3_moe", "encoders.image", "for the LLM alone"),
    ],
)
def test_it_is_refused_without_routed_experts_of_motleys_own(kind, key, message, shelf, tmp_path):
    recipe = tiny.recipe(str(source_of(kind, shelf)), shelf.encoder(), shelf.data, tmp_path)
    overrides = [f"{key}.train=lora", f"{key}.lora.targets=[attention, experts]"]
    refusal = f"{key}.lora.targets.*`experts`.*{message}"
    with pytest.raises(MotleyError, match=refusal):
        train(recipe, *overrides)
    with pytest.raises(MotleyError, match=refusal):
        motley.plan(recipe, overrides, gpus=1)


def test_a_run_under_ep_resumes_in_one_process(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("qwen3_moe", num_hidden_layers=2), None, shelf.text, tmp_path / "run")
    shared = [*lora(4), "train={steps: 4, save_every: 2, lr: 1e-2, eps: 1e-3}"]
    uninterrupted = train(recipe, *shared, "llm.layout.ep=2", nproc=2)
    expected = [line["loss"] for line in uninterrupted.metrics]
    shutil.rmtree(uninterrupted.output / "checkpoints" / "step-00000004")
    assert (uninterrupted.output / "checkpoints" / "step-00000002").exists()
    assert [line["loss"] for line in train(recipe, *shared).metrics] == pytest.approx(expected, rel=1e-5)
