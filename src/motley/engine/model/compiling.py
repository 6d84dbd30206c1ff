"""Recomputation and compilation, block by block."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from motley import private_apis
from motley.models.blueprint import Network, expert_modules

Runner = Callable[..., Any]


def tune_blocks(network: Network, recompute: bool, compile_blocks: bool, experts_communicate: bool) -> None:
    """Only each block's `forward` is replaced, so weight names stay and FSDP's hooks stay outside compiled code."""
    network.recomputed = recompute
    for block in network.blocks():
        # Experts on several ranks are gathered, and their rows counted on the host, in the middle of their layer.
        is_interrupted = experts_communicate and bool(expert_modules(block))
        is_compiled = compile_blocks and network.compilable and not is_interrupted
        if not recompute and not is_compiled:
            continue
        runner: Runner = _recomputed if recompute else _plain
        if not network.compilable:
            runner = _recomputed_as_called
        if is_compiled:
            runner = _compiled(runner)
        block.forward = partial(runner, type(block).forward, block)


def _plain(forward: Runner, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return forward(block, *args, **kwargs)


def _recomputed(forward: Runner, block: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    # Handed to `checkpoint`, the other arguments would be read whole, and a new count of documents would recompile.
    return checkpoint(lambda x: forward(block, x, *args, **kwargs), hidden, use_reentrant=False)


def _recomputed_as_called(forward: Runner, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """For transformers' layers, some of which get their input by name."""
    return checkpoint(partial(forward, block, **kwargs), *args, use_reentrant=False)


@cache
def _compiled(runner: Runner) -> Runner:
    """Blocks of one kind share one program, in which only the first axis of each input may have any length.

    With head counts and the like left open too, tracing a block takes several times as long.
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
    elif isinstance(value, tuple):
        for inner in value:
            _open_first_axes(inner)
    elif is_dataclass(value):
        for inner in vars(value).values():
            _open_first_axes(inner)
