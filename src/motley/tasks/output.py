"""A run's folder: whether a recipe may train into it, and what is written there before the first step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from motley import recipe as recipes
from motley.engine.checkpoint import Checkpoint
from motley.engine.report import Reporter
from motley.engine.world import World
from motley.errors import MotleyError
from motley.recipe import Recipe
from motley.recipe.changes import result_changes

RECIPE = "recipe.yaml"
TEMPLATE = "chat_template.jinja"
LOCK = ".lock"


def _earlier(run: Path) -> Recipe | None:
    """The recipe of a run that can be resumed."""
    return recipes.load(run / RECIPE) if (run / RECIPE).exists() and any(run.glob("checkpoints/step-*")) else None


def with_revisions_of(run: Path, recipe: Recipe) -> Recipe:
    """A resumed run keeps the hub revisions that it began with."""
    if (earlier := _earlier(run)) is None:
        return recipe

    def pinned(name: str) -> Any:
        now, before = recipe.modules()[name], earlier.modules().get(name)
        return replace(now, revision=now.revision or before.revision) if before and before.model == now.model else now

    return replace(recipe, llm=pinned("llm"), encoders={name: pinned(name) for name in recipe.encoders})


def check(run: Path, recipe: Recipe, allow_changes: bool, reporter: Reporter) -> None:
    if (run / RECIPE).exists() and not (run / TEMPLATE).exists():
        raise MotleyError(f"output: {run} holds a {RECIPE} that is no run's and would be overwritten; choose another")
    if (earlier := _earlier(run)) is None:
        return
    Checkpoint.latest(run)  # refuses a damaged one
    if (changes := result_changes(earlier, recipe)) and not allow_changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise MotleyError(
            f"output: {run} holds a run whose recipe differs:{listed}\n"
            "Choose another output, or pass --allow-changes to resume with these changes"
        )
    if (earlier.train.steps, earlier.train.epochs) != (recipe.train.steps, recipe.train.epochs):
        reporter.note("The run's length has changed, so the learning rate's warm-up and decay stretch to the new one")


@contextmanager
def claimed(run: Path, recipe: Recipe, template: str, world: World) -> Iterator[None]:
    """All ranks enter. The first holds the folder against other jobs, and writes what the run was started with."""
    with ExitStack() as held:
        problem = None
        if world.rank == 0:
            try:
                run.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(run / LOCK, timeout=0))
                (run / TEMPLATE).write_text(template, encoding="utf-8")
                recipes.save(recipe, run / RECIPE)
            except Timeout:
                problem = f"output: another job is training into {run}; wait for it, or choose another output"
            except OSError as error:
                problem = f"output: cannot write to {run}: {error.strerror}"
        if problem := world.gather(problem)[0]:
            raise MotleyError(problem)
        yield
