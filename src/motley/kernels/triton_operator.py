"""Triton kernels as torch operators, which autograd and the compiler treat as one step; and tests for the device.

An `autograd.Function` inside a block needs `torch.compiler.allow_in_graph`. Without it, torch 2.11 keeps the function's
results even where the block is to be recomputed.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

HOPPER_KERNELS = "MOTLEY_HOPPER_KERNELS"  # an environment variable: with 0, a Hopper card runs what other cards do

_LIBRARY = torch.library.Library("motley", "FRAGMENT")


def bf16_on_cuda(*tensors: Tensor) -> bool:
    return all(tensor.is_cuda and tensor.dtype == torch.bfloat16 for tensor in tensors)


def nvidia_capability() -> tuple[int, int]:
    """The GPU's compute capability. It is (0, 0) on AMD cards, whose numbers, such as (9, 4), mean something else."""
    return (0, 0) if torch.version.hip else torch.cuda.get_device_capability()


@torch.compiler.assume_constant_result
def on_hopper() -> bool:
    """Whether the GPU is a Hopper card. Later ones do not count, since they may have less shared memory for tiles."""
    return nvidia_capability()[0] == 9 and os.environ.get(HOPPER_KERNELS) != "0"


def nondifferentiable_operator(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that makes a function an operator without a gradient, which takes less host time than a `custom_op`.

    `fake` takes the same arguments and returns empty results of the right shapes, for the compiler.
    """

    def define(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__.lstrip("_")
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"motley::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.motley, name).default

    return define


def differentiable_operator(
    name: str, schema: str, forward: Callable[..., Tensor], backward: Callable[..., list[Tensor]]
) -> Callable[..., Tensor]:
    """Joins `forward(*arguments)` and `backward(dy, *arguments)` into one operator. `schema` lists the arguments.

    Tensors come first among the arguments, and the result has the shape of the first. `backward` returns the gradients
    of all floating-point tensors. Both functions are given tensors with contiguous rows, and return contiguous ones.
    """
    forward_operator = torch.library.custom_op(
        f"motley::{name}", _launcher(forward), mutates_args=(), schema=f"({schema}) -> Tensor"
    )
    backward_operator = torch.library.custom_op(
        f"motley::{name}_backward", _launcher(backward), mutates_args=(), schema=f"(Tensor dy, {schema}) -> Tensor[]"
    )
    forward_operator.register_fake(_fake_result)
    backward_operator.register_fake(_fake_gradients)

    def differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        arguments = (*ctx.saved_tensors, *ctx.scalars)
        gradients = iter(backward_operator(dy, *arguments))
        return tuple(next(gradients) if _has_gradient(argument) else None for argument in arguments)

    forward_operator.register_autograd(differentiate, setup_context=_save_inputs)
    return forward_operator


def _launcher(function: Callable[..., Any]) -> Callable[..., Any]:
    def launch(*arguments: Any) -> Any:
        with torch.cuda.device_of(arguments[0]):
            return function(*map(_with_contiguous_rows, arguments))

    return launch


def _with_contiguous_rows(argument: Any) -> Any:
    """The kernels take any stride between rows, so only gaps within a row or within a vector call for a copy."""
    if not isinstance(argument, Tensor):
        return argument
    if argument.dim() > 1 and argument[:1].is_contiguous():
        return argument
    return argument.contiguous()


def _fake_result(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _fake_gradients(dy: Tensor, *arguments: Any) -> list[Tensor]:
    return [argument.new_empty(argument.shape) for argument in arguments if _has_gradient(argument)]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors = [value for value in inputs if value is None or isinstance(value, Tensor)]
    ctx.save_for_backward(*tensors)
    ctx.scalars = inputs[len(tensors) :]


def _has_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
