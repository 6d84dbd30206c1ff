"""Recomputation and compilation, block by block."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from motley.models.blueprint import Network


def tune_blocks(network: Network, recompute: bool, compiled: bool) -> None:
    """Only `forward` is replaced, so weight names stay and FSDP's hooks stay outside the compiled code."""
    if not recompute and not compiled:
        return
    runner = _recomputed if recompute else _plain
    for block in network.blocks():
        block.forward = partial(_compiled(runner) if compiled else runner, type(block).forward, block)


def _plain(forward: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return forward(block, *args, **kwargs)


def _recomputed(forward: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, block, *args, use_reentrant=False, **kwargs)


@cache
def _compiled(runner: Callable[..., Any]) -> Callable[..., Any]:
    """Blocks of one kind share one program, for packs of any length."""
    # Sizes that are equal by chance in the first pack must not be taken to be equal in all.
    torch.fx.experimental._config.use_duck_shape = False
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)  # kinds of block, twice
    return torch.compile(runner, dynamic=True)
