"""Motley's own transformers classes, for exports that no stock class fits.

`import motley` must stay quick, so it only arranges for the config to be registered once transformers is imported.
The config, when first used, brings in the model and the processor.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

AUTO_CONFIG = "transformers.models.auto.configuration_auto"
CONFIG = f"{__name__}.config"


class _AfterImport:
    """An import hook that registers the config once transformers' registry has been imported."""

    searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != AUTO_CONFIG or self.searching:
            return None
        self.searching = True
        try:
            spec = find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == AUTO_CONFIG:
                    import_module(CONFIG)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register() -> None:
    if AUTO_CONFIG in sys.modules:
        import_module(CONFIG)
    else:
        sys.meta_path.insert(0, _AfterImport())
