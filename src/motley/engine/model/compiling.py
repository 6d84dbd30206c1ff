"""Recomputation and compilation, block by block."""

import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from motley import private_apis
from motley.engine.model.offload import InputOffload
from motley.kernels.attention import ATTENTION_OPERATORS
from motley.models.blueprint import Network, expert_modules
from motley.parallel.collectives import EXCHANGE_OPERATORS
from motley.recipe.schema import Recompute

Runner = Callable[..., Any]
KEPT_OPERATORS = frozenset({*ATTENTION_OPERATORS, *EXCHANGE_OPERATORS})  # whose results `selective` keeps
# Both hinge on the number of rows, so a pack of another size would stop the run to compile again.
COMPILER_OPTIONS: dict[str, Any] = {"shape_padding": False, "triton.mix_order_reduction": False}


def tune_blocks(
    network: Network, recompute: Recompute, compile_blocks: bool, exchanges_rows: bool = False, offload: bool = False
) -> None:
    """Only methods are replaced, so weight names stay and FSDP's hooks stay outside compiled code."""
    network.recompute = recompute
    is_compiled = compile_blocks and network.compilable
    if recompute == "none" and not is_compiled:
        return
    runner = (RUNNERS if network.compilable else RUNNERS_AS_CALLED)[recompute]
    if is_compiled:
        runner = _compiled(runner)
    inputs = InputOffload()
    if offload:
        network.register_forward_pre_hook(inputs.begin_pass)
        # Whether what `selective` keeps passes through the hooks does not matter, since they leave it as it is.
        warnings.filterwarnings("ignore", "A saved_tensors_hooks context", FutureWarning)
    for block in network.blocks():
        for module, name in _methods(block, exchanges_rows):
            method = partial(runner, getattr(type(module), name), module)
            setattr(module, name, partial(inputs.run, method) if offload else method)


def _methods(layer: nn.Module, exchanges_rows: bool) -> Iterator[tuple[nn.Module, str]]:
    """What runs as one. The host counts the rows of an exchange, so its layer is taken in the parts around it."""
    if not (exchanges_rows and expert_modules(layer)):
        yield layer, "forward"
        return
    for block in layer.children():
        if around_exchange := getattr(block, "around_exchange", None):
            yield from around_exchange()
        else:
            yield block, "forward"


def _keep_dear_results(_context: Any, operator: Any, *_args: Any, **_kwargs: Any) -> CheckpointPolicy:
    is_dear = str(operator).rpartition(".")[0] in KEPT_OPERATORS  # less the overload's name
    return CheckpointPolicy.MUST_SAVE if is_dear else CheckpointPolicy.PREFER_RECOMPUTE


_SELECTIVE = partial(create_selective_checkpoint_contexts, _keep_dear_results)


def _plain(forward: Runner, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return forward(block, *args, **kwargs)


def _recomputed(forward: Runner, block: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    # Handed to `checkpoint`, the other arguments would be read whole, and a new count of documents would recompile.
    return checkpoint(lambda x: forward(block, x, *args, **kwargs), hidden, use_reentrant=False)


def _selective(forward: Runner, block: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(lambda x: forward(block, x, *args, **kwargs), hidden, use_reentrant=False, context_fn=_SELECTIVE)


def _recomputed_as_called(forward: Runner, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """For transformers' layers, some of which get their input by name."""
    return checkpoint(partial(forward, block, **kwargs), *args, use_reentrant=False)


def _selective_as_called(forward: Runner, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, block, **kwargs), *args, use_reentrant=False, context_fn=_SELECTIVE)


RUNNERS: dict[Recompute, Runner] = {"none": _plain, "selective": _selective, "blocks": _recomputed}
RUNNERS_AS_CALLED: dict[Recompute, Runner] = {"selective": _selective_as_called, "blocks": _recomputed_as_called}


@cache
def _compiled(runner: Runner) -> Runner:
    """Blocks of one kind share one program, in which only the first axis of each input may have any length.

    With head counts and the like left open too, tracing a block takes several times as long.
    """
    private_apis.allow_recompilations(64)  # kinds of block, twice
    # Its one warning is of in-place operations under `selective`. The results that are kept have none.
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
    program = torch.compile(runner, dynamic=False, options=COMPILER_OPTIONS)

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
