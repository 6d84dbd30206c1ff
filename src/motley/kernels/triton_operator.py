"""Triton kernels as operators, which autograd and the compiler treat as one step.

An `autograd.Function` inside a block needs `torch.compiler.allow_in_graph`. Without it, torch 2.11 keeps the function's
results where the block is to be recomputed.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("motley", "FRAGMENT")


def bf16_on_cuda(*tensors: Tensor) -> bool:
    return all(tensor.is_cuda and tensor.dtype == torch.bfloat16 for tensor in tensors)


def nvidia_capability() -> tuple[int, int]:
    """(0, 0) on AMD cards, for which torch reports numbers of another meaning, such as (9, 4)."""
    return (0, 0) if torch.version.hip else torch.cuda.get_device_capability()


@torch.compiler.assume_constant_result
def on_hopper() -> bool:
    """Some kernels' tiles are sized for its shared memory, of which later cards may have less."""
    return nvidia_capability()[0] == 9


def plain_operator(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """One without a gradient, which takes the host less time than a `custom_op`. `fake` makes empty results."""

    def define(run: Callable[..., Any]) -> Callable[..., Any]:
        name = run.__name__.lstrip("_")
        _LIBRARY.define(name + torch.library.infer_schema(run, mutates_args=()))
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"motley::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.motley, name).default

    return define


def triton_operator(name: str, arguments: str, forward_in: str, backward_in: str) -> Callable[..., Tensor]:
    """Joins `forward(*arguments)` and `backward(dy, *arguments)` of the two modules. `arguments` is a schema.

    Tensors come first, and the result is shaped like the first of them. `backward` returns the gradients of all
    floating-point tensors. Results are contiguous, and both passes are given tensors with dense rows.
    """

    def launcher(module: str, function: str) -> Callable[..., Any]:
        def launch(*values: Any) -> Any:
            # Imported late, since Triton comes only with torch's GPU builds.
            run = getattr(import_module(f"motley.kernels.{module}"), function)
            with torch.cuda.device_of(values[0]):
                return run(*(_dense(value) if isinstance(value, Tensor) else value for value in values))

        return launch

    forward = torch.library.custom_op(
        f"motley::{name}", launcher(forward_in, "forward"), mutates_args=(), schema=f"({arguments}) -> Tensor"
    )
    backward = torch.library.custom_op(
        f"motley::{name}_backward",
        launcher(backward_in, "backward"),
        mutates_args=(),
        schema=f"(Tensor dy, {arguments}) -> Tensor[]",
    )
    forward.register_fake(lambda x, *_: x.new_empty(x.shape))
    backward.register_fake(lambda _, *values: [v.new_empty(v.shape) for v in values if _has_gradient(v)])

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        tensors = [value for value in inputs if value is None or isinstance(value, Tensor)]
        ctx.save_for_backward(*tensors)
        ctx.settings = inputs[len(tensors) :]

    def differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        inputs = (*ctx.saved_tensors, *ctx.settings)
        gradients = iter(backward(dy, *inputs))
        return tuple(next(gradients) if _has_gradient(value) else None for value in inputs)

    forward.register_autograd(differentiate, setup_context=keep)
    return forward


def _has_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _dense(tensor: Tensor) -> Tensor:
    """The kernels take any distance between rows, so only gaps within a row or a vector call for a copy."""
    return tensor if tensor.dim() > 1 and tensor[:1].is_contiguous() else tensor.contiguous()
