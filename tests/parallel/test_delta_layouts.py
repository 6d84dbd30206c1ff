"""Qwen3.5's gated delta nets, gated attention and gated shared expert give the result of one process."""

import random

import pytest

import motley
from motley.engine.logging.reporter import Silent
from tests.faults import StopAfter
from tests.parallel.layouts import FROZEN, assert_equals_one_process, case, recipe_of
from tests.runs import assert_same_weights


def drawn(seed):
    """The model has 8 value heads on 2 key heads, so `tp × cp` of 4 or 8 splits a key head."""
    rng = random.Random(seed)
    while True:
        tp, cp, pp, dp = (rng.choice(sizes) for sizes in ([1, 2, 4], [1, 2, 4], [1, 2], [1, 2, 3]))
        if tp * cp * pp > 1 and tp * cp * pp * dp <= (4 if seed < 12 else 8):
            break
    has_experts = seed % 2
    ep = rng.choice([size for size in (2, 4) if tp * cp * dp % size == 0] or [1]) if has_experts else 1
    sharding = f"replicate: {rng.choice([1, dp])}, reshard: {rng.choice([True, False])}"
    return case(
        tp * cp * pp * dp,
        "",
        f"tp: {tp}, cp: {cp}, pp: {pp}, ep: {ep}, {sharding}",
        FROZEN,
        # A's gradient is proportional to B, which is nothing but Adam's updates: a small eps magnifies its rounding.
        *(["llm.train=lora", "train.eps=1e-3"] if seed % 3 == 0 else []),
        f"llm.recompute={rng.choice(['none', 'selective', 'blocks'])}",
        f"train.micro_tokens={rng.choice([30, 100, 400])}",
        *(["llm.balance_loss=0.05"] if has_experts else []),
        model="qwen3.5 moe" if has_experts else "qwen3.5",
    )


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 18))])
def test_a_drawn_layout_equals_one_process(seed, shelf, tmp_path):
    chosen = drawn(seed)
    assert_equals_one_process(recipe_of(chosen, shelf, tmp_path), chosen["overrides"], chosen["ranks"])


def test_a_run_resumes_on_another_layout(shelf, tmp_path):
    recipe = recipe_of(case(2, model="qwen3.5 moe"), shelf, tmp_path / "run", steps=4, eps=1e-5)
    with pytest.raises(motley.Stopped):
        motley.train(recipe, [FROZEN, "llm.layout={tp: 2, ep: 2}"], nproc=2, reporter=StopAfter(2))
    resumed = motley.train(recipe, [FROZEN, "llm.layout={cp: 2, pp: 2}"], nproc=4, reporter=Silent())
    assert_same_weights(resumed, motley.train(recipe, [FROZEN, f"output={tmp_path / 'whole'}"], reporter=Silent()))
