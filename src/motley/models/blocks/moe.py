"""A mixture of experts that drops no token. It works on whichever rows a rank holds, so it gathers none."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from motley.kernels.mlp import gated
from motley.kernels.moe import combine, dispatch, grouped_linear, sort_by_expert
from motley.kernels.moe.adapters import AdaptedExpertMlps, ExpertAdapter
from motley.kernels.moe.experts import ExpertMlps, expert_mlps
from motley.models.blocks.common import Context, RmsNorm
from motley.models.blocks.mlp import FeedForward, MlpShape, activation_named
from motley.models.blocks.router import Router, RouterShape
from motley.models.blocks.shape import BlockShape, Footprint
from motley.models.blocks.splits import ExpertSplit
from motley.models.blueprint import Role
from motley.models.linear import FusedGradients, Linear, adapter_names, meta_parameter
from motley.models.parallel_hooks import ParallelHooks

ROUTING_VALUES = 40  # that scoring, choosing and sorting move, for each token and expert


@dataclass(frozen=True)
class MoeShape(BlockShape):
    router: RouterShape
    expert: MlpShape
    shared: MlpShape | None = None
    latent: int | None = None  # a narrower width that the routed experts work in
    latent_bias: bool = False
    shared_gate: bool = False  # a sigmoid of each token multiplies the shared expert's result

    name = "moe"
    efficiency = 0.45
    generates = True  # only its balance loss spans tokens

    def build(self, width: int, eps: float) -> "Moe":
        return Moe(self, width, eps)

    def work(self, width: int) -> int:
        return self.router.top_k * self.expert_work(width) + self.dense_work(width)

    def split(self) -> ExpertSplit:
        return ExpertSplit(experts="experts", router="router", top_k=self.router.top_k, routed_width=self.latent)

    def experts(self) -> int:
        return self.router.experts

    def dense_work(self, width: int) -> int:
        latent_projections = 2 * width * (self.latent or 0)
        shared_expert = self.shared.work(width) if self.shared else 0
        return latent_projections + shared_expert

    def routed_expert(self) -> MlpShape:
        return self.expert

    def expert_work(self, width: int) -> int:
        return self.expert.work(self.latent or width)

    def footprint(self, width: int, trains: bool) -> Footprint:
        row = self.latent or width
        expert = self.expert.footprint(row, trains)
        each_choice = Footprint(
            forward=2 * row + expert.forward,
            backward=4 * row + expert.backward,
            saved=(2 if trains else 1) * row + expert.saved,
            transient=2 * row,
        )
        fields = zip(each_choice, self.footprint_around_experts(width, trains), strict=True)
        return Footprint(*(self.router.top_k * choice + once for choice, once in fields))

    def footprint_around_experts(self, width: int, trains: bool) -> Footprint:
        shared = self.shared.footprint(width, trains) if self.shared else Footprint(0, 0, 0, 0)
        scores = ROUTING_VALUES * self.router.experts
        return shared._replace(forward=shared.forward + width + scores, backward=shared.backward + 4 * width + scores)


class Experts(FusedGradients):
    """Each weight is all experts' stacked by rows, which FSDP can cut evenly however few the experts are."""

    parameter_roles = (
        *((name, Role.EXPERT) for name in ("gate", "up", "down")),
        *((adapter, Role.EXPERT_ADAPTER) for name in ("gate", "up", "down") for adapter in adapter_names(name)),
    )

    def __init__(self, shape: MlpShape, count: int, width: int) -> None:
        super().__init__()
        self.count = count  # on all ranks together
        self.weight_names = ("gate", "up", "down") if shape.gated else ("up", "down")
        self.gate = meta_parameter(count * shape.inner, width) if shape.gated else None
        self.up = meta_parameter(count * shape.inner, width)
        self.down = meta_parameter(count * width, shape.inner)
        self.activation = activation_named(shape.activation)
        self.is_silu = shape.activation == "silu"
        self.await_weights: Callable[[], None] = lambda: None  # under `ep`, FSDP leaves it to the exchange to call this
        self.has_adapters = False
        self.lora_scale = 0.0

    def add_adapters(self, rank: int, scale: float) -> None:
        """One for each expert on each of its weights, which must stay frozen."""
        self.has_adapters = True
        self.lora_scale = scale
        for name in self.weight_names:
            stacked_outputs, inputs = getattr(self, name).shape
            name_a, name_b = adapter_names(name)
            self.register_parameter(name_a, meta_parameter(self.count * rank, inputs))
            self.register_parameter(name_b, meta_parameter(stacked_outputs, rank))

    def adapter(self, name: str) -> ExpertAdapter:
        """On the weight of this name."""
        name_a, name_b = adapter_names(name)
        return ExpertAdapter(getattr(self, name_a), getattr(self, name_b), self.lora_scale)

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """`rows` are sorted by expert, and each expert has `counts` of them."""
        is_fusable = self.is_silu and not self.has_adapters
        if self.gate is not None and is_fusable and gated.fits(rows, self.gate, self.up, self.down):
            ends = counts.cumsum(0, dtype=torch.int32)
            return gated.gated_feed_forward(rows, self.gate, self.up, self.down, ends, self.anchor)
        up = self._linear("up", rows, counts)
        if self.gate is None:
            activated = self.activation(up)
        else:
            activated = self.activation(self._linear("gate", rows, counts)) * up
        return self._linear("down", activated, counts)

    def _linear(self, name: str, rows: Tensor, counts: Tensor) -> Tensor:
        outputs = grouped_linear(rows, getattr(self, name), counts, self.anchor)
        if self.has_adapters:
            outputs = outputs + self.adapter(name).outputs(rows, counts)
        return outputs

    def mlps(self) -> ExpertMlps:
        if not self.has_adapters:
            return expert_mlps(self.gate, self.up, self.down, self.activation, self.is_silu, self.await_weights)
        adapters = {getattr(self, name): self.adapter(name) for name in self.weight_names}
        *projections, down = adapters
        return AdaptedExpertMlps(tuple(projections), down, self.activation, self.await_weights, adapters)


