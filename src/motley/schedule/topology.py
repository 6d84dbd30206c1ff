"""Which ranks hold which module, and where each stands in its module's grid."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from motley.errors import MotleyError, counted, divisors, either
from motley.recipe import Module, Recipe
from motley.recipe.ranks import format_ranks
from motley.recipe.schema import LLM, key_of


class MeshCoord(NamedTuple):
    """A rank's coordinates in a grid."""

    stage: int  # the first of them, if it has several
    replica: int
    cp: int
    tp: int


@dataclass(frozen=True)
class Grid:
    """One module's ranks, arranged as [pp, dp, cp, tp]: neighbours share a tensor."""

    ranks: tuple[int, ...]
    dp: int = 1
    replicate: int = 1
    tp: int = 1
    cp: int = 1
    pp: int = 1
    reshard: bool = True
    ep: int = 1  # carved from dp × cp × tp, innermost
    splits_heads: bool = True  # if not, tp splits only the MLPs and the vocabulary
    interleave: int = 1  # stages on each rank, dealt out in turn

    @property
    def stages(self) -> int:
        return self.pp * self.interleave

    @property
    def slices(self) -> int:
        """Into how many slices a replica cuts its rows."""
        return self.cp * self.tp

    @property
    def shards(self) -> int:
        """Over how many ranks FSDP spreads a weight."""
        return self.dp // self.replicate * self.cp

    @property
    def stage_size(self) -> int:
        return len(self.ranks) // self.pp

    @property
    def expert_copies(self) -> int:
        """How many whole copies of its experts a stage has."""
        return math.gcd(self.replicate, self.stage_size // self.ep)

    @property
    def expert_shards(self) -> int:
        return self.stage_size // self.ep // self.expert_copies

    def spreads_experts(self, experts: bool) -> bool:
        return experts and self.stage_size > 1

    def uses_fsdp(self, trains: bool, experts: bool) -> bool:
        """Plain replicas of a frozen module have nothing to gather or to sum."""
        return self.shards > 1 or (self.replicate > 1 and trains) or self.spreads_experts(experts)

    def array(self) -> np.ndarray:
        return np.array(self.ranks).reshape(self.pp, self.dp, self.cp, self.tp)

    def stage(self, stage: int) -> tuple[int, ...]:
        size, place = self.stage_size, stage % self.pp
        return self.ranks[place * size : (place + 1) * size]

    def stages_of(self, coord: MeshCoord) -> range:
        return range(coord.stage, self.stages, self.pp)

    def transfers_ahead(self, stage: int) -> int:
        """How many transfers after this stage may be under way. From the last ranks back to the first, they idle."""
        return self.pp if (stage + 1) % self.pp == 0 else 1

    def coord(self, rank: int) -> MeshCoord | None:
        if rank not in self.ranks:
            return None
        return MeshCoord(*map(int, np.unravel_index(self.ranks.index(rank), (self.pp, self.dp, self.cp, self.tp))))


@dataclass(frozen=True)
class Topology:
    world: int
    llm: Grid
    encoders: dict[str, Grid]

    def grids(self) -> dict[str, Grid]:
        return {**self.encoders, LLM: self.llm}

    def exchange_ranks(self, encoder: str) -> tuple[int, ...]:
        """Who takes part when an encoder's features go to the LLM."""
        return _union(self.encoders[encoder].ranks, self.llm.stage(0))

    def has_own_ranks(self, encoder: str) -> bool:
        everywhere = len(self.llm.ranks) == self.world
        return not everywhere and len(_union(self.encoders[encoder].ranks, self.llm.ranks)) > len(self.llm.ranks)


@lru_cache(maxsize=2**8)
def _union(ranks: tuple[int, ...], others: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted({*ranks, *others}))


def arrange(recipe: Recipe, world: int) -> Topology:
    """The recipe's layouts on `world` ranks, or an error that says what would work."""
    needed = 1 + max(max(module.layout.ranks or [0]) for module in recipe.modules().values())
    grids = {name: grid_of(name, module, world, needed) for name, module in recipe.modules().items()}
    if idle := set(range(world)).difference(*(grid.ranks for grid in grids.values())):
        fewer = f", or start the job with --nproc {needed}" if min(idle) >= needed else ""
        raise MotleyError(
            f"llm.layout.ranks: no module is on rank{'s' * (len(idle) > 1)} {format_ranks(idle)} of {world}; "
            f"widen this or an encoder's layout.ranks{fewer}"
        )
    return Topology(world, grids.pop(LLM), grids)


def grid_of(name: str, module: Module, world: int, needed: int = 0) -> Grid:
    """`needed` is the number of ranks that all modules' layouts name."""
    key, layout = f"{key_of(name)}.layout", module.layout
    if (ranks := layout.ranks or tuple(range(world)))[-1] >= world:
        raise MotleyError(
            f"{key}.ranks: names rank {ranks[-1]}, but the job has {counted(world, 'rank')}; "
            f"start it with --nproc {needed or ranks[-1] + 1}, or use ranks within 0-{world - 1}"
        )
    sizes = {axis: size for axis in ("tp", "cp", "pp") if (size := getattr(layout, axis)) > 1}
    per_replica = layout.tp * layout.cp * layout.pp
    product = " × ".join(f"{axis} {size}" for axis, size in sizes.items())
    where = f"{counted(len(ranks), 'rank')} ({format_ranks(ranks)})"
    if len(ranks) % per_replica:
        raise MotleyError(
            f"{key}.{next(iter(sizes))}: {product} does not divide the module's {where}; "
            f"make {' × '.join(sizes)} {either(divisors(len(ranks)))}, "
            f"or give the module a multiple of {per_replica} ranks (--nproc, {key}.ranks)"
        )
    dp = len(ranks) // per_replica
    if layout.dp not in (None, dp):
        raise MotleyError(
            f"{key}.dp: dp {layout.dp}{' × ' + product if product else ''} needs "
            f"{counted((layout.dp or dp) * per_replica, 'rank')}, but the module has {where}; "
            f"set dp to {dp}, leave it out, or change the ranks (--nproc, {key}.ranks)"
        )
    replicate = layout.replicate or (dp if name != LLM and module.train == "frozen" else 1)
    if dp % replicate:
        raise MotleyError(f"{key}.replicate: {replicate} does not divide dp {dp}; use {either(divisors(dp))}")
    reshard = layout.pp == 1 if layout.reshard is None else layout.reshard
    if (stage := len(ranks) // layout.pp) % layout.ep:
        raise MotleyError(f"{key}.ep: {layout.ep} does not divide dp × cp × tp, {stage}; use {either(divisors(stage))}")
    splits = (layout.tp, layout.cp, layout.pp, reshard, layout.ep, layout.tp_plan == "all", layout.interleave)
    return Grid(ranks, dp, replicate, *splits)


def share(total: int, parts: int, part: int) -> range:
    """The `part`-th of `parts` nearly equal runs of `total` things; the longer runs come first."""
    size, extra = divmod(total, parts)
    start = part * size + min(part, extra)
    return range(start, start + size + (part < extra))
