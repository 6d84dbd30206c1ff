"""Each rank's peak memory in a step: weights, optimizer state, gradients, activations and transient buffers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from motley.optim.dealing import BATCH_ELEMENTS
from motley.parallel.setup import Setup
from motley.planner.cost.costs import StageCost
from motley.planner.cost.loads import ONE, ROWS, TOKENS, Counts
from motley.planner.cost.passes import ModuleCost
from motley.planner.cost.terms import FP32
from motley.recipe.schema import LLM

WORKSPACE_BYTES = 2**27  # of cuBLAS and the like
PIPELINE_BUFFERS = 4  # activations and gradients, each coming in and going out
MUON_COPIES = 7  # of a batch of square matrices: the iterates, their Gram matrices, and the last batch's result
FALLBACK_LOGIT_BYTES = 14  # for each logit of a model that runs through transformers, with its fp32 copies


@dataclass(frozen=True)
class PeakCounts:
    """The fullest that a run's steps get."""

    microbatches: int
    full_pack: Counts
    longest_pack: Counts  # a full pack, or the longest sample if that is longer
    waves: dict[str, Counts]  # by encoder, on one of its replicas


class MemoryUse(NamedTuple):
    """The bytes of one module on one rank."""

    persistent: float  # held while another module on the rank is at work too
    transient: float  # only while this one is at work


def peak_memory(setup: Setup, modules: Mapping[str, ModuleCost], peak: PeakCounts) -> np.ndarray:
    """[ranks], in bytes."""
    topology = setup.topology
    model = modules[LLM].model
    persistent = np.full(topology.world, float(WORKSPACE_BYTES))
    transient = np.zeros(topology.world)

    def add(ranks: tuple[int, ...], use: MemoryUse) -> None:
        index = as_index(ranks)
        persistent[index] += use.persistent
        transient[index] = np.maximum(transient[index], use.transient)

    for pp_rank in range(topology.llm.pp):
        add(topology.llm.stage(pp_rank), _llm_memory(modules[LLM], pp_rank, peak))
    first_stage = topology.llm.stage(0)
    for name, grid in topology.encoders.items():
        in_flight = _waves_in_flight(setup, name, peak.microbatches) if model.anatomy.towers[name].learns else 1
        add(grid.ranks, _encoder_memory(name, modules[name], peak.waves[name], in_flight, setup.prefetch[name]))
        rows_received = peak.waves[name] @ ROWS * grid.dp / len(first_stage)  # by each rank, in a wave
        features = (in_flight + 1) * rows_received * model.anatomy.llm.width * model.device.itemsize
        add(first_stage, MemoryUse(persistent=features, transient=0))
    return persistent + transient


def as_index(ranks: tuple[int, ...]) -> slice | np.ndarray:
    """Ascending ranks as an index into an array. A slice, where they allow one, is far quicker on large jobs."""
    contiguous = ranks[-1] - ranks[0] == len(ranks) - 1
    return slice(ranks[0], ranks[-1] + 1) if contiguous else np.array(ranks)


def _gradient_bytes(module: ModuleCost, stages: list[StageCost], passes_done: int, passes: int) -> float:
    """The gradients' size after so many of the step's backward passes."""
    trained = sum(stage.total.trained for stage in stages)
    if passes_done == 0:
        return 0.0
    if module.settings.fsdp and passes_done < passes:
        return FP32 * sum(stage.total.summed_gradients for stage in stages)
    if module.settings.fsdp:  # the last to be reduced are whole still
        return FP32 * (trained + stages[0].outer.cost.summed_gradients - stages[0].outer.tail.summed_gradients)
    if passes_done > 1:
        return FP32 * trained
    # The first pass's gradients stay in the compute dtype, but for those that a matmul accumulates in fp32.
    size = trained * module.model.device.itemsize
    if passes > 1:
        size += 2 * sum(stage.total.fused_accumulation for stage in stages)
    return size


def _weight_memory(module: ModuleCost, stages: list[StageCost]) -> MemoryUse:
    """Weights and optimizer state; and with FSDP, what it has gathered and the buffers of its collectives."""
    state = sum(stage.total.state for stage in stages)
    if module.reshards:
        gathered = sum(stage.outer.cost.unsharded_weights for stage in stages)
    else:
        gathered = sum(stage.total.unsharded_weights for stage in stages)

    def fsdp_buffers(stage: StageCost) -> float:
        """A layer's weights and gradients; the next one's weights on their way in, and the last one's gradients out."""
        weights = stage.largest_layer.unsharded_weights if module.reshards else 0
        return 2 * (weights + FP32 * stage.largest_layer.reduced_gradients)

    return MemoryUse(persistent=state + gathered, transient=max(map(fsdp_buffers, stages)))


