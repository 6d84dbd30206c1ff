"""From a recipe and its data to the planner's search, for `plan`, `bench` and `layout: auto`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from motley.data.index.reader import Index
from motley.data.order import Order
from motley.engine.input.datasets import data_files, index_data
from motley.engine.job import Job
from motley.engine.logging.rank_table import layout_words
from motley.engine.logging.reporter import Reporter
from motley.errors import MotleyError, counted
from motley.hardware.machine import Hardware, read_hardware
from motley.models.assembly import Assembly, assemble, check_keeps_all_parts, check_trains
from motley.parallel.setup import Setup
from motley.parallel.sharding import check_layouts
from motley.planner.cost.anatomy import Anatomy
from motley.planner.cost.prediction import Prediction, Predictor
from motley.planner.cost.workload import Workload
from motley.planner.search.search import Search
from motley.recipe import Recipe
from motley.recipe.auto import plannable_keys
from motley.recipe.files import with_settings
from motley.recipe.memory import OFFLOAD, RECOMPUTE
from motley.recipe.schema import LLM, PRESETS, key_of
from motley.schedule.topology import Topology, arrange

MAX_DOUBLINGS = 12  # of the GPUs, in looking for enough of them
MIN_SUGGESTED_LENGTH = 512  # tokens
GIB = 2**30


def predictor_for(assembly: Assembly, index: Index, hardware: Hardware) -> Predictor:
    recipe = assembly.recipe
    order = Order.of(recipe, index.tokens, index.mixture)
    return Predictor(Anatomy(assembly), Workload.of(order, index.sizes, recipe.train.steps), hardware)


class Planning:
    """The planner, set to work on one recipe's model and data, for one kind of hardware."""

    def __init__(self, assembly: Assembly, index: Index, hardware: Hardware) -> None:
        recipe = assembly.recipe
        if assembly.inline_encoder:
            raise MotleyError(
                f"llm.layout: the planner does not cover {assembly.llm.config.model_type}, which trains through "
                "transformers. Leave the layout out for FSDP on all ranks, or set llm.layout.replicate"
            )
        if recipe.train.precision == "fp8" and not hardware.fp8:
            raise MotleyError(f"train.precision: {hardware.name} has no fp8 matmuls; set it to auto")
        self.assembly = assembly
        self.index = index
        self.hardware = hardware
        # `layout: auto` leaves open what the recipe does not set. Without it, `plan` and `bench` search everything.
        self.open_keys = recipe.open_keys or plannable_keys(recipe.encoders)
        self.predictor = predictor_for(assembly, index, hardware)

    @staticmethod
    def of(recipe: Recipe, hardware: Hardware, reporter: Reporter) -> "Planning":
        """Read the models' configs and index the training data. No weights are read."""
        files = data_files(recipe, ["train"])
        assembly = assemble(recipe)
        assembly.check_adapters()
        check_trains(assembly)
        check_keeps_all_parts(assembly)
        indexes, _ = index_data(assembly, files, reporter)
        for warning in assembly.warnings:
            reporter.warn(warning)
        return Planning(assembly, indexes["train"], hardware)

    def best(self, ranks: int, count: int) -> list[Prediction]:
        """The fastest setups that fit, as `Search.best` gives them, or an error that says what would fit."""
        search = Search(self.predictor, ranks, self.open_keys)
        found = search.best(count)
        if not found and self._may_offload():
            search = Search(self._predictor_with(self._offloading()), ranks, self.open_keys)
            found = search.best(count)
        if found:
            return found

        excess = search.least_excess()
        if excess is None:
            raise MotleyError(f"no layout on {counted(ranks, 'rank')} goes with those that the recipe sets; set fewer")
        hardware = self.hardware
        needed_bytes = hardware.usable_bytes + excess
        remedies = list(self._remedies(ranks, needed_bytes)) or ["only a smaller model"]
        remedy_lines = "".join(f"\n  {remedy}" for remedy in remedies)
        raise MotleyError(
            f"no layout fits on {ranks:,} × {hardware.name}: the smallest needs {needed_bytes / GIB:.1f} GiB on a "
            f"rank, and {hardware.usable_bytes / GIB:.1f} of its {hardware.memory_gib:g} GiB can be used. "
            f"These would fit:{remedy_lines}"
        )

    def candidates(self, ranks: int, count: int, reporter: Reporter) -> tuple[list[Prediction], Prediction | None]:
        """The best setups, fastest first, and the one among them that is the recipe's as written, if that fits."""
        found = self.best(ranks, count)
        samples = self.predictor.samples
        replicas = found[0].setup.topology.llm.dp
        if samples < replicas:
            reporter.warn(f"a step has {counted(samples, 'sample')} for {replicas:,} replicas; raise train.batch_size")

        as_written = self._as_written(ranks, reporter)
        if as_written is None:
            return found, None
        others = [other for other in found if other.setup.settings() != as_written.setup.settings()]
        return sorted([*others, as_written], key=lambda prediction: prediction.step_s), as_written

    def job(self, setup: Setup) -> Job:
        """The job whose recipe has this setup's settings."""
        recipe = with_settings(self.assembly.recipe, setup.settings())
        return Job(replace(self.assembly, recipe=recipe), arrange(recipe, setup.topology.world), self.index)

    def _may_offload(self) -> bool:
        """Offloading is the last resort, where the recipe leaves it open."""
        recipe = self.assembly.recipe
        may_recompute = RECOMPUTE in self.open_keys or recipe.llm.recompute != "none"
        return self.hardware.device == "cuda" and OFFLOAD in recipe.unset_keys and may_recompute

    def _offloading(self) -> dict[str, Any]:
        """The settings that turn it on, if it may be."""
        if not self._may_offload():
            return {}
        return {OFFLOAD: True, RECOMPUTE: "blocks"} if RECOMPUTE in self.open_keys else {OFFLOAD: True}

    def _predictor_with(self, settings: Mapping[str, Any]) -> Predictor:
        assembly = replace(self.assembly, recipe=with_settings(self.assembly.recipe, settings))
        return Predictor(Anatomy(assembly), self.predictor.workload, self.hardware)

    def _as_written(self, ranks: int, reporter: Reporter) -> Prediction | None:
        """The prediction for the recipe's own layout, unless that is `auto`, or cannot run on these ranks."""
        if self.assembly.recipe.open_keys:
            return None
        try:
            topology = arrange(self.assembly.recipe, ranks)
            check_layouts(self.assembly, topology)
        except MotleyError as error:
            reporter.note(f"The recipe's own layout is left out. {error}")
            return None
        prediction = self.predictor.predict(Job(self.assembly, topology, self.index).setup())
        if not prediction.fits(self.hardware):
            reporter.note(f"The recipe's own layout does not fit: it needs {prediction.peak_gib:.1f} GiB on a rank")
            return None
        return prediction

    def _remedies(self, ranks: int, needed_bytes: float) -> Iterator[str]:
        """Changes of which each alone would make the job fit."""
        if self.assembly.recipe.open_keys and self._fits(self.predictor, ranks):
            fixed_keys = [key for key in plannable_keys(self.assembly.towers) if key not in self.open_keys]
            yield f"leaving out {', '.join(fixed_keys)}"
            return
        if enough_ranks := self._enough_ranks(ranks):
            yield f"{enough_ranks:,} of them"
        if larger_card := self._larger_card(needed_bytes):
            yield f"{ranks:,} × {larger_card.name}"
        if overrides := self._lora_overrides(ranks) or self._nf4_overrides(ranks):
            yield f"{' '.join(overrides)} (changes the result)"
        if length := self._max_length(ranks):
            yield f"data.max_length={length} (changes the result)"

    def _fits(self, predictor: Predictor, ranks: int) -> bool:
        """Whether any setup fits, if the planner may choose every setting."""
        return Search(predictor, ranks, plannable_keys(self.assembly.towers)).least_excess() == 0

    def _enough_ranks(self, ranks: int) -> int | None:
        for _ in range(MAX_DOUBLINGS):
            ranks *= 2
            if self._fits(self.predictor, ranks):
                return ranks
        return None

    def _larger_card(self, needed_bytes: float) -> Hardware | None:
        for card in map(read_hardware, PRESETS):
            if card.device == self.hardware.device and card.usable_bytes >= needed_bytes:
                return card
        return None

    def _lora_overrides(self, ranks: int) -> list[str]:
        """The overrides that put LoRA in the place of all full training, if the job then fits."""
        recipe = self.assembly.recipe
        keys = [f"{key_of(name)}.train" for name, module in recipe.modules().items() if module.train == "full"]
        if not keys:
            return []
        predictor = self._predictor_with(dict.fromkeys(keys, "lora") | self._offloading())
        return [f"{key}=lora" for key in keys] if self._fits(predictor, ranks) else []

    def _nf4_overrides(self, ranks: int) -> list[str]:
        """The overrides that quantize the LLM, with LoRA if it trained in full, if the job then fits."""
        llm = self.assembly.recipe.llm
        if llm.quantize != "none":
            return []
        settings = {f"{LLM}.train": "lora"} if llm.train == "full" else {}
        settings[f"{LLM}.quantize"] = "nf4"
        try:
            predictor = self._predictor_with(settings | self._offloading())
            predictor.anatomy.assembly.check_adapters()
        except MotleyError:  # this model or precision does not allow it
            return []
        return [f"{key}={value}" for key, value in settings.items()] if self._fits(predictor, ranks) else []

    def _max_length(self, ranks: int) -> int | None:
        """The greatest power of two below the longest sample's length at which the job fits."""
        workload = self.predictor.workload
        length = 2 ** (workload.longest - 1).bit_length() // 2
        while length >= MIN_SUGGESTED_LENGTH:
            predictor = Predictor(self.predictor.anatomy, replace(workload, longest=length), self.hardware)
            if self._fits(predictor, ranks):
                return length
            length //= 2
        return None


