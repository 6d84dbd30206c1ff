"""A framework's loop in small. As a program: `drive.py RECIPE DATA RESULT STEPS OVERRIDE...`, under torchrun too."""

import json
import random
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from motley.engine.logging.reporter import Silent
from motley.objectives import Grpo, TokenWeights
from motley.rl import Engine, Rollout


def rollouts_of(prompts, seed):
    rng = random.Random(seed)
    return [Rollout(prompt, [rng.randrange(3, 300) for _ in range(rng.randint(1, 9))]) for prompt in prompts]


def prompts_in(data):
    """Its rows without their last answers, and with whole paths to their images."""
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    images = [[str(Path(data).parent / name) for name in row["images"]] for row in rows]
    return [{"messages": row["messages"][:-1], "images": paths} for row, paths in zip(rows, images, strict=True)]


def drive(engine, prompts, steps):
    """Each step has two backward passes, with two objectives. Returns all that the engine has said."""
    said = []
    while engine.steps < steps:
        rollouts = rollouts_of(prompts, engine.steps)
        first = [replace(each, values={"weights": number % 3 - 1.5}) for number, each in enumerate(rollouts[:5])]
        losses = [engine.forward_backward(first, TokenWeights(), denominator=40)["loss"]]
        logprobs = engine.logprobs(rollouts[5:])
        second = [
            replace(each, values={"advantage": number % 2 - 0.3, "logprobs": values + 0.1})
            for number, (each, values) in enumerate(zip(rollouts[5:], logprobs, strict=True))
        ]
        losses.append(engine.forward_backward(second, Grpo(), denominator=40)["loss"])
        metrics = engine.step()
        said.append(torch.tensor([*losses, metrics["loss"], metrics["grad_norm"], *np.concatenate(logprobs)]))
    return {"said": said, "weights": dict(engine.weights())}


if __name__ == "__main__":
    recipe, data, result, steps, *overrides = sys.argv[1:]
    with Engine(recipe, overrides, reporter=Silent()) as engine:
        torch.save(drive(engine, prompts_in(data), int(steps)), f"{result}-{engine.rank}")
