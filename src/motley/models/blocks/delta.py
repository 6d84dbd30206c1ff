"""The gated delta net. What files hold as one projection and one convolution is kept in pieces, split by head."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from motley.kernels.delta import CHUNK, chunked_delta_rule, delta_rule_step, gated_delta_rule
from motley.kernels.mamba.gated_norm import gated_norm
from motley.models.blocks.common import Context, RmsNorm
from motley.models.blocks.convolution import Convolution, convolve_next, last_inputs
from motley.models.blocks.shape import BlockShape, Footprint
from motley.models.blocks.splits import HeadSplit
from motley.models.blueprint import Fill
from motley.models.cache import Cache
from motley.models.linear import Linear, meta_parameter, project_all
from motley.models.parallel_hooks import ParallelHooks

DECAY_RATES = (0.01, 16.0)  # the range that new ones are drawn from
# For each channel of the values: the rule's kernels take as long as moving so many values, and hold so many.
RULE_FORWARD_VALUES = 8
RULE_BACKWARD_VALUES = 30
RULE_SAVED_VALUES = 1.125
RULE_TRANSIENT_VALUES = 4


@dataclass(frozen=True)
class DeltaShape(BlockShape):
    heads: int  # of the values
    value_dim: int
    key_heads: int
    key_dim: int
    kernel: int

    name = "delta"
    efficiency = 0.75
    generates = True

    @property
    def values(self) -> int:
        """The channels of v, and of the gate z."""
        return self.heads * self.value_dim

    @property
    def keys(self) -> int:
        """The channels of q, and of k."""
        return self.key_heads * self.key_dim

    def build(self, width: int, eps: float) -> "GatedDeltaNet":
        return GatedDeltaNet(self, width, eps)

    def work(self, width: int) -> int:
        """The recurrence reads its state twice, and writes it once."""
        return self.dense_work(width) + 3 * self.values * self.key_dim

    def split(self) -> HeadSplit:
        return HeadSplit(
            kind="delta net",
            heads=self.heads,
            head_dim=self.value_dim,
            groups=self.key_heads,
            by_head=("v", "z", "beta", "dt", "conv_v"),
            by_group=("q", "k", "conv_q", "conv_k"),
            row_parallel="out",
            inputs_by_head=self.value_dim + 2,  # v, beta and the step size
            inputs_by_group=2 * self.key_dim,
            parameters_by_head=("A_log", "dt_bias"),
        )

    def stored_row(self, weight: str) -> int | None:
        submodule = weight.partition(".")[0].removeprefix("conv_")
        return {"q": 0, "k": self.keys, "v": 2 * self.keys}.get(submodule)

    def fresh(self, weight: str, seed: int) -> Fill | None:
        if weight != "A_log":
            return None
        rates = np.random.default_rng(seed).uniform(*DECAY_RATES, self.heads)
        return lambda box: torch.tensor(np.log(rates), dtype=torch.float32)[box]

    def dense_work(self, width: int) -> int:
        return width * (3 * self.values + 2 * self.keys + 2 * self.heads)

    def last_matmul_inputs(self) -> int:
        return self.values

    def footprint(self, width: int, trains: bool) -> Footprint:
        values = self.values
        convolved = values + 2 * self.keys
        chunk_states = 2 * values * self.key_dim / CHUNK
        return Footprint(
            forward=2 * convolved + (3 + RULE_FORWARD_VALUES) * values,
            backward=3 * convolved + (5 + RULE_BACKWARD_VALUES) * values + 4 * width,
            saved=2 * convolved + (RULE_SAVED_VALUES + (3 if trains else 2)) * values,
            transient=RULE_TRANSIENT_VALUES * values + chunk_states,
        )


class GatedDeltaNet(nn.Module):
    joined_linears = ("q", "k", "v")  # they run as one matmul, so a weight format may hold them as one

    def __init__(self, shape: DeltaShape, width: int, eps: float) -> None:
        super().__init__()
        self.shape = shape
        self.eps = eps
        self.hooks = ParallelHooks()
        self.norm = RmsNorm(width, eps)
        self.q = Linear.sized(width, shape.keys, bias=False)
        self.k = Linear.sized(width, shape.keys, bias=False)
        self.v = Linear.sized(width, shape.values, bias=False)
        self.z = Linear.sized(width, shape.values, bias=False)
        # The recurrence carries the errors of these two far.
        self.beta = Linear.sized(width, shape.heads, bias=False, quantizable=False)
        self.dt = Linear.sized(width, shape.heads, bias=False, quantizable=False)
        self.conv_q = Convolution(shape.keys, shape.kernel, bias=False)
        self.conv_k = Convolution(shape.keys, shape.kernel, bias=False)
        self.conv_v = Convolution(shape.values, shape.kernel, bias=False)
        self.A_log = meta_parameter(shape.heads)
        self.dt_bias = meta_parameter(shape.heads)
        self.gain = meta_parameter(shape.value_dim)  # of the norm on each head's result
        self.out = Linear.sized(shape.values, width, bias=False)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        shape, hooks = self.shape, self.hooks
        hidden, normed = self.norm.with_residual(hidden)
        normed = hooks.gather(normed)
        q, k, v = project_all(normed, self.q, self.k, self.v)
        beta, dt = project_all(normed, self.beta, self.dt)
        by_head = v.unflatten(1, (-1, shape.value_dim)), beta[:, :, None], dt[:, :, None]
        by_group = q.unflatten(1, (-1, shape.key_dim)), k.unflatten(1, (-1, shape.key_dim))
        v, beta, dt, q, k = hooks.to_heads(by_head, by_group)

        beta = beta[:, :, 0].float().sigmoid()
        step_sizes = F.softplus(dt[:, :, 0].float() + hooks.local_heads(self.dt_bias))
        log_decay = -hooks.local_heads(self.A_log).float().exp() * step_sizes
        if context.cache and self in context.cache.held:
            y = self._decode_step((q, k, v), log_decay, beta, context.cache)
        else:
            y = self._over_documents((q, k, v), log_decay, beta, context)

        y = hooks.to_sequence(y).flatten(0, 1)  # a row for each head, since all have the same gain
        z = self.z(normed)
        gated = gated_norm(y, z.reshape(y.shape), self.gain, shape.value_dim, self.eps, norm_first=True)
        return hidden + self.out(gated.view(z.shape))

    def _over_documents(self, raw: tuple[Tensor, ...], log_decay: Tensor, beta: Tensor, context: Context) -> Tensor:
        """`raw` is q, k and v before their convolutions."""
        hooks, documents = self.hooks, context.documents
        q = self.conv_q.apply_to(raw[0], hooks.local_groups, documents)
        k = self.conv_k.apply_to(raw[1], hooks.local_groups, documents)
        v = self.conv_v.apply_to(raw[2], hooks.local_heads, documents)
        if context.cache is None:
            return gated_delta_rule(q, k, v, log_decay, beta, documents)

        by_input = (rows.split(list(documents.lengths)) for rows in (q, k, v, log_decay, beta))
        results, states = zip(*map(chunked_delta_rule, *by_input), strict=True)
        context.cache.held[self] = last_inputs(raw, documents.lengths, self.shape.kernel), torch.stack(states)
        return torch.cat(results)

    def _decode_step(self, raw: tuple[Tensor, ...], log_decay: Tensor, beta: Tensor, cache: Cache) -> Tensor:
        """One more token of every document, by the recurrence itself."""
        conv_tail, states = cache.held[self]
        conv_tail, (q, k, v) = convolve_next((self.conv_q, self.conv_k, self.conv_v), conv_tail, raw)
        y, states = delta_rule_step(q, k, v, log_decay, beta, states)
        cache.held[self] = conv_tail, states
        return y.to(raw[0].dtype)