class Moe(nn.Module):
    def __init__(self, shape: MoeShape, width: int, eps: float) -> None:
        super().__init__()
        self.expert_count = shape.router.experts
        self.hooks = ParallelHooks()
        self.norm = RmsNorm(width, eps)
        self.router = Router(shape.router, width)
        self.experts = Experts(shape.expert, shape.router.experts, shape.latent or width)
        self.shared = FeedForward(shape.shared, width) if shape.shared else None
        self.shared_gate = meta_parameter(1, width) if shape.shared_gate else None
        self.narrow = Linear.sized(width, shape.latent, shape.latent_bias) if shape.latent else nn.Identity()
        self.widen = Linear.sized(shape.latent, width, shape.latent_bias) if shape.latent else nn.Identity()

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        if self.hooks.exchanges_rows:
            return self._across_ranks(hidden, context)
        hidden, normed = self.norm.with_residual(hidden)
        choices, weights, load = self.router(normed, context)

        flat_choices = choices.flatten()
        order, inverse = sort_by_expert(flat_choices, self.expert_count)
        inverse = inverse.view(choices.shape)
        experts = torch.arange(self.expert_count + 1, device=hidden.device)
        counts = torch.searchsorted(flat_choices[order], experts).diff()

        rows = dispatch(self.narrow(normed), order, inverse)
        outputs = self.experts(rows, counts)
        mixed = self.widen(combine(outputs, weights, order, inverse))
        if self.shared is not None:
            mixed = mixed + self.run_shared(normed, context)
        return hidden + mixed, load

    def _across_ranks(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        """The shared expert runs while the routed experts' last results are on their way."""
        normed, choices, weights, load = self.route(hidden, context)
        routed = self.hooks.start_experts(self.experts.mlps(), self.narrow(normed), choices, weights, context.recompute)
        if self.shared is not None:
            hidden = hidden + self.run_shared(normed, context)
        return hidden + self.widen(routed()), load

    def route(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        normed = self.norm(hidden)
        return normed, *self.router(normed, context)

    def run_shared(self, normed: Tensor, context: Context) -> Tensor:
        assert self.shared is not None
        result = self.shared.transform(normed, context)
        return result if self.shared_gate is None else result * F.linear(normed, self.shared_gate).sigmoid()

    def around_exchange(self) -> list[tuple[nn.Module, str]]:
        """The methods that are compiled and recomputed, where rows travel to their experts."""
        return [(self, "route")] if self.shared is None else [(self, "route"), (self, "run_shared")]
