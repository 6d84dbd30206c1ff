"""Collectives along the first axis that autograd and the compiler understand.

Each one's backward pass is its exact transpose. So the gradient of whatever several ranks hold alike is always a
partial one, and one rule finishes them all: sum over the ranks that hold it.
"""

from collections.abc import Callable
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from motley.parallel.groups import Group

# The operators whose results are no larger than a rank's own rows. Selective recomputation keeps them.
EXCHANGE_OPERATORS = ("motley.reduce_scatter", "motley.all_reduce", "motley.all_to_all", "motley.matmuls_scatter")

_NAMED: WeakValueDictionary[str, Group] = WeakValueDictionary()  # an operator's arguments cannot be objects


def name_of(group: Group) -> str:
    """What the operators call a group, while it exists. It shows the size, as compiled code is cached by it."""
    names = (f"{serial} of {group.size}" for serial in count())
    name = next(name for name in names if _NAMED.get(name, group) is group)  # the first that is free, or its own
    _NAMED[name] = group
    return name


def group_named(name: str) -> Group:
    return _NAMED[name]


def _gathered(x: Tensor, group: str) -> Tensor:
    return x.new_empty((x.shape[0] * _NAMED[group].size, *x.shape[1:]))


def _scattered(x: Tensor, group: str) -> Tensor:
    return x.new_empty((x.shape[0] // _NAMED[group].size, *x.shape[1:]))


def _alike(x: Tensor, group: str) -> Tensor:
    return x.new_empty(x.shape)


# Since torch 2.13 these two have new names, and warn under the old ones.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@torch.library.custom_op("motley::all_gather", mutates_args=())
def all_gather(x: Tensor, group: str) -> Tensor:
    out = _gathered(x, group)
    _all_gather(out, x.contiguous(), group=_NAMED[group].handle)
    return out


@torch.library.custom_op("motley::reduce_scatter", mutates_args=())
def reduce_scatter(x: Tensor, group: str) -> Tensor:
    out = _scattered(x, group)
    _reduce_scatter(out, x.contiguous(), group=_NAMED[group].handle)
    return out


@torch.library.custom_op("motley::all_reduce", mutates_args=())
def all_reduce(x: Tensor, group: str) -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    _NAMED[group].sum_([out])
    return out


@torch.library.custom_op("motley::all_to_all", mutates_args=())
def all_to_all(x: Tensor, group: str) -> Tensor:
    out = _alike(x, group)
    dist.all_to_all_single(out, x.contiguous(), group=_NAMED[group].handle)
    return out


def _register(operator: Any, result: Callable[[Tensor, str], Tensor], transpose: Any) -> None:
    """Tells the compiler the shape of an operator's `result`, and autograd its backward pass."""

    def remember(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.group = inputs[1]

    operator.register_fake(result)
    operator.register_autograd(lambda ctx, gradient: (transpose(gradient, ctx.group), None), setup_context=remember)


_register(all_gather, _gathered, reduce_scatter)
_register(reduce_scatter, _scattered, all_gather)
_register(all_reduce, _alike, all_reduce)
_register(all_to_all, _alike, all_to_all)
