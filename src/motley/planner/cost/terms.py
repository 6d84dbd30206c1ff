"""The terms that a cost is made of, and the settings that they depend on."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from motley.kernels import nf4
from motley.planner.cost.links import SILENCE, Traffic
from motley.planner.cost.loads import NOTHING, Form
from motley.recipe.schema import Recompute
from motley.schedule.topology import Grid

FP32 = 4  # bytes
NF4 = nf4.BLOCK_BYTES / nf4.BLOCK


def optimizer_bytes(trained: float, muon: float) -> float:
    """Of so many trained weights, `muon` of them Muon's: master values, with its momentum or AdamW's two moments."""
    return 2 * FP32 * muon + 3 * FP32 * (trained - muon)


class Cost(NamedTuple):
    """The cost of some layers on one rank. Every field adds up over layers."""

    # Seconds:
    forward: Form = NOTHING  # on the device
    backward: Form = NOTHING
    launch: float = 0.0  # on the host, to launch a forward pass's kernels
    accumulation: float = 0.0  # to add a microbatch's gradients to the earlier ones'
    rounding: float = 0.0  # to round FSDP's shards before it gathers them
    # Collectives that a pass waits for:
    forward_traffic: Traffic = SILENCE
    backward_traffic: Traffic = SILENCE
    # Collectives that run beside a part of their own block, and the seconds of that part:
    forward_overlapped: Traffic = SILENCE
    backward_overlapped: Traffic = SILENCE
    forward_cover: Form = NOTHING
    backward_cover: Form = NOTHING
    # FSDP's collectives, which run beside other layers:
    fsdp_gather: Traffic = SILENCE
    fsdp_reduce: Traffic = SILENCE  # in every backward pass
    fsdp_last_reduce: Traffic = SILENCE  # in the step's last one alone
    # Collectives after the step's last backward pass:
    finish_traffic: Traffic = SILENCE
    # Bytes:
    activations: Form = NOTHING  # saved from a forward pass until its backward pass
    state: float = 0.0  # of weights and optimizer state
    unsharded_weights: float = 0.0  # once FSDP has gathered them
    # Numbers of weights:
    trained: float = 0.0  # that this rank updates
    muon: float = 0.0  # of those, the ones that Muon updates
    fused_accumulation: float = 0.0  # and the ones whose matmuls add straight to their fp32 gradients
    summed_gradients: float = 0.0  # under FSDP, that have an fp32 gradient between two backward passes
    reduced_gradients: float = 0.0  # and that have a whole one only until the reduce-scatter behind their layer

    def plus(self, other: "Cost", times: int = 1) -> "Cost":
        fields: Iterable[tuple[Any, Any]] = zip(self, other, strict=True)
        return Cost._make(value + times * added for value, added in fields)


class LayerSettings(NamedTuple):
    """As much of a module's setup as a layer's cost depends on."""

    grid: Grid  # one copy of one stage, without its ranks
    fsdp: bool
    expert_shards: int
    recompute: Recompute
    offload: bool = False


class LayerCost(NamedTuple):
    cost: Cost
    transient: Form  # bytes that it needs only while the backward pass is in it
