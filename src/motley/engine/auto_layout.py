"""From a recipe and its data to the planner's search, for `plan`, `bench` and `layout: auto`."""

from collections.abc import Iterator
from dataclasses import replace

from motley.data.index.reader import Index
from motley.data.order import Order
from motley.engine.input.datasets import data_files, index_data
from motley.engine.job import Job
from motley.engine.logging.rank_table import layout_words
from motley.engine.logging.reporter import Reporter
from motley.errors import MotleyError, counted
from motley.models.assembly import Assembly, assemble, check_keeps_all_parts, check_trains
from motley.parallel.sharding import check_layouts
from motley.planner.cost.anatomy import Anatomy
from motley.planner.cost.prediction import Prediction, Predictor
from motley.planner.cost.workload import Workload
from motley.planner.hardware import Hardware, read_hardware
from motley.planner.search.search import Search
from motley.planner.setup import Setup
from motley.recipe import Recipe
from motley.recipe.auto import plannable_keys
from motley.recipe.files import with_settings
from motley.recipe.schema import LLM, PRESETS, key_of
from motley.schedule.topology import Topology, arrange

DOUBLINGS = 12  # of the GPUs, in looking for enough of them


class Planning:
    def __init__(self, assembly: Assembly, index: Index, hardware: Hardware) -> None:
        recipe = assembly.recipe
        if recipe.train.precision == "fp8" and not hardware.fp8:
            raise MotleyError(f"train.precision: {hardware.name} has no fp8 matmuls; set it to auto")
        self.assembly, self.index, self.hardware = assembly, index, hardware
        self.open_keys = recipe.open_keys or plannable_keys(recipe.encoders)
        workload = Workload.of(Order.of(recipe, index.tokens, index.mixture), index.sizes, recipe.train.steps)
        self.predictor = Predictor(Anatomy(assembly), workload, hardware)

    @staticmethod
    def of(recipe: Recipe, hardware: Hardware, reporter: Reporter) -> "Planning":
        files, assembly = data_files(recipe, ["train"]), assemble(recipe)
        check_trains(assembly)
        check_keeps_all_parts(assembly)
        index = index_data(assembly, files, reporter)[0]["train"]
        for warning in assembly.warnings:
            reporter.warn(warning)
        return Planning(assembly, index, hardware)

    def best(self, ranks: int, count: int) -> list[Prediction]:
        search = Search(self.predictor, ranks, self.open_keys)
        if found := search.best(count):
            return found
        if (excess := search.least_excess()) is None:
            raise MotleyError(f"no layout on {counted(ranks, 'rank')} goes with those that the recipe sets; set fewer")
        hardware = self.hardware
        usable, least = hardware.usable_bytes / 2**30, (hardware.usable_bytes + excess) / 2**30
        cures = "".join(f"\n  {cure}" for cure in self._cures(ranks, least)) or "\n  only a smaller model"
        raise MotleyError(
            f"no layout fits on {ranks:,} × {hardware.name}: the smallest needs {least:.1f} GiB on a rank, and "
            f"{usable:.1f} of its {hardware.memory_gib:g} GiB can be used. These would fit:{cures}"
        )

    def candidates(self, ranks: int, count: int, reporter: Reporter) -> tuple[list[Prediction], Prediction | None]:
        """The best, the fastest first; and which of them is the recipe's own layout, which joins them if it fits."""
        found, samples = self.best(ranks, count), self.predictor.samples
        if samples < (replicas := found[0].setup.topology.llm.dp):
            reporter.warn(f"a step has {counted(samples, 'sample')} for {replicas:,} replicas; raise train.batch_size")
        if self.assembly.recipe.open_keys:
            return found, None
        try:
            topology = arrange(self.assembly.recipe, ranks)
            check_layouts(self.assembly, topology)
        except MotleyError as error:
            reporter.note(f"The recipe's own layout is left out. {error}")
            return found, None
        own = self.predictor.predict(Job(self.assembly, topology, self.index).setup())
        if not own.fits(self.hardware):
            reporter.note(f"The recipe's own layout does not fit: it needs {own.peak_gib:.1f} GiB on a rank")
            return found, None
        others = [other for other in found if other.setup.settings() != own.setup.settings()]
        return sorted([*others, own], key=lambda prediction: prediction.step_s), own

    def job(self, setup: Setup) -> Job:
        assembly = replace(self.assembly, recipe=with_settings(self.assembly.recipe, setup.settings()))
        return Job(assembly, arrange(assembly.recipe, setup.topology.world), self.index)

    def _cures(self, ranks: int, least_gib: float) -> Iterator[str]:
        recipe, workload = self.assembly.recipe, self.predictor.workload
        everything = plannable_keys(self.assembly.towers)

        def fits(predictor: Predictor, world: int = ranks) -> bool:
            return Search(predictor, world, everything).least_excess() == 0

        if recipe.open_keys and fits(self.predictor):
            yield f"leaving out {', '.join(key for key in everything if key not in self.open_keys)}"
            return
        worlds = (ranks << doublings for doublings in range(1, DOUBLINGS + 1))
        if enough := next((world for world in worlds if fits(self.predictor, world)), None):
            yield f"{enough:,} of them"
        cards = (card for card in map(read_hardware, PRESETS) if card.device == self.hardware.device)
        if larger := next((card for card in cards if card.usable_bytes / 2**30 >= least_gib), None):
            yield f"{ranks:,} × {larger.name}"
        full = {f"{key_of(name)}.train": "lora" for name, own in recipe.modules().items() if own.train == "full"}
        lighter = replace(self.assembly, recipe=with_settings(recipe, full))
        if full and fits(Predictor(Anatomy(lighter), workload, self.hardware)):
            yield f"{' '.join(f'{key}=lora' for key in full)} (changes the result)"
        shorter = (2**power for power in range((workload.longest - 1).bit_length() - 1, 8, -1))  # down to 512
        for length in shorter:
            if fits(Predictor(self.predictor.anatomy, replace(workload, longest=length), self.hardware)):
                yield f"data.max_length={length} (changes the result)"
                break


def placement_of(topology: Topology) -> str:
    grids, llm = topology.encoders.values(), set(topology.llm.ranks)
    if all(set(grid.ranks) == llm for grid in grids):
        return "shared"
    if all(grid.ranks == topology.llm.stage(0) for grid in grids):
        return "first stage"
    return "disjoint" if all(llm.isdisjoint(grid.ranks) for grid in grids) else "partly shared"


def describe(setup: Setup) -> str:
    """`image: dp 4 (replicas); llm: dp 2 (sharded) × tp 2, recomputed`."""
    modules = []
    for name, grid in setup.topology.grids().items():
        ranks = f" on {len(grid.ranks):,}" * (len(grid.ranks) < setup.topology.world)
        modules.append(f"{name}{ranks}: {layout_words(grid)}" + ", recomputed" * (name in setup.recomputed))
    return "; ".join(modules) if len(modules) > 1 else modules[0].removeprefix(f"{LLM}: ")