def _muon_bytes(module: ModuleCost, stages: list[StageCost]) -> float:
    """What Muon takes while it orthogonalises a batch of matrices."""
    batch = min(sum(stage.total.muon for stage in stages), BATCH_ELEMENTS)
    return MUON_COPIES * module.model.device.itemsize * batch


def _activation_bytes(module: ModuleCost, pp_rank: int, peak: PeakCounts) -> float:
    """The activations of all microbatches that 1F1B has in flight on a rank, of which one is the longest."""
    grid = module.grid
    stages = module.stages_on(pp_rank)
    in_flight = min(peak.microbatches * grid.interleave, grid.stages - pp_rank)
    # A rank's virtual stages take turns at groups of `pp` microbatches, so the earlier ones fill first.
    group = min(peak.microbatches, grid.pp)
    saved = np.zeros_like(ONE)
    for chunk, stage in enumerate(stages):
        microbatches = min(group, max(in_flight - chunk * group, 0))
        saved = saved + stage.total.activations * microbatches

    beyond_a_full_pack = peak.longest_pack - peak.full_pack
    size = saved @ peak.full_pack + max(stage.total.activations @ beyond_a_full_pack for stage in stages)
    if grid.pp > 1:
        size += PIPELINE_BUFFERS * module.model.row_bytes * (peak.longest_pack @ TOKENS) / grid.slices
    return size


def _llm_memory(module: ModuleCost, pp_rank: int, peak: PeakCounts) -> MemoryUse:
    """The peak is in the last microbatch (its loss, its last layer's backward pass, its end), or in Muon's update."""
    llm = module.model.anatomy.llm
    itemsize = module.model.device.itemsize
    stages = module.stages_on(pp_rank)
    last = stages[-1].outer

    logits = peak.longest_pack @ ROWS / module.grid.cp * last.vocabulary
    logits /= max(math.ceil(logits / module.model.logits_per_chunk), 1)  # one chunk of them
    head = last.head_transient @ peak.longest_pack
    loss = head + logits * (itemsize if llm.is_native else FALLBACK_LOGIT_BYTES)
    if peak.microbatches == 1 and llm.spec.train == "full":  # the fused loss makes this gradient before any other
        head_gradient = (FP32 if module.settings.fsdp else itemsize) * last.vocabulary * llm.width
        loss += head_gradient
        head += head_gradient

    layer = max((stage.layer_transients @ peak.longest_pack).max() for stage in stages)
    one_microbatch = min(stage.total.activations @ peak.longest_pack for stage in stages)
    gradients_before = _gradient_bytes(module, stages, peak.microbatches - 1, peak.microbatches)
    gradients_after = _gradient_bytes(module, stages, peak.microbatches, peak.microbatches)

    in_the_loss = one_microbatch + loss
    in_the_last_layer = one_microbatch + layer
    if stages[0] is stages[-1]:
        in_the_last_layer += head
    at_the_end = gradients_after - gradients_before + max(layer, stages[0].outer.embedding_gradient)
    in_the_update = gradients_after - gradients_before + _muon_bytes(module, stages)

    weights = _weight_memory(module, stages)
    return MemoryUse(
        persistent=weights.persistent + gradients_before + _activation_bytes(module, pp_rank, peak) - one_microbatch,
        transient=max(in_the_loss, weights.transient + max(in_the_last_layer, at_the_end), in_the_update),
    )


def _waves_in_flight(setup: Setup, encoder: str, microbatches: int) -> int:
    """The most waves that an encoder has encoded without having their gradients back."""
    grid = setup.topology.llm
    microbatches_behind = min(grid.interleave, 2) * grid.pp - 1
    waves = -(-microbatches_behind // setup.wave) + 1
    if setup.topology.has_own_ranks(encoder):  # it works a wave ahead
        waves += 1
    return min(waves, -(-microbatches // setup.wave))


def _encoder_memory(name: str, module: ModuleCost, wave: Counts, in_flight: int, prefetch: int) -> MemoryUse:
    (stage,) = module.stages
    tower = module.model.anatomy.towers[name]
    projector = module.model.projector(name, module.grid.tp)

    saved = projector.activations
    if tower.body.spec.trains:
        saved = saved + stage.total.activations
    features = module.model.device.itemsize * tower.tower.encoder.width * (wave @ TOKENS)
    activations = in_flight * saved @ wave + prefetch * features

    weights = _weight_memory(module, [stage])
    gradients = _gradient_bytes(module, [stage], passes_done=2, passes=3)
    return MemoryUse(
        persistent=weights.persistent + projector.state + gradients + activations,
        transient=max(weights.transient + (stage.layer_transients @ wave).max(), _muon_bytes(module, [stage])),
    )
