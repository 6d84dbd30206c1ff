"""The demo's recipe on the CPU, beside a transformers loop that starts from the same weights and sees the same batches.

plain     the stock class that Motley exports to, its processor, and a padded batch
trimmed   the same without the encoder's unused layers, and with logits only where there are labels
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from statistics import mean, median
from time import perf_counter

import PIL.Image
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForImageTextToText, AutoProcessor

import motley
from motley import recipe as recipes
from motley.engine.job import Job
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare
from motley.engine.runtime.world import LaunchInfo, join
from motley.engine.trainer import Trainer
from motley.optim.lr_schedule import lr_factor
from motley.tasks.demo import write_demo

WARM_UP = 3  # steps
ANSWER = 2  # supervised tokens: the digit and the end of the turn. A line break follows them


def batches(job: Job, folder: Path) -> Iterator[list[dict]]:
    rows, order = list(map(json.loads, (folder / "train.jsonl").read_text().splitlines())), job.order()
    for batch in islice(order.batches(0), job.recipe.train.steps):
        yield [rows[number] for number in order.samples(batch)]


def peer(job: Job, folder: Path, trimmed: bool) -> Callable[[], float]:
    """Each call trains a step, and returns its loss."""
    settings = job.recipe.train
    processor = AutoProcessor.from_pretrained(folder / "start")
    model = AutoModelForImageTextToText.from_pretrained(folder / "start", dtype=torch.float32).requires_grad_(False)
    trained = list(model.model.multi_modal_projector.requires_grad_().parameters())
    if trimmed:
        tower, depth = model.model.vision_tower, job.recipe.encoders["image"].feature_layer
        del tower.encoder.layer[depth:]
        tower.layernorm, tower.config.num_hidden_layers, model.config.vision_feature_layer = nn.Identity(), depth, -1
    optimizer = torch.optim.AdamW(trained, settings.lr, settings.betas, settings.eps, settings.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: lr_factor(settings, n, settings.steps))
    upcoming = batches(job, folder / "data")

    def step() -> float:
        rows = next(upcoming)
        images = [[PIL.Image.open(folder / "data" / row["images"][0]).convert("RGB")] for row in rows]
        texts = [processor.apply_chat_template(row["messages"]) for row in rows]
        inputs = processor(text=texts, images=images, padding=True, return_tensors="pt")
        ids, answers = inputs["input_ids"], slice(-ANSWER - 1, -1)
        if trimmed:
            kept = torch.arange(ids.shape[1])[answers] - 1
            logits = model(**inputs, logits_to_keep=kept, use_cache=False).logits
            loss = F.cross_entropy(logits.flatten(0, 1), ids[:, answers].flatten())
        else:
            labels = torch.full_like(ids, -100)
            labels[:, answers] = ids[:, answers]
            loss = model(**inputs, labels=labels, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(trained, settings.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return loss.item()

    return step


def in_turns(trainers: dict[str, Callable[[], float]], steps: int) -> None:
    """A step of each in turn, so that all meet the machine in the same state."""
    seconds, losses = ({name: [] for name in trainers} for _ in range(2))
    for _ in range(steps):
        for name, step in trainers.items():
            started = perf_counter()
            losses[name].append(step())
            seconds[name].append(perf_counter() - started)
    for name in trainers:
        timed = sorted(seconds[name][WARM_UP:])
        spread = [round(timed[len(timed) * quarter // 4], 3) for quarter in (1, 3)]
        figures = {"step_s": round(median(timed), 3), "quartiles": spread, "whole_s": round(sum(seconds[name]), 1)}
        ends = {"first_loss": round(losses[name][0], 4), "last_losses": round(mean(losses[name][-20:]), 3)}
        print(json.dumps({"trainer": name, **figures, **ends, "threads": torch.get_num_threads()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, help="stop after so many; default: all of the demo's")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        recipe = write_demo(folder := Path(name))
        untrained = motley.train(recipe, ["train.steps=0", "train.device=cpu"], reporter=Silent())
        motley.export(untrained, folder / "start", dtype="fp32")
        # Without workers, Motley's data is not prepared during its peers' turns.
        job, _ = prepare(recipes.load(recipe, ["train.device=cpu", "data.workers=0"]), 1, Silent())
        with join(job.recipe.train, LaunchInfo()) as world, (trainer := Trainer(job, world, Silent())).feed() as feed:
            trainers = {"motley": lambda: trainer.step(next(feed), feed)["loss"]}
            trainers |= {name: peer(job, folder, name == "trimmed") for name in ("plain", "trimmed")}
            in_turns(trainers, args.steps or trainer.steps)


if __name__ == "__main__":
    main()
