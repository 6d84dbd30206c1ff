"""Which ranks hold which module, and where each stands in its module's grid."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from motley.errors import MotleyError, counted, divisors, either
from motley.recipe import Layout, Recipe
from motley.recipe.ranks import format_ranks
from motley.recipe.schema import LLM, key_of


class Seat(NamedTuple):
    """A rank's coordinates in a grid."""

    stage: int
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

    @property
    def slices(self) -> int:
        """Into how many slices a replica cuts its rows."""
        return self.cp * self.tp

    @property
    def shards(self) -> int:
        """Over how many ranks FSDP spreads a weight."""
        return self.dp // self.replicate * self.cp

    def array(self) -> np.ndarray:
        return np.array(self.ranks).reshape(self.pp, self.dp, self.cp, self.tp)

    def stage(self, stage: int) -> tuple[int, ...]:
        size = len(self.ranks) // self.pp
        return self.ranks[stage * size : (stage + 1) * size]

    def seat(self, rank: int) -> Seat | None:
        if rank not in self.ranks:
            return None
        return Seat(*map(int, np.unravel_index(self.ranks.index(rank), (self.pp, self.dp, self.cp, self.tp))))


@dataclass(frozen=True)
class Topology:
    world: int
    llm: Grid
    encoders: dict[str, Grid]

    def grids(self) -> dict[str, Grid]:
        return {**self.encoders, LLM: self.llm}

    def exchange_ranks(self, encoder: str) -> tuple[int, ...]:
        """Who takes part when an encoder's features go to the LLM."""
        return tuple(sorted({*self.encoders[encoder].ranks, *self.llm.stage(0)}))

    def has_own_ranks(self, encoder: str) -> bool:
        return not set(self.encoders[encoder].ranks) <= set(self.llm.ranks)


def arrange(recipe: Recipe, world: int) -> Topology:
    """The recipe's layouts on `world` ranks, or an error that says what would work."""
    needed = 1 + max(max(module.layout.ranks or [0]) for module in recipe.modules().values())
    grids = {}
    for name, module in recipe.modules().items():
        key, ranks = f"{key_of(name)}.layout", module.layout.ranks or tuple(range(world))
        if ranks[-1] >= world:
            raise MotleyError(
                f"{key}.ranks: names rank {ranks[-1]}, but the job has {counted(world, 'rank')}; "
                f"start it with --nproc {needed}, or use ranks within 0-{world - 1}"
            )
        grids[name] = _grid(key, module.layout, ranks, plain_replicas=name != LLM and module.train == "frozen")
    if idle := set(range(world)).difference(*(grid.ranks for grid in grids.values())):
        fewer = f", or start the job with --nproc {needed}" if min(idle) >= needed else ""
        raise MotleyError(
            f"llm.layout.ranks: no module is on rank{'s' * (len(idle) > 1)} {format_ranks(idle)} of {world}; "
            f"widen this or an encoder's layout.ranks{fewer}"
        )
    return Topology(world, grids.pop(LLM), grids)


def _grid(key: str, layout: Layout, ranks: tuple[int, ...], plain_replicas: bool) -> Grid:
    sizes = {name: size for name in ("tp", "cp", "pp") if (size := getattr(layout, name)) > 1}
    per_replica = layout.tp * layout.cp * layout.pp
    product = " × ".join(f"{name} {size}" for name, size in sizes.items())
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
    replicate = layout.replicate or (dp if plain_replicas else 1)
    if dp % replicate:
        raise MotleyError(f"{key}.replicate: {replicate} does not divide dp {dp}; use {either(divisors(dp))}")
    reshard = layout.pp == 1 if layout.reshard is None else layout.reshard
    if (stage := len(ranks) // layout.pp) % layout.ep:
        raise MotleyError(f"{key}.ep: {layout.ep} does not divide dp × cp × tp, {stage}; use {either(divisors(stage))}")
    return Grid(ranks, dp, replicate, layout.tp, layout.cp, layout.pp, reshard, layout.ep, layout.tp_plan == "all")


def share(total: int, parts: int, part: int) -> range:
    """The `part`-th of `parts` nearly equal runs of `total` things; the longer runs come first."""
    size, extra = divmod(total, parts)
    start = part * size + min(part, extra)
    return range(start, start + size + (part < extra))


def split_layers(layers: int, layout: Layout) -> tuple[range, ...]:
    """The layers of each pipeline stage. Left to itself it spares the last stages, as one of them has the head."""
    if layout.stages is None:
        if layout.pp > layers:
            raise MotleyError(f"llm.layout.pp: {layout.pp} stages, but the model has {layers} layers; use at most that")
        return tuple(share(layers, layout.pp, stage) for stage in range(layout.pp))
    if len(layout.stages) != layout.pp or sum(layout.stages) != layers:
        even = [len(share(layers, layout.pp, stage)) for stage in range(layout.pp)]
        raise MotleyError(
            f"llm.layout.stages: {list(layout.stages)} must be one layer count for each of pp {layout.pp} stages "
            f"and sum to the model's {layers} layers, as {even} does"
        )
    ends = np.cumsum(layout.stages).tolist()
    return tuple(range(end - size, end) for end, size in zip(ends, layout.stages, strict=True))
