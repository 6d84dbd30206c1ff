"""Mamba-2. What files hold as one `in_proj` and one convolution is kept in pieces, each split by head or by group."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from motley.kernels.mamba.scan import scan
from motley.models.blocks.common import Context, RmsNorm
from motley.models.blocks.convolution import Convolution, convolve_next, last_inputs
from motley.models.blocks.shape import BlockShape, Footprint
from motley.models.blocks.splits import HeadSplit
from motley.models.blueprint import Fill
from motley.models.cache import Cache
from motley.models.linear import Linear, meta_parameter, project_all
from motley.models.parallel_hooks import ParallelHooks

# A scan with a state of 128 takes as long as moving its input so many times.
SCAN_FORWARD_VALUES = 9
SCAN_BACKWARD_VALUES = 28


@dataclass(frozen=True)
class MambaShape(BlockShape):
    heads: int
    head_dim: int
    groups: int
    state: int
    kernel: int
    norm_width: int  # channels that the gated norm takes together
    bias: bool
    conv_bias: bool
    dt_limit: tuple[float, float]
    dt_start: tuple[float, float, float]  # new step sizes: the least, the most, and a floor

    name = "mamba"
    efficiency = 0.75
    generates = True

    @property
    def inner(self) -> int:
        """The channels of x, and of the gate z."""
        return self.heads * self.head_dim

    @property
    def grouped(self) -> int:
        """The channels of B, and of C."""
        return self.groups * self.state

    def build(self, width: int, eps: float) -> "Mamba":
        return Mamba(self, width, eps)

    def work(self, width: int) -> int:
        return self.dense_work(width) + 2 * self.inner * self.state

    def split(self) -> HeadSplit:
        return HeadSplit(
            kind="Mamba",
            heads=self.heads,
            head_dim=self.head_dim,
            groups=self.groups,
            by_head=("z", "x", "dt", "conv_x"),
            by_group=("b", "c", "conv_b", "conv_c"),
            row_parallel="out",
            inputs_by_head=self.head_dim + 1,  # x and the step size
            inputs_by_group=2 * self.state,
            parameters_by_head=("A_log", "D", "dt_bias", "gain"),
            norm_width=self.norm_width,
        )

    def stored_row(self, weight: str) -> int | None:
        inner, grouped = self.inner, self.grouped
        in_proj = {"z": 0, "x": inner, "b": 2 * inner, "c": 2 * inner + grouped, "dt": 2 * (inner + grouped)}
        conv1d = {"conv_x": 0, "conv_b": inner, "conv_c": inner + grouped}
        submodule = weight.partition(".")[0]
        return (in_proj | conv1d).get(submodule)

    def fresh(self, weight: str, seed: int) -> Fill | None:
        """Decay rates 1, 2, 3 … and step sizes spread evenly in their logarithm, as in transformers."""
        if weight == "A_log":
            return lambda box: torch.arange(1.0, self.heads + 1).log()[box]
        if weight == "dt_bias":
            least, most, floor = self.dt_start
            log_steps = np.random.default_rng(seed).uniform(math.log(least), math.log(most), self.heads)
            inverse_softplus = np.log(np.expm1(np.exp(log_steps).clip(floor)))
            return lambda box: torch.tensor(inverse_softplus, dtype=torch.float32)[box]
        return None

    def dense_work(self, width: int) -> int:
        return width * (3 * self.inner + 2 * self.grouped + self.heads)

    def last_matmul_inputs(self) -> int:
        return self.inner

    def footprint(self, width: int, trains: bool) -> Footprint:
        inner = self.inner
        convolved = inner + 2 * self.grouped
        scan_input = inner * (1 + self.state / 128) / 2
        chunk_states = 2 * inner * self.state / 64
        return Footprint(
            forward=2 * convolved + 3 * inner + SCAN_FORWARD_VALUES * scan_input,
            backward=3 * convolved + 5 * inner + 4 * width + SCAN_BACKWARD_VALUES * scan_input,
            saved=2 * convolved + (3 if trains else 2) * inner,
            transient=inner + chunk_states,
        )


class ScanInputs(NamedTuple):
    x: Tensor  # [tokens, heads, head_dim]
    b: Tensor  # [tokens, groups, state]
    c: Tensor


class Mamba(nn.Module):
    def __init__(self, shape: MambaShape, width: int, eps: float) -> None:
        super().__init__()
        self.shape = shape
        self.eps = eps
        self.hooks = ParallelHooks()
        self.norm = RmsNorm(width, eps)
        self.z = Linear.sized(width, shape.inner, shape.bias)
        self.x = Linear.sized(width, shape.inner, shape.bias)
        # A scan carries the errors of these three far.
        self.b = Linear.sized(width, shape.grouped, shape.bias, quantizable=False)
        self.c = Linear.sized(width, shape.grouped, shape.bias, quantizable=False)
        self.dt = Linear.sized(width, shape.heads, shape.bias, quantizable=False)
        self.conv_x = Convolution(shape.inner, shape.kernel, shape.conv_bias)
        self.conv_b = Convolution(shape.grouped, shape.kernel, shape.conv_bias)
        self.conv_c = Convolution(shape.grouped, shape.kernel, shape.conv_bias)
        self.A_log = meta_parameter(shape.heads)
        self.D = meta_parameter(shape.heads)
        self.dt_bias = meta_parameter(shape.heads)
        self.gain = meta_parameter(shape.inner)  # of the gated norm
        self.out = Linear.sized(shape.inner, width, shape.bias)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        shape, hooks = self.shape, self.hooks
        hidden, normed = self.norm.with_residual(hidden)
        normed = hooks.gather(normed)
        b, c, dt = project_all(normed, self.b, self.c, self.dt)
        x = self.x(normed).unflatten(1, (-1, shape.head_dim))
        by_head = x, dt[:, :, None]
        by_group = b.unflatten(1, (-1, shape.state)), c.unflatten(1, (-1, shape.state))
        x, dt, b, c = hooks.to_heads(by_head, by_group)

        if context.cache and self in context.cache.held:
            y = self._decode_step(ScanInputs(x, b, c), dt[:, :, 0], context.cache)
        else:
            y = self._scan(ScanInputs(x, b, c), dt[:, :, 0], context)
        gated = hooks.gated_norm(hooks.to_sequence(y), self.z(normed), self.gain, shape.norm_width, self.eps)
        return hidden + self.out(gated)

    def _scan(self, raw: ScanInputs, dt: Tensor, context: Context) -> Tensor:
        """`raw` has not been through the convolutions yet."""
        hooks, documents = self.hooks, context.documents
        x = self.conv_x.apply_to(raw.x, hooks.local_heads, documents)
        b = self.conv_b.apply_to(raw.b, hooks.local_groups, documents)
        c = self.conv_c.apply_to(raw.c, hooks.local_groups, documents)
        log_rate = hooks.local_heads(self.A_log).float()
        skip = hooks.local_heads(self.D).float()
        dt_bias = hooks.local_heads(self.dt_bias).float()
        if context.cache:
            context.cache.held[self] = self._state_after_prompts(raw, x, b, dt, documents.lengths)
        return scan(x, dt, -log_rate.exp(), b, c, skip, dt_bias, documents, self.shape.dt_limit)

    # The rest is for generation.

    def _steps_and_log_decays(self, dt: Tensor) -> tuple[Tensor, Tensor]:
        steps = F.softplus(dt.float() + self.dt_bias).clamp(*self.shape.dt_limit)
        return steps, -self.A_log.float().exp() * steps

    def _for_each_head(self, by_group: Tensor) -> Tensor:
        return by_group.float().repeat_interleave(self.shape.heads // self.shape.groups, dim=1)

    def _state_after_prompts(
        self, raw: ScanInputs, x: Tensor, b: Tensor, dt: Tensor, lengths: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        """By document: the convolutions' last inputs, and the scan's state."""
        steps, log_decays = self._steps_and_log_decays(dt)
        states = []
        start = 0
        for length in lengths:
            rows = slice(start, start + length)
            start += length
            next_log_decays = F.pad(log_decays[rows][1:], (0, 0, 0, 1))
            decay_to_end = next_log_decays.flip(0).cumsum(0).flip(0).exp()
            weighted = x[rows] * (steps[rows] * decay_to_end)[:, :, None]
            states.append(torch.einsum("thp,thn->hpn", weighted, self._for_each_head(b[rows])))
        return last_inputs(raw, lengths, self.shape.kernel), torch.stack(states)

    def _decode_step(self, raw: ScanInputs, dt: Tensor, cache: Cache) -> Tensor:
        """One more token of every document, by the recurrence itself."""
        conv_tail, state = cache.held[self]
        conv_tail, (x, b, c) = convolve_next((self.conv_x, self.conv_b, self.conv_c), conv_tail, raw)

        steps, log_decays = self._steps_and_log_decays(dt)
        written = (steps[:, :, None] * x)[..., None] * self._for_each_head(b)[:, :, None]
        state = log_decays.exp()[:, :, None, None] * state + written
        cache.held[self] = conv_tail, state
        y = torch.einsum("dhpn,dhn->dhp", state, self._for_each_head(c)) + self.D[:, None] * x
        return y.to(raw.x.dtype)
