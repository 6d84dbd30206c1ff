"""What a job takes over from the run that it resumes or starts from, before any model is opened."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from motley import recipe as recipes
from motley.engine import run_folder as output
from motley.engine.checkpoint import format as checkpoint
from motley.engine.checkpoint import migration
from motley.engine.checkpoint import model_record as record
from motley.engine.checkpoint.model_record import Record
from motley.models.assembly import Pinned
from motley.recipe import Recipe
from motley.recipe.files import with_defaults
from motley.recipe.schema import LLM


@dataclass(frozen=True)
class Continuation:
    recipe: Recipe  # with the hub revisions and the defaults that the run began with
    pinned: Pinned
    under_way: bool = False
    kept_defaults: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(recipe: Recipe) -> "Continuation":
        run = Path(recipe.output)
        if not checkpoint.newest_first(run) or not (run / output.RECIPE).exists():
            return Continuation(recipe, _pinned_by_start(recipe))
        earlier, kept = recipes.load(run / output.RECIPE), Record.read(run)
        recipe = _with_revisions(recipe, earlier)
        defaults = kept.kept_defaults if kept else migration.former_defaults(recipe, earlier)
        # A model's own folder is read, so that an edit is noticed. The run's copy stands in for a lost one.
        pinned = record.pinned_by(run)
        lost = {module: copy for module, copy in pinned.folders.items() if _is_lost(module, recipe, earlier)}
        return Continuation(with_defaults(recipe, defaults), replace(pinned, folders=lost), True, defaults)


def _pinned_by_start(recipe: Recipe) -> Pinned:
    kept = Record.read(checkpoint.run_of(Path(recipe.start_from))) if recipe.start_from else None
    return Pinned(mamba=kept.mamba if kept else None)


def _is_lost(module: str, recipe: Recipe, earlier: Recipe) -> bool:
    settings, before = recipe.modules().get(module), earlier.modules().get(module)
    name = (settings and settings.model) or recipe.llm.model or ""
    return before is not None and before.model == name and Path(name).is_absolute() and not Path(name).exists()


def _with_revisions(recipe: Recipe, earlier: Recipe) -> Recipe:
    def pinned(name: str) -> Any:
        now, before = recipe.modules()[name], earlier.modules().get(name)
        return replace(now, revision=now.revision or before.revision) if before and before.model == now.model else now

    return replace(recipe, llm=pinned(LLM), encoders={name: pinned(name) for name in recipe.encoders})
