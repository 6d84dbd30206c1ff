"""Build the index beforehand."""

from collections.abc import Iterable

from motley import recipe as recipes
from motley.data.index import Index
from motley.engine.report import Reporter
from motley.models.assembly import assemble
from motley.recipe import RecipeLike
from motley.tasks.datasets import build_indexes, data_files, sampler_of


def index(recipe: RecipeLike, overrides: Iterable[str] = (), *, reporter: Reporter | None = None) -> dict[str, Index]:
    """The index of `train`, and of `eval` if there is one. No weights are fetched."""
    loaded = recipes.load(recipe, overrides)
    files, assembly = data_files(loaded), assemble(loaded)
    return build_indexes(assembly, sampler_of(assembly, loaded.data.chat_template), files, reporter or Reporter())
