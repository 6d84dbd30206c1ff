"""The search space: the setups that the search may try.

A *candidate* is a dict with a value for each setting. Its *shape* is the settings that are enumerated: the encoders'
placement and the LLM's tp, cp and pp. Its *options* are the rest, which the search tunes for each shape:

    ep, interleave            as in the LLM's layout
    reshard, shard_gradients  the same
    shards                    the most replicas that FSDP may shard the LLM over
    first_stage_relief        the cost, in layers, by which the first stage is made lighter than the others
    replicas                  the LLM's dp, where encoders take the ranks that it leaves
    micro_tokens, wave        as in the recipe
    MODULE.recompute
    ENCODER.prefetch, ENCODER.tp, ENCODER.shards, ENCODER.reshard
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from motley.errors import MotleyError, divisors
from motley.kernels.fp8 import MULTIPLE
from motley.models.flops import ModelFlops, layer_costs
from motley.parallel.setup import Setup
from motley.parallel.sharding import check_layouts, check_llm
from motley.planner.cost.loads import TOKENS, as_form
from motley.planner.cost.prediction import Predictor
from motley.recipe.schema import LLM, key_of
from motley.schedule.stages import balanced_stages, split_layers
from motley.schedule.topology import Grid, Topology, arrange, grid_of

Candidate = dict[str, Any]
Options = dict[str, list[Any]]  # the values that each may take, in the order in which the search walks them

SHARED = "shared"  # encoders run on all ranks
DISJOINT = "disjoint"  # on ranks of their own
SINGLE = "single"  # on the LLM's first stage, with its tp: a single layout for the whole model
PLACEMENTS = (SHARED, DISJOINT, SINGLE)

MAX_TP = 16
MAX_CP = 32
MAX_PP = 32
MAX_ENCODER_TP = 8
UNDIVIDING_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32)  # of tp, cp and pp, where encoders take what is left
MICRO_TOKENS = tuple(size << shift for shift in range(8, 18) for size in (2, 3))  # 512, 768, 1024, 1536, …
ENCODER_SHARES = tuple(2 ** (-steps / 4) for steps in range(3, 29))  # of the ranks, for disjoint encoders


class Space:
    """The setups on `world` ranks. What is not among `open_keys` stays as the recipe has it."""

    def __init__(self, predictor: Predictor, world: int, open_keys: Collection[str]) -> None:
        self.predictor = predictor
        self.anatomy = predictor.anatomy
        self.recipe = predictor.anatomy.assembly.recipe
        self.world = world
        self.open_keys = open_keys

        self.fixed_grids = {
            name: grid_of(name, module, world)
            for name, module in self.recipe.modules().items()
            if not self._is_open(name, "layout")
        }
        self._check_fixed_grids()
        self.open_encoders = [name for name in self.anatomy.towers if name not in self.fixed_grids]
        self.all_ranks = tuple(range(world))
        taken = {rank for grid in self.fixed_grids.values() for rank in grid.ranks}
        self.free_ranks = tuple(rank for rank in self.all_ranks if rank not in taken)
        # Cached, so that the setups of a large job share their long tuples of ranks.
        self._split_free_ranks = cache(lambda count: (self.free_ranks[:count], self.free_ranks[count:]))

        first_step = predictor.workload.steps[0]
        self.layer_costs = layer_costs(self.anatomy.llm, first_step.tokens, first_step.supervised)
        tower_rates = ModelFlops(self.anatomy.assembly).tower_rates.items()
        encoder_flops = sum(predictor.mean_encoder_step[name] @ as_form(rates) for name, rates in tower_rates)
        self.encoders_cost = encoder_flops / (predictor.mean_step @ TOKENS)  # as the layers' costs: FLOPs a token

    def _is_open(self, module: str, setting: str) -> bool:
        return f"{key_of(module)}.{setting}" in self.open_keys

    def _check_fixed_grids(self) -> None:
        """Raise what training would, for the layouts that the recipe sets. One rank stands in for each open one."""
        modules = self.recipe.modules()
        if len(self.fixed_grids) == len(modules):
            arrange(self.recipe, self.world)
        grids = {name: self.fixed_grids.get(name, Grid((0,))) for name in modules}
        llm = grids.pop(LLM)
        check_layouts(self.anatomy.assembly, Topology(self.world, llm, encoders=grids))

    def shapes(self, placements: Collection[str] = PLACEMENTS) -> Iterator[Candidate]:
        """Every shape of these placements that the model and the ranks allow."""
        for placement in filter(self._allows, placements):
            if LLM in self.fixed_grids:
                yield {"placement": placement}
                continue
            for tp, cp, pp in self._llm_sizes(placement):
                tp_plan = self._tp_plan(tp, cp, pp)
                if tp_plan:
                    yield {"placement": placement, "tp": tp, "cp": cp, "pp": pp, "tp_plan": tp_plan}

    def _allows(self, placement: str) -> bool:
        if placement == DISJOINT:
            return bool(self.free_ranks) and bool(self.fixed_grids or self.open_encoders)
        if placement == SINGLE:
            return bool(self.open_encoders) and LLM not in self.fixed_grids
        return True

    def _llm_sizes(self, placement: str) -> Iterator[tuple[int, int, int]]:
        """Each (tp, cp, pp) that the ranks can hold, with tensor-parallel groups that stay within a node."""
        ranks = len(self.free_ranks) if placement == DISJOINT else self.world
        leaves_ranks = placement == DISJOINT and bool(self.open_encoders)
        sizes = UNDIVIDING_SIZES if leaves_ranks else divisors(ranks)
        node = self.predictor.hardware.gpus_per_node
        tp_sizes = [tp for tp in sizes if tp <= min(MAX_TP, node) and (node % tp == 0 or ranks <= node)]
        cp_sizes = [cp for cp in sizes if cp <= MAX_CP]
        pp_sizes = [pp for pp in sizes if pp <= min(MAX_PP, len(self.layer_costs))]
        for tp, cp, pp in product(tp_sizes, cp_sizes, pp_sizes):
            replica_size = tp * cp * pp
            fits = replica_size < ranks if leaves_ranks else ranks % replica_size == 0
            if fits:
                yield tp, cp, pp

    def _tp_plan(self, tp: int, cp: int, pp: int) -> str | None:
        """The first `tp_plan` under which the model can be split so, if there is one."""
        for plan in ("all", "mlp"):
            grid = Grid((0,), tp=tp, cp=cp, pp=pp, splits_heads=plan == "all")
            try:
                check_llm(self.anatomy.assembly, grid)
            except MotleyError:
                continue
            if self.recipe.train.precision != "fp8" or self._suits_fp8(grid):
                return plan
        return None

    def _suits_fp8(self, grid: Grid) -> bool:
        """Whether tp cuts every fp8 weight into sizes that fp8 matmuls take."""
        if grid.tp == 1:
            return True
        for layer in range(len(self.layer_costs)):
            dense_weights, _ = self.anatomy.llm.layer(layer, grid)
            for piece in dense_weights.pieces:
                if piece.quantizable and piece.axis is not None and piece.shape[piece.axis] % (MULTIPLE * grid.tp):
                    return False
        return True

    def options(self, shape: Candidate) -> Options:
        """The options of a shape. Each one's first value needs the least memory, but for `ep` and an encoder's `tp`."""
        if LLM in self.fixed_grids:
            pp = self.fixed_grids[LLM].pp
            options = {}
        else:
            pp = shape["pp"]
            options = self._llm_layout_options(shape)
        options["micro_tokens"] = self._micro_tokens_values()
        options["wave"] = self._wave_values(pp)

        for name, module in self.recipe.modules().items():
            if not self._is_open(name, "recompute"):
                options[f"{name}.recompute"] = [module.recompute]
            elif name != LLM and module.train == "frozen":  # it saves no activations
                options[f"{name}.recompute"] = ["none"]
            elif name == LLM and self.recipe.llm.offload:
                options[f"{name}.recompute"] = ["blocks", "selective"]
            else:
                options[f"{name}.recompute"] = ["blocks", "selective", "none"]
        for name, encoder in self.recipe.encoders.items():
            if not self._is_open(name, "prefetch"):
                options[f"{name}.prefetch"] = [encoder.prefetch]
            elif encoder.train == "frozen" and shape["placement"] == DISJOINT:
                options[f"{name}.prefetch"] = [0, 1]
            else:
                options[f"{name}.prefetch"] = [0]
        for name in self.open_encoders:
            options[f"{name}.tp"] = self._encoder_tp_values(name, shape)
            options[f"{name}.shards"] = self._shards_values()
            options[f"{name}.reshard"] = [True, False]
        return options

    def _llm_layout_options(self, shape: Candidate) -> Options:
        pp = shape["pp"]
        experts = self.anatomy.assembly.llm.experts() or 1
        options: Options = {
            "ep": [ep for ep in divisors(experts) if ep <= self.world],
            "reshard": [True, False],
            "shard_gradients": [True, False],
            "shards": self._shards_values(),
            "interleave": [1],
            "first_stage_relief": [0],
        }
        if pp > 1:
            options["interleave"] += [chunks for chunks in (2, 3, 4, 8) if pp * chunks <= len(self.layer_costs)]
            options["first_stage_relief"] += [1, 2, 4]
        if shape["placement"] == DISJOINT and self.open_encoders:
            options["replicas"] = self._replicas_values(shape["tp"] * shape["cp"] * pp)
        return options

    def _shards_values(self) -> list[int]:
        powers_of_two = {2**power for power in range(self.world.bit_length())}
        return sorted(powers_of_two | {self.world}, reverse=True)

    def _micro_tokens_values(self) -> list[int]:
        """Pack sizes, up to the first that holds a whole step."""
        if "train.micro_tokens" not in self.open_keys:
            return [self.recipe.train.micro_tokens]
        largest_step = self.predictor.workload.step_tokens.max()
        values = []
        for size in MICRO_TOKENS:
            values.append(size)
            if size >= largest_step:
                break
        return values

    def _wave_values(self, pp: int) -> list[int]:
        if "train.wave" not in self.open_keys:
            return [self.recipe.train.wave or pp]
        if not self.recipe.encoders:
            return [pp]
        return sorted({1, 2, 4, pp, 2 * pp, 4 * pp, 64})

    def _encoder_tp_values(self, name: str, shape: Candidate) -> list[int]:
        plan = self.anatomy.towers[name].tower.encoder.tensor_parallel_plan()
        values = [tp for tp in divisors(plan.heads) if tp <= MAX_ENCODER_TP] if plan else [1]
        if shape["placement"] == SINGLE:
            return [tp for tp in values if tp == shape["tp"]]
        return values

    def _replicas_values(self, replica_size: int) -> list[int]:
        """The LLM's dp beside disjoint encoders: the eight values nearest to a split of the ranks by FLOPs."""
        most = len(self.free_ranks) // replica_size
        step = 1 << max(most.bit_length() - 7, 0)  # they are round numbers, since FSDP's shards must divide them
        values = set()
        for share in ENCODER_SHARES:
            llm_ranks = int(len(self.free_ranks) * (1 - share))
            values.add(llm_ranks // replica_size // step * step)
        llm_cost = sum(self.layer_costs)
        ideal = most * llm_cost / (llm_cost + self.encoders_cost)
        return sorted(values - {0} or {1}, key=lambda replicas: abs(replicas - ideal))[:8]

    def setup(self, candidate: Candidate) -> Setup | None:
        """The setup that a candidate stands for, or None where its sizes do not go together."""
        llm_ranks, encoder_ranks = self._divide_ranks(candidate)
        grids = dict(self.fixed_grids)
        if LLM in self.fixed_grids:
            stages = split_layers(self.layer_costs, self.recipe.llm.layout)
        else:
            llm = _llm_grid(candidate, llm_ranks)
            if llm.stage_size % llm.ep:
                return None
            grids[LLM] = llm
            stages = self._stages(candidate)

        if candidate["placement"] == SINGLE:
            encoder_ranks = grids[LLM].stage(0)
        for name in self.open_encoders:
            tp = candidate[f"{name}.tp"]
            if len(encoder_ranks) % tp:
                return None
            reshard = candidate[f"{name}.reshard"]
            grid = Grid(encoder_ranks, dp=len(encoder_ranks) // tp, tp=tp, reshard=reshard, shard_gradients=reshard)
            grids[name] = _with_shards(grid, candidate[f"{name}.shards"])

        return Setup(
            topology=Topology(self.world, grids[LLM], {name: grids[name] for name in self.anatomy.towers}),
            stages=stages,
            recompute={name: candidate[f"{name}.recompute"] for name in grids},
            prefetch={name: candidate[f"{name}.prefetch"] for name in self.anatomy.towers},
            micro_tokens=candidate["micro_tokens"],
            wave=candidate["wave"],
            offload=self.recipe.llm.offload,
        )

    def _divide_ranks(self, candidate: Candidate) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ranks for the LLM and those for the encoders, as far as their layouts are open."""
        if candidate["placement"] != DISJOINT:
            return self.all_ranks, self.all_ranks
        if "replicas" not in candidate:  # only one of the two is open
            return self.free_ranks, self.free_ranks
        return self._split_free_ranks(candidate["replicas"] * candidate["tp"] * candidate["cp"] * candidate["pp"])

    def _stages(self, candidate: Candidate) -> tuple[range, ...]:
        """The balanced stages, with what else the first one has to bear counted into its first layer."""
        costs = self.layer_costs
        extra = candidate["first_stage_relief"] * sum(costs) / len(costs)
        if candidate["placement"] == SINGLE:
            extra += self.encoders_cost
        return balanced_stages((costs[0] + round(extra), *costs[1:]), candidate["pp"], candidate["interleave"])


def _llm_grid(candidate: Candidate, ranks: tuple[int, ...]) -> Grid:
    grid = Grid(
        ranks,
        dp=len(ranks) // (candidate["tp"] * candidate["cp"] * candidate["pp"]),
        tp=candidate["tp"],
        cp=candidate["cp"],
        pp=candidate["pp"],
        reshard=candidate["reshard"],
        shard_gradients=candidate["shard_gradients"],
        ep=candidate["ep"],
        splits_heads=candidate["tp_plan"] == "all",
        interleave=candidate["interleave"],
    )
    return _with_shards(grid, candidate["shards"])


def _with_shards(grid: Grid, most: int) -> Grid:
    """The grid, sharded over the largest divisor of its dp up to `most`, and replicated over the rest."""
    shards = _largest_divisor(grid.dp, most)
    if shards * grid.cp == 1 and grid.tp <= grid.ep:  # FSDP has nothing to gather, so the default stands
        grid = replace(grid, reshard=grid.pp == 1, shard_gradients=grid.pp == 1)
    return replace(grid, replicate=grid.dp // shards)


@cache
def _largest_divisor(number: int, most: int) -> int:
    return max(size for size in divisors(number) if size <= most)
