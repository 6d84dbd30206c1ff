"""Muon in bf16 on a GPU."""

import math

import pytest
import torch

import motley
from motley.engine.logging.reporter import Silent
from motley.engine.step.optimizer import ALONE
from motley.optim.muon import Muon
from motley.recipe import Train
from motley.rl import Engine, Rollout
from tests import tiny
from tests.gpu.checks import GPU
from tests.optim.muon_oracle import beside_torchs_muon, weight_of
from tests.oracle import BF16, error

pytestmark = pytest.mark.gpu
SETTINGS = Train(optimizer="muon", weight_decay=0.1)
EAGER = ["train.optimizer=muon", GPU, "train.compile=false"]


def test_it_equals_torchs_muon_and_float64_within_rounding():
    for weight, mine, theirs, exact in beside_torchs_muon(SETTINGS, "cuda"):
        assert error(mine, theirs) <= 5 * BF16
        assert error(mine, exact) <= 5 * BF16
        assert torch.equal(weight.parameter, weight.value().bfloat16())


def test_neither_an_update_nor_a_skip_makes_the_host_wait():
    weight = weight_of("experts", torch.randn(4 * 32, 96, device="cuda"), torch.bfloat16)
    rule = Muon([weight], SETTINGS, {"experts": 4}, torch.bfloat16, ALONE)
    one, zero = torch.ones((), device="cuda"), torch.zeros((), device="cuda")
    values = [weight.value().clone()]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for factor, skip in ((1.0, zero), (math.nan, one)):
            weight.main_grad.total = factor * torch.randn_like(weight.parameter)
            rule.update(0.1, factor * one, skip)
            values.append(weight.value().clone())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(values[0], values[1])
    assert torch.equal(values[1], values[2])


def test_a_run_with_experts_learns(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("qwen3_moe", num_hidden_layers=2), None, shelf.text, tmp_path, steps=20, lr=1e-2)
    metrics = motley.train(recipe, EAGER, reporter=Silent()).metrics
    assert metrics[-1]["loss"] < 0.7 * metrics[0]["loss"]


def test_two_ranks_on_one_card_update_as_one_process(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm(num_hidden_layers=2), None, shelf.text, tmp_path, share_gpus=True)
    comparison = motley.verify(recipe, EAGER, nproc=2, steps=2, precision="bf16", tolerance=1, reporter=Silent())
    assert comparison.updates["llm"].size <= 1e-5


def test_an_engine_raises_what_has_an_advantage(shelf, tmp_path):
    recipe = {"llm": {"model": shelf.llm()}, "objective": "grpo", "train": {"lr": 1e-3}, "output": str(tmp_path)}
    with Engine(recipe, [*EAGER, "train.tensorboard=false"], reporter=Silent()) as engine:
        good, bad = Rollout([5, 6, 7], [8, 9]), Rollout([5, 6, 7], [10, 11, 12])
        start = dict(engine.weights())
        before = engine.logprobs([good, bad])
        for rollout, advantage, logprobs in zip((good, bad), (1, -1), before, strict=True):
            values = {"advantage": advantage, "logprobs": logprobs}
            engine.forward_backward([Rollout(rollout.prompt, rollout.answer, values)], denominator=5)
        assert engine.step()["updated"]
        after = engine.logprobs([good, bad])
        assert not any(torch.equal(tensor, start[name]) for name, tensor in engine.weights())
    assert after[0].sum() > before[0].sum()
    assert after[1].sum() < before[1].sum()
