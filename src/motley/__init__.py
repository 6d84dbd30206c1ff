"""Motley trains a language model together with its encoders, each on its own ranks and in its own layout."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from motley.errors import MotleyError, Stopped
from motley.exports import hf_classes
from motley.version import VERSION

if TYPE_CHECKING:
    from motley.engine.callbacks import Callback
    from motley.tasks.bench import bench
    from motley.tasks.cache import cache
    from motley.tasks.demo import demo
    from motley.tasks.evaluate import evaluate
    from motley.tasks.export import export
    from motley.tasks.generate import generate
    from motley.tasks.index import index
    from motley.tasks.init import init
    from motley.tasks.inspect import inspect
    from motley.tasks.plan import plan
    from motley.tasks.report import report
    from motley.tasks.score import score
    from motley.tasks.train import train
    from motley.tasks.verify import verify

__version__ = VERSION
__all__ = [
    "Callback",
    "MotleyError",
    "Stopped",
    "bench",
    "cache",
    "demo",
    "evaluate",
    "export",
    "generate",
    "index",
    "init",
    "inspect",
    "plan",
    "report",
    "score",
    "train",
    "verify",
]

hf_classes.register()


def __getattr__(name: str) -> Any:
    """Tasks are imported at first use, because torch takes seconds."""
    if name == "Callback":
        return import_module("motley.engine.callbacks").Callback
    task = "evaluate" if name == "eval" else name
    if task not in __all__:
        raise AttributeError(f"module 'motley' has no attribute {name!r}")
    return getattr(import_module(f"motley.tasks.{task}"), task)
