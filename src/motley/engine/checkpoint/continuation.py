"""What a job takes over from the run that it resumes or starts from, before any model is opened."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from motley.engine import run_folder
from motley.engine.checkpoint import migration
from motley.engine.checkpoint.format import newest_first, run_of
from motley.engine.checkpoint.model_record import Record, pinned_by
from motley.models.assembly import Pinned
from motley.recipe import Recipe, load
from motley.recipe.files import with_defaults
from motley.recipe.schema import LLM


@dataclass(frozen=True)
class Continuation:
    """A recipe, completed with the choices that its run has made already. A new run has made none."""

    recipe: Recipe  # with the hub revisions and the defaults that the run began with
    pinned: Pinned
    under_way: bool = False  # whether `output` holds a checkpoint to resume from
    kept_defaults: dict[str, Any] = field(default_factory=dict)  # by key: defaults that have changed since it began

    @staticmethod
    def of(recipe: Recipe) -> "Continuation":
        run = Path(recipe.output)
        if not newest_first(run) or not (run / run_folder.RECIPE).exists():
            return Continuation(recipe, _pinned_by_start_from(recipe))

        earlier = load(run / run_folder.RECIPE)
        recipe = _with_earlier_revisions(recipe, earlier)
        record = Record.read(run)
        defaults = record.kept_defaults if record else migration.former_defaults(recipe, earlier)

        # A model's own folder is read, so that an edit is noticed. The run's copy only stands in for a lost one.
        pinned = pinned_by(run)
        stand_ins = {module: copy for module, copy in pinned.folders.items() if _is_lost(module, recipe, earlier)}
        return Continuation(
            recipe=with_defaults(recipe, defaults),
            pinned=replace(pinned, folders=stand_ins),
            under_way=True,
            kept_defaults=defaults,
        )


def _pinned_by_start_from(recipe: Recipe) -> Pinned:
    """Weights from another run keep their names, and go on computing the Mamba function that they trained with."""
    if not recipe.start_from:
        return Pinned()
    earlier = pinned_by(run_of(Path(recipe.start_from)))
    return Pinned(mamba=earlier.mamba, fallback_types=earlier.fallback_types)


def _is_lost(module: str, recipe: Recipe, earlier: Recipe) -> bool:
    """Whether the module still names the local folder that it trained from, and that folder is gone."""
    settings = recipe.modules().get(module)
    earlier_settings = earlier.modules().get(module)
    model = (settings and settings.model) or recipe.llm.model or ""  # a VLM's encoder comes from the LLM's folder
    if earlier_settings is None or earlier_settings.model != model:
        return False
    return Path(model).is_absolute() and not Path(model).exists()


def _with_earlier_revisions(recipe: Recipe, earlier: Recipe) -> Recipe:
    """A model from the hub stays at the revision that the run began with, unless the recipe names one."""

    def with_revision(module: str) -> Any:
        settings = recipe.modules()[module]
        earlier_settings = earlier.modules().get(module)
        if earlier_settings is None or earlier_settings.model != settings.model:
            return settings
        return replace(settings, revision=settings.revision or earlier_settings.revision)

    encoders = {name: with_revision(name) for name in recipe.encoders}
    return replace(recipe, llm=with_revision(LLM), encoders=encoders)
