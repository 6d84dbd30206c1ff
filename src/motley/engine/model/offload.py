"""Keeps the inputs of recomputed layers in pinned host memory, from their forward pass until their backward pass.

The copies have a stream of their own. An input leaves while its layer runs, and returns while the backward pass is in
the layer after. The device's stream waits for a copy before its memory is freed, so the device holds two inputs at
most, however far the host runs ahead.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


class _KeptInput:
    """It lives as long as autograd needs it."""

    def __init__(self, hidden: Tensor, earlier: "_KeptInput | None", copier: Any) -> None:
        """Starts the copy to the host, on the stream `copier`. `earlier` is the input of the layer before."""
        self._earlier = weakref.ref(earlier) if earlier else None
        self._copier = copier
        self._device = hidden.device
        self._streams = torch.get_device_module(hidden.device)
        self._on_device: Tensor | None = hidden.detach()
        self._on_host = torch.empty(hidden.shape, dtype=hidden.dtype, pin_memory=hidden.is_cuda)
        self._copy(self._on_host, self._on_device)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        self._copier.wait_stream(self._streams.current_stream(self._device))
        with self._streams.stream(self._copier):
            target.copy_(source, non_blocking=True)
        self._copied = self._copier.record_event()

    def _await_copy(self) -> None:
        self._streams.current_stream(self._device).wait_event(self._copied)

    def leave_device(self) -> None:
        self._await_copy()
        self._on_device = None

    def start_return(self) -> None:
        if self._on_device is None:
            self._on_device = torch.empty(self._on_host.shape, dtype=self._on_host.dtype, device=self._device)
            self._copy(self._on_device, self._on_host)

    def returned(self) -> Tensor:
        self.start_return()
        self._await_copy()
        if self._earlier and (earlier := self._earlier()):
            earlier.start_return()
        assert self._on_device is not None
        return self._on_device


class InputOffload:
    """Of one network. The last layer's input stays on the device, since it is the first to be needed."""

    def __init__(self) -> None:
        self._copier: Any = None  # a stream, made once the device is known
        self._latest: weakref.ref[_KeptInput] | None = None

    def begin_pass(self, *_: Any) -> None:
        self._latest = None

    def run(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a recomputed method of a layer, which keeps its first argument."""
        if not args or not torch.is_grad_enabled():
            return method(*args, **kwargs)
        hidden = args[0].contiguous()
        if self._copier is None:
            self._copier = torch.get_device_module(hidden.device).Stream()
        earlier = self._latest() if self._latest else None
        if earlier:
            earlier.leave_device()
        kept = _KeptInput(hidden, earlier, self._copier)
        self._latest = weakref.ref(kept)

        # Autograd may keep the hooks with each tensor that it saves. So they hold neither the input nor its copy.
        with saved_tensors_hooks(partial(_pack, _place(hidden), self._latest), _unpack):
            return method(hidden, *args[1:], **kwargs)


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


@torch.compiler.disable
def _pack(place: tuple[object, ...], kept: weakref.ref[_KeptInput], tensor: Tensor) -> Tensor | _KeptInput | None:
    return kept() if _place(tensor) == place else tensor.detach()


def _unpack(saved: Tensor | _KeptInput) -> Tensor:
    return saved.returned() if isinstance(saved, _KeptInput) else saved
