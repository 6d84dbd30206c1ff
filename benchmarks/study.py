"""Simulated, from 8 to 4,096 H200s: the best layout for each module, against one layout for all and against text alone.

It also times the search, and one rank's planning of a step. It needs no GPU.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import transformers

from motley import recipe as recipes
from motley.engine.auto_layout import describe
from motley.hardware.machine import read_hardware
from motley.models.assembly import Assembly, assemble
from motley.planner.cost.anatomy import Anatomy
from motley.planner.cost.prediction import Prediction, Predictor
from motley.planner.cost.workload import SIMULATED_SAMPLES, SIMULATED_STEPS, Workload
from motley.planner.search.search import Search
from motley.planner.search.space import DISJOINT, SHARED, SINGLE
from motley.recipe.auto import plannable_keys
from motley.schedule import actions
from motley.schedule.routes import route
from motley.schedule.sizes import Sizes, ragged_range

SAMPLES_A_GPU = 8
LONGEST = 8192
IMAGE_ODDS = {0: 0.15, 1: 0.65, 2: 0.12, 4: 0.08}
ENCODER = transformers.Siglip2VisionConfig(
    hidden_size=1152, num_hidden_layers=27, num_attention_heads=16, intermediate_size=4304
)
MODELS = {
    "dense": transformers.Qwen3Config(  # Qwen3-32B's shape
        hidden_size=5120,
        num_hidden_layers=64,
        num_attention_heads=64,
        num_key_value_heads=8,
        intermediate_size=25600,
    ),
    "hybrid": transformers.NemotronHConfig(  # Nemotron 3 Nano's: 30B weights, of which a token uses 3B
        hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        hidden_size=2688,
        intermediate_size=1856,
        num_attention_heads=32,
        num_key_value_heads=2,
        mamba_num_heads=64,
        n_routed_experts=128,
        num_experts_per_tok=6,
        moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712,
        routed_scaling_factor=2.5,
    ),
}


def assembly_of(model: str, folder: Path, sees: bool) -> Assembly:
    MODELS[model].save_pretrained(folder / "llm")
    ENCODER.save_pretrained(folder / "encoder")
    image = {"model": str(folder / "encoder"), "train": "full", "max_tokens": 1024, "projector": {"merge": 2}}
    llm = {"model": str(folder / "llm")}
    return assemble(recipes.load({"encoders": {"image": image} if sees else {}, "llm": llm, "data": {"train": "none"}}))


def ragged_step(samples: int, seed: int) -> Sizes:
    """Images of 16 to 1,024 tokens, then text, of which 60% is supervised."""
    rng = np.random.default_rng([samples, seed])
    counts = rng.choice(list(IMAGE_ODDS), samples, p=list(IMAGE_ODDS.values()))
    owners, rows = (
        np.repeat(np.arange(samples), counts),
        rng.lognormal(5.8, 0.8, counts.sum()).clip(16, 1024).astype(int),
    )
    seen, ends = np.bincount(owners, rows, samples).astype(int), rows.cumsum()
    text = rng.lognormal(6.5, 0.9, samples).clip(32, LONGEST - seen).astype(int)
    first = np.arange(len(rows)) - ragged_range(counts)
    return Sizes(seen + text, text * 3 // 5, owners, 0 * rows, (ends - rows) - (ends - rows)[first], rows)


def workload_of(gpus: int, sees: bool) -> Workload:
    """Without images, their tokens are text."""
    samples = SAMPLES_A_GPU * gpus
    steps = [ragged_step(samples, seed) for seed in range(min(-(-SIMULATED_SAMPLES // samples), SIMULATED_STEPS))]
    if not sees:
        steps = [Sizes(step.tokens, step.supervised, *[step.item_rows[:0]] * 4) for step in steps]
    return Workload(tuple(steps), np.array([step.tokens.sum() for step in steps]), LONGEST)


def summary(best: Prediction) -> dict[str, object]:
    return {
        "tokens_per_s": round(best.tokens_per_s),
        "utilisation": round(best.utilisation, 4),
        "slowest_replica": round(best.slowest_replica, 4),
        "peak_gib": round(best.peak_gib, 1),
        "time": {kind: round(share, 3) for kind, share in best.shares.items()},
        "layout": describe(best.setup),
        "packs": [best.setup.micro_tokens, best.setup.wave],
    }


def planning_seconds(best: Prediction, assembly: Assembly, sizes: Sizes, machines: tuple[int, ...]) -> float:
    """What a data worker does before it reads tokens and media: the plan, its rank's routes and its actions."""
    topology, times = best.setup.topology, []
    for _ in range(5):
        started, plan = perf_counter(), best.setup.scheduler(assembly, machines=machines).plan(sizes)
        for name, waves in plan.placements.items():
            for placement in waves.values():
                route(placement, topology, name, 0)
        actions.project(plan.events, topology, 0)
        times.append(perf_counter() - started)
    return median(times)


def study(model: str, gpus: int, hardware: str) -> dict[str, object]:
    found: dict[str, object] = {"model": model, "gpus": gpus}
    for sees in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            assembly, workload = assembly_of(model, Path(folder), sees), workload_of(gpus, sees)
        started, predictor = perf_counter(), Predictor(Anatomy(assembly), workload, read_hardware(hardware))
        search = Search(predictor, gpus, plannable_keys(assembly.towers))
        best = search.best(5)[0]
        if not sees:
            return found | {"text": summary(best)}
        found |= {"search_s": round(perf_counter() - started, 1), "best": summary(best)}
        machines = predictor.hardware.machines(gpus)
        found["step_plan_s"] = round(planning_seconds(best, assembly, workload.steps[0], machines), 3)
        for placement in (SHARED, DISJOINT, SINGLE):
            found[placement] = next(map(summary, search.best(1, [placement])), None)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--gpus", nargs="+", type=int, default=[8, 64, 512, 4096])
    parser.add_argument("--hardware", default="h200")
    args = parser.parse_args()
    for model in args.models:
        for gpus in args.gpus:
            print(json.dumps(study(model, gpus, args.hardware)), flush=True)


if __name__ == "__main__":
    main()
