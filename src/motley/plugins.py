"""Users' own code, which registers encoders, families, blocks, formats and callbacks when it is imported.

Only what the user names is imported: in the recipe that a command is given, or in an override. A run's stored recipe
also lists plugins, but anyone may have written that folder, so its list only serves to tell the user what is needed.
"""

import importlib
import importlib.util
import inspect
import os
import re
import shlex
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from motley import durable
from motley import recipe as recipes
from motley.errors import MotleyError
from motley.recipe import Recipe
from motley.recipe.files import inline

_importing: list[str] = []  # the `identity` of each plugin whose import is under way


def load(names: Iterable[str | os.PathLike[str]] | None) -> None:
    """Imports each plugin, unless this process has done so. A plugin is a module's name, or a path that ends in .py."""
    files_by_module: dict[str, Path] = {}
    for number, plugin in enumerate(names or ()):
        name = os.fspath(plugin)
        key = f"plugins[{number}]"
        if not name.endswith(".py"):
            with _noted_as_importing(name):
                _import_module(key, name)
            continue
        file = Path(name).absolute()
        same_name = files_by_module.setdefault(module_name(file), file)
        if same_name.resolve() != file.resolve():
            raise MotleyError(f"{key}: {file} has the same name as the plugin {same_name}; rename one of them")
        with _noted_as_importing(name):
            _import_file(key, file)


def identity(name: str) -> str:
    """A plugin's name, the same however its path is spelled."""
    return str(Path(name).resolve()) if name.endswith(".py") else name


def being_imported() -> str | None:
    """The `identity` of the plugin whose code is running now, if `load` is importing one."""
    return _importing[-1] if _importing else None


@contextmanager
def _noted_as_importing(name: str) -> Iterator[None]:
    _importing.append(identity(name))
    try:
        yield
    finally:
        _importing.pop()


def module_name(file: Path) -> str:
    """The name under which a plugin file is imported.

    Pickles refer to classes by it, so it is the same in every process, wherever the file lies. The prefix keeps a file
    such as `json.py` from hiding an installed module.
    """
    return "motley_plugin_" + re.sub(r"\W", "_", file.stem)


def code_digests(names: Iterable[str] | None) -> list[str]:
    """Of each loaded plugin's file, or of all the Python files of one that is a package."""
    files: list[Path] = []
    for name in names or ():
        module = sys.modules[module_name(Path(name)) if name.endswith(".py") else name]
        if hasattr(module, "__path__"):
            files += sorted(file for folder in module.__path__ for file in Path(folder).rglob("*.py"))
        else:
            files.append(Path(inspect.getfile(module)))
    return [durable.sha256_of(file) for file in files if file.is_file()]


def load_run_recipe(file: Path, overrides: Iterable[str]) -> Recipe:
    """Reads a run's stored recipe, and imports the plugins that the overrides name in place of the run's own."""
    recipe = recipes.load(file, ["plugins=null", *overrides])
    check_named(file, recipe)
    load(recipe.plugins)
    return recipe


def check_named(stored_file: Path, recipe: Recipe) -> None:
    """Refuses a recipe that says nothing of plugins, if the run whose weights it uses was trained with some."""
    if recipe.plugins is not None:
        return
    needed = recipes.load(stored_file).plugins
    if needed:
        override = shlex.quote(f"plugins={inline(list(needed))}")
        raise MotleyError(
            f"{stored_file.parent} was trained with plugins, and Motley imports no code that only a run names. "
            f"If you trust them, add {override} to the command; 'plugins=[]' goes without them"
        )


def _import_module(key: str, name: str) -> None:
    if not all(word.isidentifier() for word in name.split(".")):
        raise MotleyError(f"{key}: {name!r} is neither a module's name nor a file that ends in .py")
    importlib.invalidate_caches()  # the module may have been written since Python last listed its folder
    try:
        package = name.partition(".")[0]
        if package not in sys.modules and importlib.util.find_spec(package) is None and os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # at the end, so that nothing in this folder hides an installed module
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise MotleyError(
                f"{key}: there is no module {name}, installed or in {os.getcwd()}; a file is written as ./NAME.py"
            ) from None
        raise _import_failed(key, name, error) from error


def _import_file(key: str, file: Path) -> None:
    if not os.path.isfile(file):
        raise MotleyError(f"{key}: there is no file {file}")
    name = module_name(file)
    imported_from = getattr(sys.modules.get(name), "__file__", None)
    if imported_from and Path(imported_from).resolve() == file.resolve():
        return
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # before it runs, since dataclasses look their module up
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise _import_failed(key, str(file), error) from error


def _import_failed(key: str, plugin: str, error: BaseException) -> MotleyError:
    """Names the error, and the plugin's line that led to it. A syntax error names its line itself."""
    frames = traceback.extract_tb(error.__traceback__)
    top_level = next((frame for frame in frames if frame.name == "<module>"), None)
    place = f"{top_level.filename}, line {top_level.lineno}" if top_level else plugin
    return MotleyError(f"{key}: {place}: {type(error).__name__}: {error}")
