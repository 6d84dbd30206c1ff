"""Which ranks hold which module, and each rank's coordinates in its module's grid.

A *stage* is a run of layers. With interleaving there are `pp × interleave` virtual stages, and stage `s` is on pipeline
rank `s % pp`.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from motley.errors import MotleyError, counted, divisors, either
from motley.recipe import Layout, Module, Recipe
from motley.recipe.ranks import format_ranks
from motley.recipe.schema import LLM, key_of


class MeshCoord(NamedTuple):
    """A rank's coordinates in a grid."""

    pp: int  # its pipeline rank, which holds stage `pp` and, with interleaving, later ones
    replica: int  # its data-parallel rank
    cp: int
    tp: int


@dataclass(frozen=True)
class Grid:
    """One module's ranks, arranged as [pp, dp, cp, tp], so that a tensor-parallel group is a run of neighbours."""

    ranks: tuple[int, ...]
    dp: int = 1
    replicate: int = 1  # the factor of dp that holds copies of the weights, as in HSDP; the rest shards them
    tp: int = 1
    cp: int = 1
    pp: int = 1
    reshard: bool = True  # FSDP frees a layer's gathered weights after each pass
    shard_gradients: bool = True  # and reduces its gradients in each backward pass, not only in the step's last
    ep: int = 1  # carved from dp × cp × tp, innermost
    splits_heads: bool = True  # if not, tp splits only the MLPs and the vocabulary
    interleave: int = 1  # virtual stages on each pipeline rank

    @property
    def stages(self) -> int:
        """The number of virtual stages."""
        return self.pp * self.interleave

    @property
    def slices(self) -> int:
        """Into how many slices context and sequence parallelism cut a replica's pack."""
        return self.cp * self.tp

    @property
    def shards(self) -> int:
        """Over how many ranks FSDP shards a weight."""
        return self.dp // self.replicate * self.cp

    @property
    def stage_size(self) -> int:
        """How many ranks hold each stage: dp × cp × tp."""
        return len(self.ranks) // self.pp

    @property
    def expert_copies(self) -> int:
        """How many whole copies of its experts a stage has."""
        return math.gcd(self.replicate, self.stage_size // self.ep)

    @property
    def expert_shards(self) -> int:
        """Over how many ranks FSDP shards an expert's weight."""
        return self.stage_size // self.ep // self.expert_copies

    def spreads_experts(self, experts: bool) -> bool:
        """Whether the module has `experts`, and several ranks that hold each stage's."""
        return experts and self.stage_size > 1

    def uses_fsdp(self, trains: bool, experts: bool) -> bool:
        """Whether FSDP wraps the module. Plain replicas of a frozen one have nothing to gather or to reduce."""
        return self.shards > 1 or (self.replicate > 1 and trains) or self.spreads_experts(experts)

    def array(self) -> np.ndarray:
        """The ranks, as [pp, dp, cp, tp]."""
        return np.array(self.ranks).reshape(self.pp, self.dp, self.cp, self.tp)

    def stage(self, stage: int) -> tuple[int, ...]:
        """The ranks that hold a virtual stage."""
        first = stage % self.pp * self.stage_size
        return self.ranks[first : first + self.stage_size]

    def stages_of(self, coord: MeshCoord) -> range:
        """The virtual stages that a rank holds."""
        return range(coord.pp, self.stages, self.pp)

    def transfers_ahead(self, stage: int) -> int:
        """How many transfers between this stage and the next may be in flight at once.

        Where an interleaved pipeline wraps round from its last rank to its first, a whole group of `pp` microbatches
        arrives before its turn.
        """
        wraps_round = (stage + 1) % self.pp == 0
        return self.pp if wraps_round else 1

    def coord(self, rank: int) -> MeshCoord | None:
        """A rank's coordinates, or None if it does not hold this module."""
        if rank not in self.ranks:
            return None
        indices = np.unravel_index(self.ranks.index(rank), (self.pp, self.dp, self.cp, self.tp))
        return MeshCoord._make(map(int, indices))


@dataclass(frozen=True)
class Topology:
    """The grids of all modules, on a job of `world` ranks."""

    world: int
    llm: Grid
    encoders: dict[str, Grid]

    def grids(self) -> dict[str, Grid]:
        return {**self.encoders, LLM: self.llm}

    def exchange_ranks(self, encoder: str) -> tuple[int, ...]:
        """The ranks that take part when an encoder's features go to the LLM, in ascending order."""
        return _union(self.encoders[encoder].ranks, self.llm.stage(0))

    def has_own_ranks(self, encoder: str) -> bool:
        """Whether any of an encoder's ranks is outside the LLM's."""
        if len(self.llm.ranks) == self.world:
            return False
        return len(_union(self.encoders[encoder].ranks, self.llm.ranks)) > len(self.llm.ranks)


@lru_cache(maxsize=2**8)
def _union(ranks: tuple[int, ...], others: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted({*ranks, *others}))


def arrange(recipe: Recipe, world: int) -> Topology:
    """The recipe's layouts on `world` ranks, or an error that says what would work."""
    modules = recipe.modules()
    needed = 1 + max(max(module.layout.ranks or [0]) for module in modules.values())
    grids = {name: grid_of(name, module, world, needed) for name, module in modules.items()}

    idle = set(range(world))
    for grid in grids.values():
        idle.difference_update(grid.ranks)
    if idle:
        noun = "rank" if len(idle) == 1 else "ranks"
        or_fewer = f", or start the job with --nproc {needed}" if min(idle) >= needed else ""
        raise MotleyError(
            f"llm.layout.ranks: no module is on {noun} {format_ranks(idle)} of {world}; "
            f"widen this or an encoder's layout.ranks{or_fewer}"
        )
    llm = grids.pop(LLM)
    return Topology(world, llm, encoders=grids)


def grid_of(name: str, module: Module, world: int, needed: int = 0) -> Grid:
    """One module's grid, with its defaults filled in. `needed` is the number of ranks that all the layouts name."""
    key = f"{key_of(name)}.layout"
    layout = module.layout
    ranks = layout.ranks or tuple(range(world))
    if ranks[-1] >= world:
        raise MotleyError(
            f"{key}.ranks: names rank {ranks[-1]}, but the job has {counted(world, 'rank')}; "
            f"start it with --nproc {needed or ranks[-1] + 1}, or use ranks within 0-{world - 1}"
        )
    dp = _data_parallel_size(key, layout, ranks)

    frozen_encoder = name != LLM and module.train == "frozen"
    replicate = layout.replicate or (dp if frozen_encoder else 1)
    if dp % replicate:
        raise MotleyError(f"{key}.replicate: {replicate} does not divide dp {dp}; use {either(divisors(dp))}")

    stage_size = len(ranks) // layout.pp
    if stage_size % layout.ep:
        raise MotleyError(
            f"{key}.ep: {layout.ep} does not divide dp × cp × tp, {stage_size}; use {either(divisors(stage_size))}"
        )
    reshard = layout.pp == 1 if layout.reshard is None else layout.reshard
    return Grid(
        ranks,
        dp=dp,
        replicate=replicate,
        tp=layout.tp,
        cp=layout.cp,
        pp=layout.pp,
        reshard=reshard,
        shard_gradients=reshard if layout.shard_gradients is None else layout.shard_gradients,
        ep=layout.ep,
        splits_heads=layout.tp_plan == "all",
        interleave=layout.interleave,
    )


def _data_parallel_size(key: str, layout: Layout, ranks: tuple[int, ...]) -> int:
    """What tp, cp and pp leave of the ranks. It must agree with `layout.dp`, if that is set."""
    sizes = {"tp": layout.tp, "cp": layout.cp, "pp": layout.pp}
    ranks_per_replica = math.prod(sizes.values())
    split_axes = [axis for axis, size in sizes.items() if size > 1]
    factors = [f"{axis} {sizes[axis]}" for axis in split_axes]
    ranks_in_words = f"{counted(len(ranks), 'rank')} ({format_ranks(ranks)})"
    if len(ranks) % ranks_per_replica:
        raise MotleyError(
            f"{key}.{split_axes[0]}: {' × '.join(factors)} does not divide the module's {ranks_in_words}; "
            f"make {' × '.join(split_axes)} {either(divisors(len(ranks)))}, "
            f"or give the module a multiple of {ranks_per_replica} ranks (--nproc, {key}.ranks)"
        )
    dp = len(ranks) // ranks_per_replica
    if layout.dp is not None and layout.dp != dp:
        product = " × ".join([f"dp {layout.dp}", *factors])
        raise MotleyError(
            f"{key}.dp: {product} needs {counted(layout.dp * ranks_per_replica, 'rank')}, "
            f"but the module has {ranks_in_words}; "
            f"set dp to {dp}, leave it out, or change the ranks (--nproc, {key}.ranks)"
        )
    return dp


def share(total: int, parts: int, part: int) -> range:
    """The `part`-th of `parts` nearly equal runs of `total` things. The longer runs come first."""
    size, longer_runs = divmod(total, parts)
    start = part * size + min(part, longer_runs)
    if part < longer_runs:
        size += 1
    return range(start, start + size)
