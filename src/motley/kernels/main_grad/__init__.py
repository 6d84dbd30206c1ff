"""A bf16 weight's gradients from all packs of a step, summed in fp32, like Megatron's `main_grad`.

The largest matmuls add their weights' gradients to that sum as they compute them (gradient accumulation fusion), which
saves a pass over both. Compiled code reaches a sum through an operator that finds it by the weight's storage. The
compiler would drop an operator whose result is unused, so that result is the gradient of an *anchor*: a tensor of one
element, whose value means nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from motley import private_apis
from motley.kernels.triton_operator import nondifferentiable_operator, on_hopper

TRITON_MIN_NUMEL = 2**20  # smaller gradients are added by torch
MAX_WAITING_NUMEL = 2**22  # of the small gradients that wait to be added together

_BY_PLACE: "WeakValueDictionary[tuple[int, int], MainGrad]" = WeakValueDictionary()


def _place(weight: Tensor) -> tuple[int, int]:
    """Under FSDP a weight's address changes with each gather, but its storage stays the same object."""
    return id(weight.untyped_storage()), int(weight.storage_offset())


class MainGrad:
    """The sum of one weight's gradients. It takes over whatever autograd leaves in `weight.grad`."""

    def __init__(self, weight: Tensor) -> None:
        # The weight's hook holds this object, so a reference to the weight would make a cycle that is never collected.
        self.total: Tensor | None = None
        self.single_pack = True  # the step has one pack, so the gradient stays in bf16
        weight.register_post_accumulate_grad_hook(self._take_grad)
        self._storage = weight.untyped_storage()  # so that its identity lasts
        if weight.is_cuda:
            _BY_PLACE[_place(weight)] = self

    @staticmethod
    def of(weight: Tensor) -> "MainGrad | None":
        """The sum that a kernel may add this weight's gradient to. Only parameters on a GPU have one."""
        if weight.is_cuda and type(weight) is nn.Parameter:
            return _BY_PLACE.get(_place(weight))
        return None

    def _take_grad(self, weight: Tensor) -> None:
        gradient = weight.grad
        weight.grad = None
        if gradient is None:  # a matmul has added it already
            return
        if _SMALL_GRADIENTS.may_wait and self.total is not None and gradient.numel() < TRITON_MIN_NUMEL:
            _SMALL_GRADIENTS.append(self, gradient)
        else:
            self.add(gradient)

    def add(self, gradient: Tensor) -> None:
        if self.total is None:
            self.total = gradient
        elif gradient.is_cuda and gradient.numel() >= TRITON_MIN_NUMEL:
            from motley.kernels.main_grad import main_grad_triton

            self.total = main_grad_triton.add(self.total.contiguous(), gradient.contiguous())
        else:
            self.total = self.total.float().add_(gradient)

    def widen(self) -> None:
        """Makes the sum fp32, where it is still a first gradient as autograd left it."""
        if self.total is None or self.total.dtype == torch.float32:
            return
        if self.total.is_cuda and self.total.numel() >= TRITON_MIN_NUMEL:
            from motley.kernels.main_grad import main_grad_triton

            self.total = main_grad_triton.add(self.total.contiguous(), None)
        else:
            self.total = self.total.float()

    def add_product(self, dy: Tensor, x: Tensor) -> None:
        """Adds `dy.T @ x`, the weight gradient of a linear layer with inputs `x` and output gradients `dy`."""
        if not self.single_pack:
            self.widen()
        self.total = accumulate_product(self.total, dy, x, dy.dtype if self.single_pack else torch.float32)

    def add_products(self, dys: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
        """The same for experts, with a matmul for each."""
        self.widen()
        shape = (len(dys) * dys[0].shape[1], xs[0].shape[1])
        is_first = self.total is None
        if self.total is None:
            self.total = dys[0].new_empty(shape, dtype=torch.float32)
        for total, dy, x in zip(self.total.chunk(len(dys)), dys, xs, strict=True):
            if len(x):
                torch.addmm(total, dy.T, x, out_dtype=torch.float32, beta=0 if is_first else 1, out=total)
            elif is_first:
                total.zero_()

    def add_grouped(self, dy: Tensor, x: Tensor, ends: Tensor) -> None:
        """Adds `dy.T @ x` for each expert. Rows are sorted by expert, and each expert's end at its entry of `ends`."""
        from motley.kernels.main_grad import main_grad_hopper, main_grad_triton

        overwrite = self.total is None
        if self.total is None:
            dtype = dy.dtype if self.single_pack else torch.float32
            self.total = dy.new_empty((len(ends) * dy.shape[1], x.shape[1]), dtype=dtype)
        grouped_wgrad = main_grad_hopper.grouped_wgrad if on_hopper() else main_grad_triton.grouped_wgrad
        grouped_wgrad(self.total, dy.contiguous(), x.contiguous(), ends, overwrite)


class _SmallGradients:
    """Those of adapters, norms and biases. Each is so small that a launch of its own would cost more than its work."""

    def __init__(self) -> None:
        self.may_wait = False
        self._waiting: dict[MainGrad, Tensor] = {}
        self._numel = 0

    def append(self, main_grad: MainGrad, gradient: Tensor) -> None:
        if main_grad in self._waiting or self._numel + gradient.numel() > MAX_WAITING_NUMEL:
            self.add_all()
        self._waiting[main_grad] = gradient
        self._numel += gradient.numel()

    def add_all(self) -> None:
        if not self._waiting:
            return
        totals = []
        for main_grad in self._waiting:
            main_grad.widen()
            assert main_grad.total is not None
            totals.append(main_grad.total)
        gradients = list(self._waiting.values())
        widened = [torch.empty_like(gradient, dtype=torch.float32) for gradient in gradients]
        private_apis.foreach_copy_(widened, gradients)  # torch adds many at once only if their dtypes are the same
        private_apis.foreach_add_(totals, widened)
        self.forget()

    def forget(self) -> None:
        self._waiting = {}
        self._numel = 0


_SMALL_GRADIENTS = _SmallGradients()


@contextmanager
def small_gradients_together() -> Iterator[None]:
    """For a backward pass during which no one reads the sums. They are whole once it has ended."""
    _SMALL_GRADIENTS.may_wait = True
    try:
        yield
        _SMALL_GRADIENTS.add_all()
    finally:
        _SMALL_GRADIENTS.may_wait = False
        _SMALL_GRADIENTS.forget()


def accumulate_product(total: Tensor | None, dy: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`total + dy.T @ x`, in place. Without a `total`, the product alone, in `dtype`."""
    if total is None:
        return dy.T @ x if dtype == dy.dtype else torch.mm(dy.T, x, out_dtype=dtype)
    if total.dtype == dy.dtype:
        return total.addmm_(dy.T, x)
    return torch.addmm(total, dy.T, x, out_dtype=total.dtype, out=total)


def new_anchor(device: torch.device) -> Tensor:
    anchor = torch.zeros(1, device=device, requires_grad=True)
    anchor.register_post_accumulate_grad_hook(_discard_grad)
    return anchor


def _discard_grad(anchor: Tensor) -> None:
    anchor.grad = None


def _anchor_gradient(dy: Tensor, *_: Tensor | None) -> Tensor:
    return dy.new_empty(1, dtype=torch.float32)


@nondifferentiable_operator(_anchor_gradient)
def add_to_main_grad(dy: Tensor, x: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
    """Adds to the sum of a linear layer's weight, or with `ends` of experts' weights. Returns an anchor's gradient."""
    main_grad = _BY_PLACE[_place(weight)]
    if ends is None:
        main_grad.add_product(dy, x)
    else:
        main_grad.add_grouped(dy, x, ends)
    return _anchor_gradient(dy)


def with_main_grad(y: Tensor, x: Tensor, weight: Tensor, anchor: Tensor, ends: Tensor | None = None) -> Tensor:
    """Returns `y`, which was computed from `x` and a detached `weight`: a linear layer's, or with `ends` experts'.

    When the gradient of `y` arrives, that of the weight is added to its sum.
    """
    return _WithMainGrad.apply(y, x.detach(), weight, anchor, ends)


@torch.compiler.allow_in_graph
class _WithMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: Tensor, anchor: Tensor, ends: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, ends)
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, ends = ctx.saved_tensors
        d_anchor = add_to_main_grad(dy, x, weight, ends)
        return dy, None, None, d_anchor, None