def placement_of(topology: Topology) -> str:
    """Where the encoders' ranks lie against the LLM's, in the words that `plan` prints."""
    encoders = topology.encoders.values()
    llm_ranks = set(topology.llm.ranks)
    if all(set(grid.ranks) == llm_ranks for grid in encoders):
        return "shared"
    if all(grid.ranks == topology.llm.stage(0) for grid in encoders):
        return "first stage"
    if all(llm_ranks.isdisjoint(grid.ranks) for grid in encoders):
        return "disjoint"
    return "partly shared"


def describe(setup: Setup) -> str:
    """A setup's layouts in a line, such as `image: dp 4 (replicas); llm: dp 2 (sharded) × tp 2, recomputed`."""
    modules = []
    for name, grid in setup.topology.grids().items():
        label = name
        if len(grid.ranks) < setup.topology.world:
            label += f" on {len(grid.ranks):,}"
        layout = layout_words(grid)
        if setup.recompute[name] == "blocks":
            layout += ", recomputed"
        elif setup.recompute[name] == "selective":
            layout += ", selectively recomputed"
        if name == LLM and setup.offload:
            layout += ", offloaded"
        modules.append(f"{label}: {layout}")
    if len(modules) == 1:
        return modules[0].removeprefix(f"{LLM}: ")
    return "; ".join(modules)
