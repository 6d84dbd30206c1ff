"""Putting a run's weights back where they were read from: loading, in reverse.

A listing gives the key, shape and dtype of each tensor in a model's files. Motley's own networks know where in those
they would read each weight. For a model that transformers runs, its conversions say so.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from motley.engine.checkpoint.stored import StoredPart
from motley.errors import MotleyError
from motley.exports.source_class import runs_in_transformers, source_config, source_loader
from motley.exports.weights import Bundle, WeightName, cast, renamed, single
from motley.models.assembly import Assembly, assemble
from motley.models.blueprint import Blueprint, Box, FileFill, whole
from motley.models.conversions import Conversions, Loading, skeleton
from motley.models.families.family import HEAD
from motley.models.source import StoredTensor
from motley.recipe.schema import LLM

Listing = Mapping[str, StoredTensor]


class Misfit(MotleyError):
    """A listing has no place for a weight, or one of another size."""


class Rows(NamedTuple):
    """Rows of one weight, and their place in a tensor of the files."""

    weight: WeightName
    box: Box  # within the weight
    view: StoredTensor
    row: int  # of the view, at which they begin


def reading(assembly: Assembly, listing: Listing) -> Assembly:
    """The same model, as if all its parts were to be read from files with these tensors."""
    recipe = assembly.recipe
    encoders = {name: replace(settings, init="pretrained") for name, settings in recipe.encoders.items()}
    pretrained = replace(recipe, llm=replace(recipe.llm, init="pretrained"), encoders=encoders)
    return assemble(pretrained, replace(assembly.pinned, listing=listing))


def placed(
    assembly: Assembly, parts: Mapping[str, StoredPart], listing: Listing, llm_alone: Conversions | None = None
) -> list[Bundle]:
    """The tensors of the listing that these parts fill. It is of the whole source's class, or else of `llm_alone`."""
    by_transformers = [part for name, part in parts.items() if runs_in_transformers(assembly, name)]
    native = [part for part in parts.values() if part not in by_transformers]
    bundles: list[Bundle] = []
    if by_transformers:
        conversions = llm_alone or Conversions(skeleton(source_loader(assembly), source_config(assembly)))
        for part in by_transformers:
            bundles += _fallback_bundles(part, fallback_names(assembly, part, conversions), conversions, listing)
    specs = reading(assembly, listing).parts() if native else {}
    for part in native:
        bundles += _native_bundles(part, specs[part.spec.name].blueprint, listing)
        if part.spec.name == LLM and assembly.llm.tied():
            bundles += _stored_tied_heads(bundles, listing)
    return bundles


def located(part: StoredPart, reader: Blueprint) -> dict[str, list[Rows]]:
    """By key, what each tensor holds of a part that Motley runs itself. `reader` is its blueprint from `reading`."""
    by_key = defaultdict(list)
    for name in part.base_names():
        shape = part.shapes[name]
        try:
            fill = reader.pretrained(name, shape)
        except MotleyError as error:
            raise Misfit(str(error)) from None
        if fill is None:  # files may lack it
            continue
        if not isinstance(fill, FileFill):
            raise Misfit(f"{part.spec.name}.{name} is not read as it is stored")
        for number, view in enumerate(fill.pieces):
            box = (slice(number * fill.piece_rows, (number + 1) * fill.piece_rows), *whole(shape[1:]))
            by_key[view.key].append(Rows(WeightName(part.spec.name, name), box, view, fill.row))
    return by_key


def _native_bundles(part: StoredPart, reader: Blueprint, listing: Listing) -> list[Bundle]:
    by_key = located(part, reader)
    bundles = []
    for key, runs in by_key.items():
        stored = listing[key]
        filled = sum(math.prod(axis.stop - axis.start for axis in run.box) for run in runs)
        if filled != math.prod(stored.shape):
            raise Misfit(f"{key} holds more than {part.spec.name} reads of it")
        weights = tuple(dict.fromkeys(run.weight for run in runs))
        bundles.append(Bundle({key: stored.shape}, stored.dtype, weights, partial(_joined, part, stored, runs)))
    return [*bundles, *_added_weights(part, bundles)]


