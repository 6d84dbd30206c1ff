"""Build the data's index before training."""

from collections.abc import Iterable

from motley import plugins
from motley import recipe as recipes
from motley.data.index.reader import Index
from motley.engine.checkpoint.continuation import Continuation
from motley.engine.input.datasets import data_files, index_data
from motley.engine.logging.reporter import Reporter
from motley.models.assembly import assemble
from motley.recipe import RecipeLike


def index(recipe: RecipeLike, overrides: Iterable[str] = (), *, reporter: Reporter | None = None) -> dict[str, Index]:
    """Returns the index of `train`, and of `eval` if there is one. No weights are fetched."""
    loaded = recipes.load(recipe, overrides)
    plugins.load(loaded.plugins)
    continuation = Continuation.of(loaded)  # a run that is under way keeps its date, revisions and defaults
    files = data_files(continuation.recipe)
    assembly = assemble(continuation.recipe, continuation.pinned)
    indexes, _ = index_data(assembly, files, reporter or Reporter())
    return indexes
