"""Recomputation and compilation, block by block."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from motley import private_apis
from motley.models.blocks.mlp import FeedForward

Runner = Callable[..., Any]


def tune_block(block: nn.Module, recompute: bool, compiled: bool) -> None:
    """Only `forward` is replaced, so weight names stay and FSDP's hooks stay outside the compiled code."""
    for module in block.modules():
        if isinstance(module, FeedForward):
            module.in_recomputed_layer = recompute
    if recompute or compiled:
        runner = _recomputed if recompute else _plain
        block.forward = partial(_compiled(runner) if compiled else runner, type(block).forward, block)


def _plain(forward: Runner, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return forward(block, *args, **kwargs)


def _recomputed(forward: Runner, block: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    # Handed to `checkpoint`, the other arguments would be read whole, and a new count of documents would recompile.
    return checkpoint(lambda x: forward(block, x, *args, **kwargs), hidden, use_reentrant=False)


@cache
def _compiled(runner: Runner) -> Runner:
    """Blocks of one kind share one program. In it, the first axis of each input may have any length, and all else is
    fixed: with head counts and the like left open too, tracing a block takes several times as long.
    """
    private_apis.allow_recompilations(64)  # kinds of block, twice
    program = torch.compile(runner, dynamic=False, options={"shape_padding": False})  # it would hinge on the rows

    def run(forward: Runner, block: nn.Module, *args: Any) -> Any:
        _open_first_axes(args)
        return program(forward, block, *args)

    return run


def _open_first_axes(value: Any) -> None:
    if isinstance(value, Tensor):
        private_apis.maybe_mark_dynamic(value, 0)
    elif isinstance(value, tuple) or is_dataclass(value):
        for inner in value if isinstance(value, tuple) else vars(value).values():
            _open_first_axes(inner)