def _joined(
    part: StoredPart, stored: StoredTensor, runs: Sequence[Rows], dtype: torch.dtype | None
) -> dict[str, Tensor]:
    tensor = None
    for run in runs:
        values = part.merged(run.weight.name)(run.box)
        if tensor is None:
            tensor = torch.empty(stored.shape, dtype=dtype or values.dtype)
        run.view.view_in(tensor)[run.row : run.row + len(values)] = values
    assert tensor is not None
    return {stored.key: tensor}


def _added_weights(part: StoredPart, bundles: list[Bundle]) -> Iterator[Bundle]:
    """The weights that the files lacked and that have trained, such as RADIO's layer scales, beside the others."""
    blueprint = part.spec.blueprint
    in_files = {weight.name for bundle in bundles for weight in bundle.weights}
    for name in part.base_names():
        if name in in_files or not part.has_changed(name):
            continue
        neighbour = bundles[0]
        neighbour_name = neighbour.weights[0].name
        (neighbour_key,) = neighbour.shapes
        prefix = neighbour_key.removesuffix(blueprint.stored(neighbour_name, part.shapes[neighbour_name]).key)
        shape = part.shapes[name]
        read = partial(part.merged(name), whole(shape))
        weights = [WeightName(part.spec.name, name)]
        yield single(prefix + blueprint.stored(name, shape).key, shape, neighbour.dtype, weights, read)


def _stored_tied_heads(bundles: list[Bundle], listing: Listing) -> list[Bundle]:
    """Some files hold a tied head beside the embedding. transformers unties the two if they differ."""
    embedding = next(bundle for bundle in bundles if bundle.weights == (WeightName(LLM, "embed"),))

    def as_head(head: StoredTensor) -> Bundle:
        return replace(renamed(embedding, lambda _: head.key), dtype=head.dtype)

    return [as_head(tensor) for key, tensor in listing.items() if key.endswith(HEAD)]


def fallback_names(assembly: Assembly, part: StoredPart, conversions: Conversions) -> dict[str, str]:
    """From the stock class's names in memory to the part's. They differ if it is the language model of a VLM."""
    llm = assembly.llm
    is_taken_out = type(conversions.model.config) is not type(llm.config)
    decoder = conversions.decoder_prefix() if is_taken_out else ""
    names = {}
    for name in conversions.weights:
        own_name = conversions.untied(name)
        if is_taken_out and own_name.startswith(decoder):
            own_name = llm.body + own_name.removeprefix(decoder)
        if own_name in part.shapes:
            names[name] = own_name
    return names


def _fallback_bundles(
    part: StoredPart, own_names: Mapping[str, str], conversions: Conversions, listing: Listing
) -> list[Bundle]:
    def read(name: str) -> Tensor:
        return part.merged(own_names[name])(whole(part.shapes[own_names[name]]))

    def weights_of(loading: Loading) -> tuple[WeightName, ...]:
        return tuple(WeightName(part.spec.name, own_names[name]) for name in loading.names)

    def reverted(loading: Loading, stored: Listing, dtype: torch.dtype | None) -> dict[str, Tensor]:
        assert loading.converter is not None
        weights = {name: cast(read(name), dtype) for name in loading.names}
        tensors = conversions.reverted(loading.converter, weights, stored)
        return {key: cast(tensor, dtype) for key, tensor in tensors.items()}

    bundles = []
    converted: dict[Loading, dict[str, StoredTensor]] = defaultdict(dict)
    for key, tensor in listing.items():
        loading = conversions.loading(key)
        if not all(name in own_names for name in loading.names):
            continue
        if loading.converter:
            converted[loading][key] = tensor
            continue
        (name,) = loading.names
        if tensor.shape != part.shapes[own_names[name]]:
            raise Misfit(f"{key} has another shape than the model's {name}")
        bundles.append(single(key, tensor.shape, tensor.dtype, weights_of(loading), partial(read, name)))
    for loading, stored in converted.items():
        shapes = {key: tensor.shape for key, tensor in stored.items()}
        dtype = next(iter(stored.values())).dtype
        bundles.append(Bundle(shapes, dtype, weights_of(loading), partial(reverted, loading, stored)))

    in_files = {weight.name for bundle in bundles for weight in bundle.weights}
    for name in part.base_names():
        if name not in in_files and part.has_changed(name):
            raise Misfit(f"the files have no place for {name}")
    return bundles
