"""Everything about a job that changes its speed and not its result."""

from dataclasses import dataclass
from typing import Any

from motley.models.assembly import Assembly
from motley.recipe import Recipe
from motley.recipe.ranks import format_ranks
from motley.recipe.schema import LLM, Recompute, key_of
from motley.schedule.plan import StepScheduler
from motley.schedule.topology import Grid, Topology

FROZEN_WAVE = 4  # microbatches


def usual_wave(recipe: Recipe, topology: Topology) -> int:
    """How many microbatches' media are encoded at once.

    A frozen encoder takes more: it keeps little, and on few items the host cannot launch its layers fast enough.
    """
    all_frozen = all(encoder.train == "frozen" for encoder in recipe.encoders.values())
    all_on_llm_ranks = not any(topology.has_own_ranks(name) for name in recipe.encoders)
    return max(topology.llm.pp, FROZEN_WAVE if all_frozen and all_on_llm_ranks else 1)


@dataclass(frozen=True)
class Setup:
    topology: Topology
    stages: tuple[range, ...]  # the layers of each
    recompute: dict[str, Recompute]  # by module
    prefetch: dict[str, int]  # by encoder
    micro_tokens: int
    wave: int
    offload: bool = False  # of the LLM

    @staticmethod
    def of(recipe: Recipe, topology: Topology, stages: tuple[range, ...]) -> "Setup":
        recompute = {name: module.recompute for name, module in recipe.modules().items()}
        prefetch = {name: encoder.prefetch for name, encoder in recipe.encoders.items()}
        wave = recipe.train.wave or usual_wave(recipe, topology)
        return Setup(topology, stages, recompute, prefetch, recipe.train.micro_tokens, wave, recipe.llm.offload)

    def scheduler(self, assembly: Assembly, training: bool = True, machines: tuple[int, ...] = ()) -> StepScheduler:
        learners = frozenset(part.module for part in assembly.parts().values() if part.trains and training)
        prefetchers = frozenset(name for name, depth in self.prefetch.items() if depth and training)
        parities = {name: tower.encoder.attention_parity for name, tower in assembly.towers.items()}
        inline = frozenset(name for name, tower in assembly.towers.items() if tower.encoder.is_inline)
        packing = assembly.packing(self.micro_tokens)
        return StepScheduler(self.topology, packing, self.wave, learners, prefetchers, parities, inline, machines)

    def settings(self) -> dict[str, Any]:
        """As keys of a recipe."""
        settings: dict[str, Any] = {}
        for name, grid in self.topology.grids().items():
            settings[f"{key_of(name)}.layout"] = self._layout(grid)
            settings[f"{key_of(name)}.recompute"] = self.recompute[name]
            if name != LLM:
                settings[f"{key_of(name)}.prefetch"] = self.prefetch[name]
        if self.offload:
            settings[f"{LLM}.offload"] = True
        waves = {"train.wave": self.wave} if self.topology.encoders else {}
        return settings | {"train.micro_tokens": self.micro_tokens, **waves}

    def _layout(self, grid: Grid) -> dict[str, Any]:
        layout: dict[str, Any] = {}
        if len(grid.ranks) < self.topology.world:
            layout["ranks"] = format_ranks(grid.ranks) if len(grid.ranks) > 1 else list(grid.ranks)
        layout["dp"] = grid.dp
        if grid.dp > 1:
            layout["replicate"] = grid.replicate
        layout |= {name: size for name in ("tp", "cp", "pp", "interleave", "ep") if (size := getattr(grid, name)) > 1}
        if not grid.splits_heads:
            layout["tp_plan"] = "mlp"
        if grid.pp > 1:
            layout["stages"] = [len(layers) for layers in self.stages]
        if grid.reshard != (grid.pp == 1):
            layout["reshard"] = grid.reshard
        if grid.shard_gradients != grid.reshard:
            layout["shard_gradients"] = grid.shard_gradients
        return layout
