"""The planner predicts the collectives of real ranks, to the call and to the byte.

The three steps hold a replica with only text, no image at all, and fewer samples than replicas.
"""

import pytest
import torch

from motley import recipe as recipes
from motley.engine.auto_layout import Planning
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare
from motley.hardware.machine import read_hardware
from motley.planner.cost.experts import ranks_reached
from tests.parallel.layouts import FROZEN, LORA, RECOMPUTE, SELECTIVE, case, drawn, recipe_of
from tests.planner.traffic import counted_traffic

SMALL_PACKS = "train.micro_tokens=40"
BALANCE_LOSS = "llm.balance_loss=0.05"
TO_EVERY_RANK = "llm.config.num_experts_per_tok=5"  # of eight experts on two ranks; else the bytes depend on the router

CASES = {
    "fsdp with uneven shards": case(3, "reshard: false", "", model="tied"),
    "hsdp": case(4, "replicate: 4", "replicate: 2", *RECOMPUTE),
    "tp, recomputed": case(2, "tp: 2", "tp: 2", *RECOMPUTE, model="odd-heads", encoder="dinov2"),
    "tp and cp past the kv heads, with lora": case(4, "tp: 2", "tp: 2, cp: 2", *LORA, model="qwen3"),
    "interleaved pp and fsdp": case(4, "", "pp: 2, interleave: 2", SMALL_PACKS, "train.wave=1", model="tied"),
    "encoder on its own ranks": case(4, "ranks: 0-1", "ranks: 2-3, pp: 2", SMALL_PACKS),
    "sharded frozen encoder that prefetches": case(
        3, "ranks: 0-1, replicate: 1", "ranks: [2]", FROZEN, "encoders.image.prefetch=2"
    ),
    "partly shared ranks, frozen llm": case(3, "ranks: 0-1", "ranks: 1-2", "llm.train=frozen"),
    "ep from tp, and fsdp": case(4, "", "tp: 2, ep: 2", TO_EVERY_RANK, BALANCE_LOSS, *RECOMPUTE, model="hybrid"),
    "ep from cp": case(2, "", "cp: 2, ep: 2", TO_EVERY_RANK, model="hybrid"),
    "ep after attention": case(2, "", "tp: 2, ep: 2", TO_EVERY_RANK, *RECOMPUTE, model="qwen3 moe"),
    "ep and fsdp, with lora on experts": case(
        4, "", "tp: 2, ep: 2", TO_EVERY_RANK, "llm.train=lora", "llm.lora.targets=[attention, experts]", model="hybrid"
    ),
    "selective": case(4, "tp: 2", "tp: 2, cp: 2, ep: 2", TO_EVERY_RANK, BALANCE_LOSS, *SELECTIVE, model="hybrid"),
    "delta nets past their key heads": case(4, "", "tp: 2, cp: 2", *RECOMPUTE, model="qwen3.5"),
    "gradients kept": case(2, "", "shard_gradients: false", SMALL_PACKS),
    "weights kept": case(2, "", "reshard: false, shard_gradients: true", SMALL_PACKS),
    "tp on the mlps only": case(2, "", "tp: 2, tp_plan: mlp", *RECOMPUTE, model="hybrid, dense"),
    "tp cuts a mamba group": case(2, "", "tp: 2", model="hybrid, three groups"),
    "through transformers": case(2, "", "", model="gpt2"),
}
SLOW_CASES = {
    "ep and hsdp": case(8, "", "ep: 2, replicate: 2", TO_EVERY_RANK, BALANCE_LOSS, model="hybrid"),
    "ep, tp and pp": case(
        8, "", "tp: 2, pp: 2, interleave: 3, ep: 2", TO_EVERY_RANK, BALANCE_LOSS, SMALL_PACKS, model="hybrid"
    ),
    **{f"drawn {seed}": drawn(seed) for seed in range(14)},
}


def predicted_and_counted(recipe, overrides, ranks, folder):
    job, _ = prepare(recipes.load(recipe, overrides), ranks, Silent())
    predictor = Planning(job.assembly, job.train, read_hardware("cpu")).predictor
    prediction = predictor.predict(job.setup(), mid_run=False)
    steps = len(prediction.steps)
    assert steps == job.steps() == 3

    predicted = {}
    for collective, (calls, size) in prediction.traffic.items():
        if calls or size:
            predicted[f"{collective} calls"] = round(steps * calls)
            predicted[f"{collective} bytes"] = round(steps * size)
    return predicted, counted_traffic(job, folder)


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CASES)])
def test_the_collectives_of_a_layout_are_predicted(name, shelf, tmp_path):
    chosen = (CASES | SLOW_CASES)[name]
    recipe = recipe_of(chosen, shelf, tmp_path / "run")
    predicted, counted = predicted_and_counted(recipe, chosen["overrides"], chosen["ranks"], tmp_path)
    assert predicted == counted


@pytest.mark.parametrize(("experts", "top_k", "ranks"), [(128, 8, 8), (128, 6, 32), (8, 1, 2)])
def test_the_ranks_that_a_token_reaches_are_those_of_even_routing(experts, top_k, ranks):
    torch.manual_seed(0)
    choices = torch.rand(20_000, experts).topk(top_k).indices // (experts // ranks)
    reached = torch.zeros(len(choices), ranks).scatter(1, choices, 1.0).sum(dim=1)
    assert ranks_reached(experts, top_k, ranks) == pytest.approx(reached.mean().item(), rel=0.005)


def test_the_collectives_of_two_encoders_are_predicted(both, tmp_path):
    layouts = [
        "encoders.image.layout={ranks: 0-1}",
        "encoders.audio.layout={ranks: 1-2, tp: 2}",
        "llm.layout.ranks=[2]",
    ]
    predicted, counted = predicted_and_counted(both, layouts, 3, tmp_path)
    assert predicted == counted


def test_merged_wav2vec2_frames_are_only_rounded_up(both, shelf, tmp_path):
    """An item is sized in the LLM's tokens, so merging hides up to `merge - 1` of its frames from the planner."""
    overrides = [f"encoders.audio.model={shelf.encoder('wav2vec2')}", "encoders.audio.layout.tp=2"]
    predicted, counted = predicted_and_counted(both, overrides, 2, tmp_path)
    assert predicted.pop("all_reduce bytes") >= counted.pop("all_reduce bytes")
    assert predicted == counted
