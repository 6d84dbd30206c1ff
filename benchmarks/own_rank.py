"""Simulated on H100s: a 27B model under `tp` 4, `pp` 2 and `dp` 2, with its encoder in each of three places.

The layouts and batches are those of Megatron-Bridge's tutorial on Qwen3.5-27B with MegatronMIMO. It needs no GPU.
"""

import json
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import transformers
from study import ENCODER

from motley import recipe as recipes
from motley.hardware.machine import read_hardware
from motley.models.assembly import assemble
from motley.parallel.setup import Setup
from motley.planner.cost.anatomy import Anatomy
from motley.planner.cost.prediction import Prediction, Predictor
from motley.planner.cost.workload import Workload
from motley.schedule.sizes import Sizes
from motley.schedule.topology import arrange

IMAGE_TOKENS = 576  # 768 × 768 pixels
STAGES = (range(32), range(32, 64))
LLM = transformers.Qwen3Config(  # Qwen3.5-27B's sizes, but with attention in every layer, whose cost is measured
    hidden_size=5120,
    num_hidden_layers=64,
    num_attention_heads=24,
    num_key_value_heads=4,
    head_dim=256,
    intermediate_size=17408,
    vocab_size=248320,
)
PLACES = {  # the job's ranks, and the encoder's layout
    "first stage": (16, {"ranks": "0-7", "tp": 4}),
    "own rank": (17, {"ranks": [16]}),
    "all ranks": (16, {}),
}


def simulated(folder: Path, place: str, length: int, samples: int) -> Prediction:
    """Each sample has one image, and is a microbatch. Its text is supervised."""
    ranks, layout = PLACES[place]
    image = {"model": str(folder / "encoder"), "train": "full", "max_tokens": 1024, "projector": {"merge": 2}}
    llm = {"model": str(folder / "llm"), "layout": {"ranks": "0-15", "tp": 4, "pp": 2}}
    train = {"micro_tokens": length, "wave": 4 if place == "all ranks" else 1}  # four give every rank an image
    recipe = {"encoders": {"image": image | {"layout": layout}}, "llm": llm, "data": {"train": "none"}, "train": train}
    assembly = assemble(recipes.load(recipe))

    each = np.ones(samples, dtype=int)
    step = Sizes(
        length * each, (length - IMAGE_TOKENS) * each, np.arange(samples), 0 * each, 0 * each, IMAGE_TOKENS * each
    )
    workload = Workload((step,), np.array([length * samples]), length)
    setup = Setup.of(assembly.recipe, arrange(assembly.recipe, ranks), STAGES)
    return Predictor(Anatomy(assembly), workload, read_hardware("h100")).predict(setup)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        LLM.save_pretrained(folder / "llm")
        ENCODER.save_pretrained(folder / "encoder")
        for length, samples, place in product((2048, 4096), (32, 64), PLACES):
            prediction = simulated(folder, place, length, samples)
            figures = {
                "step_s": round(prediction.step_s, 3),
                "tokens_per_s_a_gpu": round(prediction.tokens_per_s / prediction.setup.topology.world),
                "time": {kind: round(share, 3) for kind, share in prediction.shares.items()},
            }
            print(json.dumps({"length": length, "samples": samples, "encoder": place, **figures}), flush=True)


if __name__ == "__main__":
    main()
