"""The tensors of an export under its source's keys and in its dtypes, with those that Motley never loaded."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from transformers import AutoModelForCausalLM

from motley.data.sample_builder import SampleBuilder
from motley.engine.checkpoint.model_record import read_listing
from motley.engine.checkpoint.pieces import Pieces
from motley.engine.checkpoint.stored import StoredPart
from motley.errors import MotleyError
from motley.exports.placement import Listing, Misfit, placed
from motley.exports.source_class import source_config, source_loader
from motley.exports.weights import Bundle, main_dtype, single
from motley.models.assembly import Assembly, assemble
from motley.models.blueprint import whole
from motley.models.conversions import Conversions, skeleton
from motley.recipe.schema import LLM


class RunDescription(Protocol):
    """What an export needs of a run beside its weights."""

    @property
    def folder(self) -> Path: ...

    @property
    def assembly(self) -> Assembly: ...

    @property
    def builder(self) -> SampleBuilder: ...


@dataclass(frozen=True)
class Tensors:
    """Those of one folder."""

    bundles: list[Bundle]
    carried: tuple[str, ...] = ()  # the keys among them that are copied, since no part of the run holds them
    left_out: tuple[str, ...] = ()  # keys that would be, if the source's files were there


def as_in_source(run: RunDescription, parts: Mapping[str, StoredPart]) -> Tensors:
    """For parts that make up all of `llm.model`. Where its files do not show how, as transformers would save them."""
    assembly = run.assembly
    if listing := _source_listing(run):
        with suppress(Misfit):
            bundles = placed(assembly, parts, listing)
            edited_away = _loaded_without_edits(assembly, parts, listing)
            return _with_the_rest(assembly, bundles, {key: listing[key] for key in listing if key not in edited_away})

    conversions = Conversions(skeleton(source_loader(assembly), source_config(assembly)))
    listing = conversions.default_listing(_configured_dtype(assembly))
    return _with_the_rest(assembly, placed(assembly, parts, listing), listing)


def llm_alone(run: RunDescription, part: StoredPart) -> Tensors:
    """The LLM as transformers would save it alone, with each weight in the dtype that its source has it in."""
    assembly = run.assembly
    in_source: list[Bundle] = []
    if listing := _source_listing(run):
        with suppress(Misfit):
            in_source = placed(assembly, {LLM: part}, listing)
    dtypes = {weight: bundle.dtype for bundle in in_source for weight in bundle.weights}

    conversions = Conversions(skeleton(AutoModelForCausalLM, assembly.llm.config))
    listing = conversions.default_listing(main_dtype(in_source) if in_source else _configured_dtype(assembly))
    bundles = placed(assembly, {LLM: part}, listing, conversions)
    return Tensors([replace(bundle, dtype=dtypes.get(bundle.weights[0], bundle.dtype)) for bundle in bundles])


def _source_listing(run: RunDescription) -> Listing:
    """The run's record of the source's tensors, or else their headers. It is empty if there are neither."""
    if run.assembly.recipe.llm.init != "pretrained":
        return {}
    return read_listing(run.folder) or _source_files(run.assembly)


def _source_files(assembly: Assembly) -> Listing:
    """Empty if the source is gone, which a model that trained in full can do without."""
    if all(module.init != "pretrained" for module in assembly.recipe.modules().values()):
        return {}
    try:
        return assembly.llm.source.tensors
    except MotleyError:
        return {}


def _configured_dtype(assembly: Assembly) -> torch.dtype:
    configs = assembly.llm.config, assembly.llm.source.config
    return next((config.dtype for config in configs if isinstance(config.dtype, torch.dtype)), torch.float32)


def _loaded_without_edits(assembly: Assembly, parts: Mapping[str, StoredPart], listing: Listing) -> set[str]:
    """If the recipe edits a config, the keys that would be loaded otherwise. Layers that it cuts are not carried."""
    recipe = assembly.recipe
    if not any(module.config for module in recipe.modules().values()):
        return set()
    encoders = {name: replace(settings, config={}) for name, settings in recipe.encoders.items()}
    try:
        unedited = assemble(replace(recipe, llm=replace(recipe.llm, config={}), encoders=encoders), assembly.pinned)
        specs = unedited.parts()
        bundles = placed(unedited, {name: StoredPart(specs[name], Pieces.of(())) for name in parts}, listing)
    except MotleyError:  # the edit mends a config that does not fit its own weights
        return set()
    return {key for bundle in bundles for key in bundle.shapes}


def _with_the_rest(assembly: Assembly, bundles: list[Bundle], listing: Listing) -> Tensors:
    """Adds the listing's other tensors, as the source's files have them."""
    written = {key for bundle in bundles for key in bundle.shapes}
    rest = [tensor for key, tensor in listing.items() if key not in written]
    files = _source_files(assembly) if rest else {}
    carried = [files[tensor.key] for tensor in rest if tensor.key in files and files[tensor.key].shape == tensor.shape]
    copies = [
        single(tensor.key, tensor.shape, tensor.dtype, (), partial(tensor.read, whole(tensor.shape)))
        for tensor in carried
    ]
    carried_keys = {tensor.key for tensor in carried}
    left_out = tuple(tensor.key for tensor in rest if tensor.key not in carried_keys)
    return Tensors([*bundles, *copies], tuple(sorted(carried_keys)), left_out)
