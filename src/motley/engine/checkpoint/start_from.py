"""A new run that starts from another run's weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from motley.engine import run_folder
from motley.engine.checkpoint.format import Checkpoint
from motley.engine.checkpoint.model_record import edits, model_copies
from motley.engine.checkpoint.origins import origins
from motley.engine.checkpoint.resuming import open_run
from motley.engine.checkpoint.stored import StoredPart, check_fit
from motley.engine.logging.reporter import Reporter
from motley.engine.model.loading import Saved
from motley.engine.runtime.world import World
from motley.errors import MotleyError, counted
from motley.models.assembly import Assembly
from motley.models.blueprint import Fill
from motley.models.linear import ADAPTERS, adapter_names
from motley.recipe import Recipe, load


class Inherited(NamedTuple):
    weights: Saved
    checkpoint: Checkpoint  # that they are read from


def inherited(assembly: Assembly, world: World, reporter: Reporter) -> Inherited:
    """The weights that a new run takes from the run in `start_from`. All ranks call this."""
    try:
        run, checkpoint = open_run(Path(assembly.recipe.start_from or ""), reporter, world)
        earlier = load(run / run_folder.RECIPE)
    except MotleyError as error:
        raise MotleyError(f"start_from: {error}") from None

    fills = _fills(assembly, checkpoint, earlier)
    _check_unexpected_weights(assembly, run, checkpoint, fills, reporter)
    current_origins = world.on_first(lambda: origins(assembly, checkpoint.frozen))
    for name, origin in checkpoint.frozen.items():
        is_same = name in current_origins and current_origins[name].sha256 == origin.sha256
        if name in assembly.parts() and not is_same:
            reporter.warn(f"start_from: {run} trained beside other frozen weights for {name}, those of {origin.source}")
    _warn_of_edited_models(assembly, run, earlier, reporter)
    reporter.note(f"Starting from the weights of {checkpoint.folder}")
    return Inherited(fills.get, checkpoint)


def _fills(assembly: Assembly, checkpoint: Checkpoint, earlier: Recipe) -> dict[str, Fill | None]:
    """How to read each of the new model's weights, or None for one that the checkpoint lacks.

    Adapters go on training if their settings are the same. If not, they are merged, and any new ones start afresh.
    """
    fills: dict[str, Fill | None] = {}
    for spec in assembly.parts().values():
        earlier_settings = earlier.modules().get(spec.module)
        part = StoredPart(spec, checkpoint.weights, lora=earlier_settings.lora if earlier_settings else None)
        merges = spec.lora != part.lora
        for name in part.shapes:
            if merges and name.endswith(ADAPTERS):
                continue
            if merges and part.adapters(name):
                fills[f"{spec.name}.{name}"] = part.merged(name)
            else:
                fills[f"{spec.name}.{name}"] = part.saved(name)
    return fills


def _check_unexpected_weights(
    assembly: Assembly, run: Path, checkpoint: Checkpoint, fills: Mapping[str, Fill | None], reporter: Reporter
) -> None:
    """Warns of stored weights that the new model has no place for, and refuses it if that is true of all."""
    stored = checkpoint.weights.shapes()
    unexpected = check_fit(checkpoint, assembly, "start_from", adapters=False)
    # An adapter has a place wherever the weight has that it can be merged into.
    mergeable = {adapter for name in fills for adapter in adapter_names(name)}
    unexpected += [name for name in stored if name.endswith(ADAPTERS) and name not in mergeable]
    if len(unexpected) == len(stored):
        raise MotleyError(
            f"start_from: this model has no place for any weight of {run}, such as {unexpected[0]}; give its encoders "
            "the names that they have there"
        )
    if unexpected:
        weights = counted(len(unexpected), "weight")
        reporter.warn(f"start_from: this model has no place for {weights}, such as {unexpected[0]}")


def _warn_of_edited_models(assembly: Assembly, run: Path, earlier: Recipe, reporter: Reporter) -> None:
    for module, copy in model_copies(run).items():
        source = assembly.sources().get(module)
        earlier_settings = earlier.modules().get(module)
        if source and earlier_settings and earlier_settings.model == source.name:
            for edit in edits(module, copy, source.folder):
                reporter.warn(f"start_from: since {run} trained, {edit}")
