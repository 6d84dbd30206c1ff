"""No modules import each other in a circle. Imports inside functions and under `TYPE_CHECKING` count too."""

from graphlib import CycleError, TopologicalSorter

import grimp  # the graph behind import-linter, whose contracts miss a circle through a package's `__init__.py`
import pytest


@pytest.fixture(scope="module")
def imports():
    graph = grimp.build_graph("motley", cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def find_circle(imports):
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_no_modules_import_each_other_in_a_circle(imports):
    assert find_circle(imports) is None


def test_a_circle_through_a_late_import_is_found(imports):
    package, triton_version = "motley.kernels.adamw", "motley.kernels.adamw.adamw_triton"
    assert triton_version in find_circle({**imports, triton_version: {package}})
