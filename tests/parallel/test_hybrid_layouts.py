"""Mamba under TP and CP, and experts under EP, give the result of one process."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import motley
from motley.engine.logging.reporter import Silent
from tests import tiny
from tests.drill import results
from tests.oracle import trainer_of
from tests.parallel.layouts import FROZEN, LORA, RECOMPUTE, SELECTIVE, assert_equals_one_process, case, recipe_of

BALANCED = "llm.balance_loss=0.05"  # large enough for a fault in it to show in the routers' gradients
EXPERT_LORA = ("llm.train=lora", "llm.lora={rank: 3, targets: [attention, experts]}", "train.eps=1e-3")


def hybrid(ranks, llm, *more, image="", model="hybrid", encoder="radio"):
    return case(ranks, image, llm, *[BALANCED] * (model != "mamba"), *more, model=model, encoder=encoder)


CASES = {
    "fsdp over experts": hybrid(3, ""),
    "tp": hybrid(2, "tp: 2", image="tp: 2"),
    "tp splits a group and its norm": hybrid(4, "tp: 4", image="tp: 4", encoder="radio with registers"),
    "tp cuts groups unevenly": hybrid(2, "tp: 2", model="hybrid, three groups"),
    "cp": hybrid(2, "cp: 2"),
    "cp splits a group": hybrid(4, "cp: 4", model="mamba"),
    "tp and cp on uneven groups": hybrid(6, "tp: 2, cp: 3", model="hybrid, three groups"),
    "ep from dp": hybrid(2, "ep: 2"),
    "ep from tp": hybrid(2, "tp: 2, ep: 2", model="qwen3 moe"),
    "ep from cp, recomputed": hybrid(2, "cp: 2, ep: 2", *RECOMPUTE),
    "ep, selectively recomputed": hybrid(4, "ep: 4", *SELECTIVE, "train.micro_tokens=50"),
    "ep from cp, selectively recomputed": hybrid(2, "cp: 2, ep: 2", *SELECTIVE, model="qwen3 moe"),
    "an expert on each rank": hybrid(8, "tp: 2, cp: 2, ep: 8"),
    "ep and fsdp": hybrid(4, "ep: 2", *RECOMPUTE, model="qwen3 moe"),
    "ep and hsdp": hybrid(8, "ep: 2, replicate: 2"),
    "ep across plain replicas": hybrid(4, "ep: 4, replicate: 4"),
    "ep, tp and interleaved stages": hybrid(8, "tp: 2, pp: 2, interleave: 3, ep: 2", "train.micro_tokens=50"),
    "ep, cp and a stage without experts": hybrid(6, "cp: 2, pp: 3, stages: [2, 2, 2], ep: 2", *RECOMPUTE),
    # A's gradient is proportional to B, which is nothing but Adam's updates: a small eps would magnify rounding in it.
    "lora on mamba": hybrid(4, "tp: 2, cp: 2, ep: 2", *LORA, "train.eps=1e-3"),
    "lora on experts, ep and fsdp": hybrid(4, "ep: 2", *EXPERT_LORA, model="qwen3 moe"),
    "lora on experts, ep from tp, recomputed": hybrid(2, "tp: 2, ep: 2", *EXPERT_LORA, *RECOMPUTE, model="qwen3 moe"),
    "lora on experts, ep, selectively recomputed": hybrid(2, "ep: 2", *EXPERT_LORA, *SELECTIVE),
    "lora on experts, tp": hybrid(2, "tp: 2", *EXPERT_LORA),
    "frozen hybrid": hybrid(3, "ranks: 1-2, ep: 2", "llm.train=frozen", FROZEN, image="ranks: [0]"),
    "tp on the mlps only": hybrid(3, "tp: 3, tp_plan: mlp", *RECOMPUTE, model="hybrid, dense"),
    "tp on the mlps only, with cp and ep": hybrid(4, "tp: 2, cp: 2, ep: 4, tp_plan: mlp"),
}


RARE = ("an expert on each rank", "ep and hsdp", "tp on the mlps only, with cp and ep", "ep, selectively recomputed")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in RARE)) for name in CASES])
def test_a_layout_equals_one_process(name, shelf, tmp_path):
    chosen = CASES[name]
    assert_equals_one_process(recipe_of(chosen, shelf, tmp_path), chosen["overrides"], chosen["ranks"])


def test_experts_that_get_no_token_leave_a_rank_without_rows(shelf, tmp_path):
    folder = tiny.llm(tmp_path / "llm", "nemotron_h")
    weights = load_file(tmp_path / "llm" / "model.safetensors")
    for name in weights:
        if name.endswith("e_score_correction_bias"):
            weights[name][6:] = -10
    save_file(weights, tmp_path / "llm" / "model.safetensors")
    recipe = tiny.recipe(folder, shelf.encoder(), shelf.data, tmp_path / "run")
    with trainer_of(recipe) as trainer, trainer.feed() as feed:
        trainer.rank.executor.run(next(feed))
        loads = torch.stack(list(trainer.rank.parts["llm"].routers.loads.values()))
    assert loads[:, :6].all() and not loads[:, 6:8].any()
    assert_equals_one_process(recipe, [BALANCED, "llm.layout.ep=4"], 4)


@pytest.mark.slow
def test_the_reference_run_has_the_losses_of_one_process_for_twenty_steps_and_resumes_at_ten(shelf, tmp_path):
    """The shipped recipe, at small width. Its `eps` is raised for the reason that `verify` raises it."""
    recipe = Path(__file__).parents[2] / "recipes" / "hybrid-reference.yaml"
    small = [f"llm.model={shelf.llm('nemotron_h', moe_intermediate_size=8, initializer_range=0.02)}"]
    small += [f"encoders.image.model={shelf.encoder('radio', num_registers=3)}", "encoders.image.image_size=16"]
    small += [f"data.train={shelf.data}", "train={batch_size: 4, steps: 20, lr: 2e-4, eps: 1e-5, device: cpu}"]
    on_eight = [*small, "train.save_every=10", f"output={tmp_path / 'eight'}"]
    eight = motley.train(recipe, on_eight, nproc=8, reporter=Silent())
    alone = ["llm.layout={}", "encoders.image.layout={}", f"output={tmp_path / 'one'}"]
    one = motley.train(recipe, [*small, *alone], reporter=Silent())
    assert len(eight.metrics) == 20
    for key in ("loss", "balance_loss"):
        assert [line[key] for line in eight.metrics] == pytest.approx([line[key] for line in one.metrics], rel=1e-5)
    uninterrupted = results(eight)
    shutil.rmtree(eight.output / "checkpoints" / "step-00000020")
    assert results(motley.train(recipe, on_eight, nproc=8, reporter=Silent())) == uninterrupted


def test_shrink_keeps_every_kind_of_block_and_enough_experts(shelf, tmp_path, capsys):
    llm = shelf.llm("nemotron_h", hybrid_override_pattern="MEM*EMEM*", n_routed_experts=32)
    recipe = tiny.recipe(llm, shelf.encoder(), shelf.data, tmp_path)
    assert motley.verify(recipe, ["llm.layout.ep=2"], nproc=2, shrink=True).ok
    assert "first 4 of 9 layers, with 8 experts" in capsys.readouterr().out
