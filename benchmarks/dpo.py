"""DPO on Qwen3-VL-2B's shape with photographs, beside TRL. The time to score the reference counts."""

import argparse
import json
import operator
import os
import tempfile
from pathlib import Path
from statistics import mean
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
from files import VlmWorkload, with_quick_weights, workloads
from speed import peer, run
from turns import Turn, in_turns, whole_and_shallow

from motley.engine.job import Job
from motley.engine.reference import Reference

from dpo_workload import BETA, PAIRS_PER_STEP, pair_step  # isort: skip
from on_disk import write_pairs  # isort: skip

RECOMPUTED = ["llm.recompute=blocks", "encoders.image.recompute=blocks"]  # as in TRL
OBJECTIVE = ["objective.kind=dpo", f"objective.beta={BETA}"]
WORKLOAD = VlmWorkload(pair_step, 16384, overrides=OBJECTIVE + RECOMPUTED, write_rows=write_pairs)


def scored_and_trained(job: Job, count: int) -> tuple[float, list[dict[str, Any]]]:
    """The seconds to score the pairs of all steps, with the start of the data workers; and those steps' metrics."""
    score = Reference.score
    scoring_s = []

    def timed_score(*arguments: Any) -> None:
        started = perf_counter()
        score(*arguments)
        scoring_s.append(perf_counter() - started)

    with patch.object(Reference, "score", timed_score):
        steps, _ = run(job, count)
    return sum(scoring_s), steps


@with_quick_weights
def motley(overrides: list[str], turn: Turn) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job, small = whole_and_shallow(WORKLOAD, Path(folder), WORKLOAD.steps, overrides)
        with turn.after(lambda: run(small, 2)):
            scoring_s, steps = scored_and_trained(job, WORKLOAD.steps)
    assert steps[0]["tokens"] == sum(pair.tokens for pair in pair_step(0)), "the first step is not the workload's"

    timed = steps[workloads.WARMUP_STEPS :]
    steps_s = [step["tokens"] / step["tokens_per_s"] for step in timed]
    scoring_per_step = scoring_s * mean(step["tokens"] for step in timed) / sum(step["tokens"] for step in steps)
    line = {
        "trainer": "motley",
        "workload": "dpo",
        "pairs_per_s": round(PAIRS_PER_STEP / (mean(steps_s) + scoring_per_step), 2),
        "steps_s": [round(took, 2) for took in steps_s],
        "scoring_s_per_step": round(scoring_per_step, 2),
        "peak_gib": round(steps[-1]["peak_gib"], 1),
        "first_loss": round(steps[0]["loss"], 4),
        "card": torch.cuda.get_device_name(),
    }
    print(json.dumps(line), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", nargs="+", default=[], help="overrides of Motley's recipe")
    args = parser.parse_args()
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    in_turns(operator.call, [(motley, args.set), (peer, "dpo_trl.py")])


if __name__ == "__main__":
    main()
