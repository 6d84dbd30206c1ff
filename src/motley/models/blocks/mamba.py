"""Mamba-2. What files hold as one `in_proj` and one convolution is kept in pieces, each split by head or by group."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from motley.kernels.mamba.convolution import causal_convolution
from motley.kernels.mamba.scan import scan
from motley.models.blocks.common import Context, RmsNorm
from motley.models.blueprint import Fill
from motley.models.cache import Cache
from motley.models.linear import Linear, blank, side_by_side
from motley.models.parallel_hooks import ParallelHooks


@dataclass(frozen=True)
class MambaShape:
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

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    def work(self, width: int) -> int:
        return width * (3 * self.inner + 2 * self.groups * self.state + self.heads) + 2 * self.inner * self.state

    def first_rows(self) -> dict[str, int]:
        """Where each piece begins in the tensor that files hold."""
        inner, shared = self.inner, self.groups * self.state
        projections = {"z": 0, "x": inner, "b": 2 * inner, "c": 2 * inner + shared, "dt": 2 * (inner + shared)}
        return projections | {"conv_x": 0, "conv_b": inner, "conv_c": inner + shared}

    def fresh(self, name: str, seed: int) -> Fill | None:
        """Decay rates 1, 2, 3 … and step sizes spread evenly in their logarithm, as in transformers."""
        if name == "A_log":
            return lambda box: torch.arange(1.0, self.heads + 1).log()[box]
        if name == "dt_bias":
            least, most, floor = self.dt_start
            steps = np.exp(np.random.default_rng(seed).uniform(math.log(least), math.log(most), self.heads))
            return lambda box: torch.tensor(np.log(np.expm1(steps.clip(floor))), dtype=torch.float32)[box]
        return None


class Convolution(nn.Module):
    def __init__(self, channels: int, shape: MambaShape) -> None:
        super().__init__()
        self.weight, self.bias = blank(channels, 1, shape.kernel), blank(channels) if shape.conv_bias else None


class Mamba(nn.Module):
    def __init__(self, shape: MambaShape, width: int, eps: float) -> None:
        super().__init__()
        self.shape, self.hooks, self.eps = shape, ParallelHooks(), eps
        self.norm = RmsNorm(width, eps)
        inner, shared = shape.inner, shape.groups * shape.state
        sizes = (inner, inner, shared, shared, shape.heads)
        self.z, self.x, self.b, self.c, self.dt = (Linear.sized(width, size, shape.bias) for size in sizes)
        self.conv_x, self.conv_b, self.conv_c = (Convolution(size, shape) for size in sizes[1:4])
        self.A_log, self.D, self.dt_bias = (blank(shape.heads) for _ in range(3))
        self.gain = blank(inner)  # of the gated norm
        self.out = Linear.sized(inner, width, shape.bias)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        shape, hooks, cache = self.shape, self.hooks, context.cache
        hidden, normed = self.norm.with_residual(hidden)
        normed = hooks.gather(normed)
        b, c, dt = side_by_side(normed, self.b, self.c, self.dt)
        by_head = self.x(normed).unflatten(1, (-1, shape.head_dim)), dt[:, :, None]
        x, dt, b, c = hooks.to_heads(by_head, tuple(shared.unflatten(1, (-1, shape.state)) for shared in (b, c)))
        if cache and self in cache.held:
            y = self._step((x, b, c), dt[:, :, 0], cache)
        else:
            y = self._scan((x, b, c), dt[:, :, 0], context)
        gated = hooks.gated_norm(hooks.to_sequence(y), self.z(normed), self.gain, shape.norm_width, self.eps)
        return hidden + self.out(gated)

    def _scan(self, raw: tuple[Tensor, ...], dt: Tensor, context: Context) -> Tensor:
        """`raw` is x, B and C before their convolutions, each [tokens, heads or groups, channels]."""
        hooks, mixed = self.hooks, []
        owners = hooks.local_heads, hooks.local_groups, hooks.local_groups
        for value, conv, own in zip(raw, (self.conv_x, self.conv_b, self.conv_c), owners, strict=True):
            weight = own(conv.weight.unflatten(0, (-1, value.shape[2]))).flatten(0, 2)
            bias = None if conv.bias is None else own(conv.bias.unflatten(0, (-1, value.shape[2]))).flatten()
            mixed.append(causal_convolution(value.flatten(1), weight, bias, context.documents).view(value.shape))
        x, b, c = mixed
        log_rate, skip, dt_bias = (hooks.local_heads(weight).float() for weight in (self.A_log, self.D, self.dt_bias))
        if context.cache:
            context.cache.held[self] = self._after_prompts(raw, x, b, dt, context.documents.lengths)
        return scan(x, dt, -log_rate.exp(), b, c, skip, dt_bias, context.documents, self.shape.dt_limit)

    def _steps_and_decays(self, dt: Tensor) -> tuple[Tensor, Tensor]:
        steps = F.softplus(dt.float() + self.dt_bias).clamp(*self.shape.dt_limit)
        return steps, -self.A_log.float().exp() * steps

    def _by_head(self, shared: Tensor) -> Tensor:
        return shared.float().repeat_interleave(self.shape.heads // self.shape.groups, dim=1)

    def _after_prompts(
        self, raw: tuple[Tensor, ...], x: Tensor, b: Tensor, dt: Tensor, lengths: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        """By document: the convolution's last inputs, and the scan's state."""
        kernel, tails, states = self.shape.kernel, [], []
        pieces = (torch.cat([value.flatten(1) for value in raw], dim=1), x, b, *self._steps_and_decays(dt))
        for inputs, own_x, own_b, steps, decays in zip(*(p.split(list(lengths)) for p in pieces), strict=True):
            tails.append(F.pad(inputs, (0, 0, kernel, 0))[-kernel:])
            later = F.pad(decays[1:], (0, 0, 0, 1)).flip(0).cumsum(0).flip(0)
            states.append(torch.einsum("thp,thn->hpn", own_x * (steps * later.exp())[:, :, None], self._by_head(own_b)))
        return torch.stack(tails), torch.stack(states)

    def _step(self, raw: tuple[Tensor, ...], dt: Tensor, cache: Cache) -> Tensor:
        """One more token of every document, by the recurrence itself."""
        (tail, state), convs = cache.held[self], (self.conv_x, self.conv_b, self.conv_c)
        tail = torch.cat([tail[:, 1:], torch.cat([value.flatten(1) for value in raw], dim=1)[:, None]], dim=1)
        mixed = (tail.float() * torch.cat([conv.weight for conv in convs])[:, 0].T).sum(dim=1)
        if self.shape.conv_bias:
            mixed += torch.cat([conv.bias for conv in convs if conv.bias is not None])
        pieces = F.silu(mixed).split([value[0].numel() for value in raw], dim=1)
        x, b, c = (piece.reshape(value.shape) for piece, value in zip(pieces, raw, strict=True))
        steps, decays = self._steps_and_decays(dt)
        written = (steps[:, :, None] * x)[..., None] * self._by_head(b)[:, :, None]
        state = decays.exp()[:, :, None, None] * state + written
        cache.held[self] = tail, state
        return (torch.einsum("dhpn,dhn->dhp", state, self._by_head(c)) + self.D[:, None] * x).to(raw[0].dtype)
