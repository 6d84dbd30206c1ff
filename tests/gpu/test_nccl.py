"""Several NCCL ranks, on one card if need be: compiled and in bf16, they agree with one process and don't hang."""

from functools import partial

import pytest

import motley
from motley.engine.checkpoint.format import Checkpoint
from motley.engine.logging.metrics import read_metrics
from motley.engine.logging.reporter import Silent
from motley.engine.runtime import launch
from motley.errors import RankFailed
from motley.recipe import Train
from tests.faults import (
    STEPS,
    After,
    StopAfter,
    fail,
    hanging,
    kill_the_worker,
    run_out_of_memory,
    train_task,
    with_a_fault,
)
from tests.parallel.layouts import FROZEN, case, recipe_of
from tests.runs import assert_same_weights

pytestmark = pytest.mark.gpu
TOLERANCES = {"fp32": 1e-5, "bf16": 5e-2}
SMALL = "train.micro_tokens=60"

EVERY_EXPERT = "llm.config.num_experts_per_tok=8"  # so that rounding cannot change a token's choice

CASES = {
    "mamba cp and ep": case(4, "", "cp: 2, ep: 2", FROZEN, EVERY_EXPERT, "llm.recompute=blocks", model="hybrid"),
    "gated experts, fsdp and ep": case(4, "", "ep: 2", FROZEN, EVERY_EXPERT, model="qwen3 moe"),
    "ep, selectively recomputed": case(
        2, "", "ep: 2", FROZEN, EVERY_EXPERT, SMALL, "llm.recompute=selective", model="qwen3 moe"
    ),
    "hsdp, weights kept": case(4, "", "replicate: 2, reshard: false, shard_gradients: true", FROZEN, SMALL),
    "tp and fsdp, with sums in the matmuls": case(4, "", "tp: 2", FROZEN, SMALL, model="large matmuls"),
    "delta nets, cp and ep": case(2, "", "cp: 2, ep: 2", FROZEN, EVERY_EXPERT, model="qwen3.5 moe, wide heads"),
    "delta nets in Triton, tp": case(2, "", "tp: 2", FROZEN, "llm.recompute=blocks", model="qwen3.5, wide heads"),
    "lora under fsdp": case(2, "", "", FROZEN, "llm.train=lora"),
    "fsdp on the fused gate": case(2, "", "", FROZEN, SMALL, model="wide heads"),
    "disjoint, pp and tp": case(6, "ranks: 0-1, tp: 2", "ranks: 2-5, pp: 2, tp: 2", SMALL, model="tied"),
    "tp on heads that take the Triton kernels": case(2, "", "tp: 2", FROZEN, model="wide heads"),
    "shared, pp and cp": case(4, "replicate: 2", "pp: 2, cp: 2", SMALL, "llm.recompute=blocks", model="window"),
    "partly shared, tp and cp, prefetch": case(
        5,
        "ranks: 0-1, replicate: 1",
        "ranks: 1-4, tp: 2, cp: 2",
        FROZEN,
        "encoders.image.prefetch=2",
        SMALL,
        model="qwen3",
    ),
}


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("name", CASES)
def test_a_layout_agrees_with_one_process(name, precision, shelf, tmp_path):
    chosen = CASES[name]
    recipe = recipe_of(chosen, shelf, tmp_path, device="cuda", share_gpus=True, lr=1e-4)
    comparison = motley.verify(
        recipe,
        chosen["overrides"],
        nproc=chosen["ranks"],
        precision=precision,
        tolerance=TOLERANCES[precision],
        reporter=Silent(),
    )
    print(name, precision, f"loss {comparison.loss:.1e}", comparison.gradients, comparison.updates)
    assert comparison.ok, comparison


def test_a_stopped_run_resumes_on_another_layout(shelf, tmp_path):
    chosen = case(3, "ranks: [0]", "ranks: 1-2", FROZEN, "encoders.image.prefetch=2", "train.save_every=1")
    recipe = recipe_of(chosen, shelf, tmp_path, device="cuda", share_gpus=True, precision="fp32", steps=4, eps=1e-5)
    with pytest.raises(motley.Stopped):
        motley.train(recipe, chosen["overrides"], nproc=3, reporter=StopAfter(2))
    resumed = motley.train(recipe, [FROZEN, "llm.layout.tp=2"], nproc=2, reporter=Silent())
    assert_same_weights(resumed, motley.train(recipe, [FROZEN, f"output={tmp_path / 'whole'}"], reporter=Silent()))


def test_a_rank_that_hangs_is_named():
    with pytest.raises(RankFailed, match=r"first:\n  rank 1: step 0, dawdling; does not answer"):
        launch.launch(partial(hanging, "stopped", Train(device="cuda", share_gpus=True, timeout=2)), 3)


def test_fp8_gives_the_losses_of_one_process_when_sharded(shelf, tmp_path):
    recipe = recipe_of(case(4, model="wide heads"), shelf, tmp_path, device="cuda", share_gpus=True, lr=1e-4)
    fp8 = ["train.precision=fp8", "train.compile=false"]
    one = motley.train(recipe, [*fp8, f"output={tmp_path / 'one'}"], reporter=Silent())
    four = motley.train(recipe, [*fp8, "llm.layout.tp=2"], nproc=4, reporter=Silent())
    for key, within in (("loss", 2**-8), ("grad_norm", 2**-4)):
        assert [line[key] for line in four.metrics] == pytest.approx([line[key] for line in one.metrics], rel=within)


@pytest.mark.parametrize("cause", ["out of memory", "the first cause", "data worker"])
def test_a_job_that_fails_saves_first(cause, shelf, tmp_path, monkeypatch):
    recipe = recipe_of(case(2), shelf, tmp_path / "run", device="cuda", share_gpus=True, precision="fp32", eps=1e-5)
    reporters = {"the first cause": After(2, fail), "data worker": After(2, kill_the_worker)}
    with monkeypatch.context() as patch, pytest.raises((motley.MotleyError, RankFailed), match=cause):
        if cause == "out of memory":
            patch.setattr(train_task, "_train", partial(with_a_fault, run_out_of_memory))
        motley.train(recipe, STEPS, nproc=2, reporter=reporters.get(cause, Silent()))
    assert Checkpoint.latest(tmp_path / "run").progress.step == len(read_metrics(tmp_path / "run")) >= 2
    resumed = motley.train(recipe, STEPS, reporter=Silent())
    assert_same_weights(resumed, motley.train(recipe, [*STEPS, f"output={tmp_path / 'whole'}"], reporter=Silent()))


def test_verify_passes_a_right_layout_in_bf16_with_its_own_limits(shelf, tmp_path):
    recipe = recipe_of(case(2, model="wide heads"), shelf, tmp_path, device="cuda", share_gpus=True)
    comparison = motley.verify(recipe, [FROZEN, "llm.layout.tp=2"], nproc=2, precision="bf16", reporter=Silent())
    print(comparison.worst, comparison.loss, comparison.rounding)
    assert comparison.ok
