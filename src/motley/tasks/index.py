"""Build the index beforehand."""

from collections.abc import Iterable

from motley import plugins
from motley import recipe as recipes
from motley.data.index.reader import Index
from motley.engine.input.datasets import data_files, index_data
from motley.engine.logging.reporter import Reporter
from motley.models.assembly import assemble
from motley.recipe import RecipeLike


def index(recipe: RecipeLike, overrides: Iterable[str] = (), *, reporter: Reporter | None = None) -> dict[str, Index]:
    """The index of `train`, and of `eval` if there is one. No weights are fetched."""
    loaded = recipes.load(recipe, overrides)
    plugins.load(loaded.plugins)
    files, assembly = data_files(loaded), assemble(loaded)
    return index_data(assembly, files, reporter or Reporter())[0]
