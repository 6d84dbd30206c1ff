"""The setups that a search may try. A choice gives each knob a value; its family is the knobs that shape the grid."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from motley.errors import MotleyError, divisors
from motley.kernels.fp8 import MULTIPLE
from motley.models.encoders.layered import LayeredBlueprint
from motley.models.llm.decoder import takes_fp8
from motley.parallel.sharding import check_layouts, check_llm
from motley.planner.cost.loads import TOKENS
from motley.planner.cost.prediction import Predictor
from motley.planner.flops import layer_costs, tower_flops
from motley.planner.setup import Setup
from motley.recipe.schema import LLM, key_of
from motley.schedule.stages import balanced_stages, split_layers
from motley.schedule.topology import Grid, Topology, arrange, grid_of

Choice = dict[str, Any]
SHARED, DISJOINT, SINGLE = PLACEMENTS = ("shared", "disjoint", "single")  # single: encoders on the first stage's grid
PACK_SIZES = tuple(size << shift for shift in range(8, 18) for size in (2, 3))
SPARE_SHARES = tuple(2 ** (-steps / 4) for steps in range(3, 29))  # of the ranks, for encoders on their own
MOST = {"tp": 16, "cp": 32, "pp": 32}


class Space:
    def __init__(self, predictor: Predictor, world: int, open_keys: Collection[str]) -> None:
        """What is not among `open_keys` stays as the recipe has it."""
        self.anatomy, self.world, self.open_keys = predictor.anatomy, world, open_keys
        self.predictor, self.recipe = predictor, predictor.anatomy.assembly.recipe
        modules = self.recipe.modules().items()
        self.fixed = {name: grid_of(name, own, world) for name, own in modules if not self._open(name, "layout")}
        self._check_fixed()
        self.free_encoders = [name for name in self.anatomy.towers if name not in self.fixed]
        self.everyone = tuple(range(world))
        self.pool = tuple(sorted(set(self.everyone).difference(*(grid.ranks for grid in self.fixed.values()))))
        self._slice = cache(lambda start, stop: self.pool[start:stop])

        first = predictor.workload.steps[0]
        self.costs = layer_costs(self.anatomy.llm, first.tokens, first.supervised)
        seeing = sum(predictor.seen[name] @ tower_flops(tower) for name, tower in self.anatomy.towers.items())
        self.encoding = seeing / (predictor.step @ TOKENS)  # in the unit of the layers' costs

    def _check_fixed(self) -> None:
        if len(self.fixed) == len(self.recipe.modules()):
            arrange(self.recipe, self.world)
        grids = dict.fromkeys(self.recipe.modules(), Grid((0,))) | self.fixed
        check_layouts(self.anatomy.assembly, Topology(self.world, grids.pop(LLM), grids))

    def _open(self, module: str, setting: str) -> bool:
        return f"{key_of(module)}.{setting}" in self.open_keys

    def families(self, placements: Collection[str] = PLACEMENTS) -> Iterator[Choice]:
        apart = len(self.pool) > 0 and (len(self.pool) < self.world or bool(self.free_encoders))
        usable = {SHARED: True, DISJOINT: apart, SINGLE: bool(self.free_encoders) and LLM not in self.fixed}
        node = self.predictor.hardware.gpus_per_node
        for placement in (own for own in placements if usable[own]):
            if LLM in self.fixed:
                yield {"placement": placement}
                continue
            ranks = len(self.pool) if placement == DISJOINT else self.world
            divides = placement != DISJOINT or not self.free_encoders
            sizes = divisors(ranks) if divides else [n for n in range(1, ranks) if n < 8 or n in (8, 12, 16, 24, 32)]
            for tp, cp, pp in product(*([size for size in sizes if size <= most] for most in MOST.values())):
                fits = ranks % (tp * cp * pp) == 0 if divides else tp * cp * pp < ranks
                within_a_node = tp <= node and (node % tp == 0 or ranks <= node)
                if fits and within_a_node and pp <= len(self.costs) and (plan := self._tp_plan(tp, cp, pp)):
                    yield {"placement": placement, "tp": tp, "cp": cp, "pp": pp, "tp_plan": plan}

    def _tp_plan(self, tp: int, cp: int, pp: int) -> str | None:
        for plan in ("all", "mlp"):
            try:
                check_llm(self.anatomy.assembly.llm, grid := Grid((0,), 1, 1, tp, cp, pp, splits_heads=plan == "all"))
            except MotleyError:
                continue
            if not self.anatomy.llm.spec.fp8 or self._suits_fp8(grid):
                return plan
        return None

    def _suits_fp8(self, grid: Grid) -> bool:
        layers = (self.anatomy.llm.layer(number, grid)[0] for number in range(len(self.costs)))
        cut = (piece for layer in layers for piece in layer.pieces if piece.name.endswith(".weight"))
        sizes = (p.shape[p.axis] for p in cut if p.axis is not None and len(p.shape) == 2 and takes_fp8(p.name))
        return grid.tp == 1 or all(size % (MULTIPLE * grid.tp) == 0 for size in sizes)

    def knobs(self, family: Choice) -> dict[str, list[Any]]:
        """The values of each, the most sparing of memory first."""
        recipe, knobs = self.recipe, dict[str, list[Any]]()
        shards = sorted({self.world, *(2**power for power in range(self.world.bit_length()))}, reverse=True)
        pp = self.fixed[LLM].pp if LLM in self.fixed else family["pp"]
        if LLM not in self.fixed:
            knobs["ep"] = [size for size in divisors(self.anatomy.assembly.llm.experts() or 1) if size <= self.world]
            knobs |= {"reshard": [True, False], "shards": shards}
            knobs["interleave"] = [size for size in (1, 2, 3, 4, 8) if size == 1 or 1 < pp <= len(self.costs) // size]
            knobs["lean"] = [0, 1, 2, 4] if pp > 1 else [0]  # layers that the first stage is spared
            if family["placement"] == DISJOINT and self.free_encoders:
                knobs["replicas"] = self._replicas(family["tp"] * family["cp"] * pp)
        enough = next((at for at, size in enumerate(PACK_SIZES) if size >= self.predictor.workload.totals.max()), None)
        sizes = list(PACK_SIZES[: None if enough is None else enough + 1])
        knobs["micro_tokens"] = sizes if "train.micro_tokens" in self.open_keys else [recipe.train.micro_tokens]
        waves = sorted({1, 2, 4, pp, 2 * pp, 4 * pp, 64}) if recipe.encoders else [pp]
        knobs["wave"] = waves if "train.wave" in self.open_keys else [recipe.train.wave or pp]

        for name, module in recipe.modules().items():
            keeps = name == LLM or module.train != "frozen"
            either = [True, False] if keeps else [False]
            knobs[f"{name}.recompute"] = either if self._open(name, "recompute") else [module.recompute != "none"]
        for name, settings in recipe.encoders.items():
            depths = [0, 1] if settings.train == "frozen" and family["placement"] == DISJOINT else [0]
            knobs[f"{name}.prefetch"] = depths if self._open(name, "prefetch") else [settings.prefetch]
        for name in self.free_encoders:
            encoder = self.anatomy.towers[name].tower.encoder
            splits = [n for n in divisors(encoder.heads) if n <= 8] if isinstance(encoder, LayeredBlueprint) else [1]
            knobs[f"{name}.tp"] = [n for n in splits if family["placement"] != SINGLE or n == family["tp"]]
            knobs |= {f"{name}.shards": shards, f"{name}.reshard": [True, False]}
        return knobs

    def _replicas(self, size: int) -> list[int]:
        """Of the LLM, beside encoders on their own ranks. They are round numbers, since shards must divide them."""
        most = len(self.pool) // size
        grain = 1 << max(most.bit_length() - 7, 0)
        counts = {int(len(self.pool) * (1 - share)) // size // grain * grain for share in SPARE_SHARES} - {0}
        ideal = most * sum(self.costs) / (sum(self.costs) + self.encoding)
        return sorted(counts or {1}, key=lambda count: abs(count - ideal))[:8]

    def setup(self, choice: Choice) -> Setup | None:
        """None where the sizes do not go together."""
        grids = dict(self.fixed)
        ranks = self.pool if choice["placement"] == DISJOINT else self.everyone
        if LLM in self.fixed:
            stages = split_layers(self.costs, self.recipe.llm.layout)
        else:
            tp, cp, pp, interleave, ep = (choice[knob] for knob in ("tp", "cp", "pp", "interleave", "ep"))
            dp = choice.get("replicas", len(ranks) // (tp * cp * pp))
            if dp * cp * tp % ep:
                return None
            own = ranks
            if "replicas" in choice:
                own, ranks = self._slice(0, dp * tp * cp * pp), self._slice(dp * tp * cp * pp, None)
            grid = Grid(own, dp, 1, tp, cp, pp, choice["reshard"], ep, choice["tp_plan"] == "all", interleave)
            grids[LLM] = _sharded(grid, choice["shards"])
            extra = choice["lean"] * sum(self.costs) / len(self.costs) + self.encoding * (choice["placement"] == SINGLE)
            stages = balanced_stages((self.costs[0] + round(extra), *self.costs[1:]), pp, interleave)
        ranks = grids[LLM].stage(0) if choice["placement"] == SINGLE else ranks
        for name in self.free_encoders:
            if len(ranks) % (tp := choice[f"{name}.tp"]):
                return None
            grid = Grid(ranks, len(ranks) // tp, tp=tp, reshard=choice[f"{name}.reshard"])
            grids[name] = _sharded(grid, choice[f"{name}.shards"])
        return Setup(
            Topology(self.world, grids[LLM], {name: grids[name] for name in self.anatomy.towers}),
            stages,
            frozenset(name for name in grids if choice[f"{name}.recompute"]),
            {name: choice[f"{name}.prefetch"] for name in self.anatomy.towers},
            choice["micro_tokens"],
            choice["wave"],
        )


def _sharded(grid: Grid, most: int) -> Grid:
    """Over as many replicas as divide them, up to `most`. With nothing to gather, `reshard` is left at its default."""
    shards = _largest_divisor(grid.dp, most)
    idle = shards * grid.cp == 1 and grid.tp <= grid.ep
    return replace(grid, replicate=grid.dp // shards, reshard=grid.pp == 1 if idle else grid.reshard)


@cache
def _largest_divisor(number: int, most: int) -> int:
    return max(size for size in divisors(number) if size <= most)
