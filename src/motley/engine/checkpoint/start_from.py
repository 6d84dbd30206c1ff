"""A new run that starts from another run's weights."""

from pathlib import Path

from motley import recipe as recipes
from motley.engine import run_folder as output
from motley.engine.checkpoint import model_record as record
from motley.engine.checkpoint.origins import origins
from motley.engine.checkpoint.resuming import open_run
from motley.engine.checkpoint.stored import StoredPart, check_fit
from motley.engine.logging.reporter import Reporter
from motley.engine.model.part import Saved
from motley.engine.runtime.world import World
from motley.errors import MotleyError, counted
from motley.models.assembly import Assembly
from motley.models.blueprint import Fill
from motley.models.linear import ADAPTERS


def inherited(assembly: Assembly, world: World, reporter: Reporter) -> Saved:
    """All ranks call this. Adapters go on training if their settings are the same, and are merged if not."""
    try:
        run, checkpoint = open_run(Path(assembly.recipe.start_from or ""), reporter, world)
        earlier = recipes.load(run / output.RECIPE).modules()
    except MotleyError as error:
        raise MotleyError(f"start_from: {error}") from None

    fills: dict[str, Fill | None] = {}
    for spec in assembly.parts().values():
        before = earlier.get(spec.module)
        part = StoredPart(spec, checkpoint.weights, before.lora if before else None)
        goes_on = spec.lora == part.lora
        for name in part.shapes:
            if goes_on or not name.endswith(ADAPTERS):
                merges = not goes_on and part.adapters(name)
                fills[f"{spec.name}.{name}"] = part.merged(name) if merges else part.saved(name)

    stored = checkpoint.weights.shapes()
    spare = check_fit(checkpoint, assembly, "start_from", adapters=False)
    spare += [name for name in stored if name.endswith(ADAPTERS) and f"{name.rpartition('.')[0]}.weight" not in fills]
    if len(spare) == len(stored):
        raise MotleyError(
            f"start_from: this model has no place for any weight of {run}, such as {spare[0]}; give its encoders the "
            "names that they have there"
        )
    if spare:
        reporter.warn(f"start_from: this model has no place for {counted(len(spare), 'weight')}, such as {spare[0]}")
    now = world.on_first(lambda: origins(assembly, checkpoint.frozen))
    for name, origin in checkpoint.frozen.items():
        if name in assembly.parts() and (name not in now or now[name].sha256 != origin.sha256):
            reporter.warn(f"start_from: {run} trained beside other frozen weights for {name}, those of {origin.source}")
    for module, copy in record.copies(run).items():
        source = assembly.sources().get(module)
        if source and module in earlier and earlier[module].model == source.name:
            for edit in record.edits(module, copy, source.folder):
                reporter.warn(f"start_from: since {run} trained, {edit}")
    reporter.note(f"Starting from the weights of {checkpoint.folder}, with a fresh optimizer")
    return fills.get
