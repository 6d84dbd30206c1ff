"""Check Motley's promise for one recipe: its layout gives the result of one process."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from motley import recipe as recipes
from motley.engine import launch
from motley.engine.job import Job
from motley.engine.pieces import Pieces, write_pieces
from motley.engine.report import Reporter, Silent
from motley.engine.trainer import Trainer
from motley.engine.weights import Weight
from motley.engine.world import Seating, device_type, join
from motley.errors import MotleyError, counted
from motley.models.assembly import assemble
from motley.models.encoders.vision import VisionBlueprint
from motley.recipe import Recipe, RecipeLike
from motley.recipe.changes import for_one_process
from motley.schedule.topology import arrange
from motley.tasks.comparison import Comparison, Difference, worst
from motley.tasks.prepare import prepare
from motley.tasks.ranks import show_ranks

TOLERANCES = {"fp32": 1e-5, "bf16": 5e-2}
SHRUNK_LAYERS = 2
SHRUNK_EXPERTS = 8

Snapshot = dict[str, list[tuple[Weight, Tensor]]]  # by part
Observer = Callable[[str, int, Snapshot], None]  # takes `gradients` or `weights`, and the step
Found = dict[tuple[str, str], dict[int, Difference]]  # by kind and part, then by step


def verify(
    recipe: RecipeLike,
    overrides: Iterable[str] = (),
    *,
    nproc: int,
    steps: int = 3,
    shrink: bool = False,
    precision: Literal["fp32", "bf16"] = "fp32",
    tolerance: float | None = None,
    reporter: Reporter | None = None,
) -> Comparison:
    """Run the first `steps` steps, without warm-up, on `nproc` ranks and in this process. `output` is not touched."""
    if Seating.from_torchrun():
        raise MotleyError("verify starts its own ranks: run it with --nproc, not under torchrun")
    if min(nproc, steps) < 1:
        raise MotleyError(f"--nproc and --steps must be at least 1, not {nproc} and {steps}")
    reporter = reporter or Reporter()
    if nproc > 1:
        launch.warm_up()
    loaded = recipes.load(
        recipe, [*overrides, f"train.steps={steps}", "train.warmup=0", f"train.precision={precision}"]
    )
    loaded = replace(loaded, data=replace(loaded.data, eval=()), train=replace(loaded.train, eval_every=0))
    if loaded.train.device == "auto" and 0 < torch.cuda.device_count() < nproc and not loaded.train.share_gpus:
        reporter.note(f"There are fewer than {nproc} GPUs, so both runs use the CPU")
        loaded = replace(loaded, train=replace(loaded.train, device="cpu"))
    device_type(loaded.train, nproc)
    job, _ = prepare(_shrunk(loaded, reporter) if shrink else loaded, nproc, reporter)
    show_ranks(job, reporter)

    with tempfile.TemporaryDirectory(prefix="motley-verify-") as folder:
        reporter.note(
            f"Running {counted(steps, 'step')} in {precision} on {counted(nproc, 'rank')}, then in one process"
        )
        theirs = launch.launch(partial(record, job, Path(folder)), nproc)
        found: Found = {}
        alone = for_one_process(job.recipe)
        one = replace(job, assembly=replace(job.assembly, recipe=alone), topology=arrange(alone, 1))
        ours = _run(one, Seating(), partial(_compare, Path(folder), found))
    losses, norms = (
        tuple((a[key], b[key]) for a, b in zip(ours, theirs, strict=True)) for key in ("loss", "grad_norm")
    )
    limit = TOLERANCES[precision] if tolerance is None else tolerance
    return Comparison(losses, norms, _worst(found, "gradients"), _worst(found, "weights"), limit)


def _run(job: Job, seating: Seating, observe: Observer) -> list[dict[str, Any]]:
    with join(job.recipe.train, seating) as world:
        trainer, metrics = Trainer(job, world, Silent()), list[dict[str, Any]]()

        def show(kind: str, step: int) -> None:
            read = (lambda weight: weight.gradient()) if kind == "gradients" else (lambda weight: weight.value())
            observe(
                kind, step, {part.spec.name: [(w, read(w)) for w in part.trained] for part in trainer.optimizer.parts}
            )

        with trainer.feed() as feed:
            for step, inputs in enumerate(feed, start=1):
                metrics.append(trainer.step(inputs, feed, partial(show, "gradients", step)))
        show("weights", len(metrics))
        return metrics


def record(job: Job, folder: Path, seating: Seating) -> list[dict[str, Any]]:
    """One rank of the layout. Every copy of a weight is written, so that copies that have drifted apart are found."""

    def write(kind: str, step: int, snapshot: Snapshot) -> None:
        pieces = [(weight.name, weight.box, tensor) for tensors in snapshot.values() for weight, tensor in tensors]
        write_pieces(folder, f"{kind}-{step}-{seating.rank}", pieces)

    return _run(job, seating, write)


def _compare(folder: Path, found: Found, kind: str, step: int, snapshot: Snapshot) -> None:
    """A step that is planned again for a bad image is observed twice; as in the layout's files, the second stands."""
    others = Pieces(folder.glob(f"{kind}-{step}-*"))
    for part, tensors in snapshot.items():
        found.setdefault((kind, part), {})[step] = worst(kind, tensors, others, step)


def _worst(found: Found, kind: str) -> dict[str, Difference]:
    return {part: max(steps.values()) for (of, part), steps in found.items() if of == kind}


def _shrunk(recipe: Recipe, reporter: Reporter) -> Recipe:
    """The same widths and layout on the first few layers."""
    assembly, layout = assemble(recipe), recipe.llm.layout
    depth = min(assembly.llm.depth, max(SHRUNK_LAYERS, layout.pp))
    config = assembly.llm.config
    changes = {config.attribute_map.get("num_hidden_layers", "num_hidden_layers"): depth}
    if recipe.llm.init == "random":  # a pretrained router has a row for each of its experts
        least = max(SHRUNK_EXPERTS, getattr(config, "num_experts_per_tok", 0))
        counts = ("num_experts", "num_local_experts", "n_routed_experts")
        changes |= {name: min(vars(config)[name], least) for name in counts if vars(config).get(name)}
    llm = replace(recipe.llm, config={**recipe.llm.config, **changes}, layout=replace(layout, stages=None))

    encoders = dict(assembly.recipe.encoders)
    for name, tower in assembly.towers.items():
        if isinstance(tower.encoder, VisionBlueprint) and tower.encoder.config.num_hidden_layers > SHRUNK_LAYERS:
            shallow = {**encoders[name].config, "num_hidden_layers": SHRUNK_LAYERS}
            encoders[name] = replace(encoders[name], config=shallow, feature_layer=-1)
    reporter.note(
        f"Shrunk to the LLM's first {depth} of {assembly.llm.depth} layers, and {SHRUNK_LAYERS} of an encoder"
    )
    return replace(recipe, llm=llm, encoders=encoders)
