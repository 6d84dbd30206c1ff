"""The settings that trade speed for memory and leave the result alone. A run chooses those that are unset."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from motley.recipe.auto import section_of
from motley.recipe.schema import LLM, Llm, Recipe, Recompute, Train, key_of

MICRO_TOKENS = "train.micro_tokens"
RECOMPUTE = f"{LLM}.recompute"
OFFLOAD = f"{LLM}.offload"
DEFAULTS = {"micro_tokens": Train.micro_tokens, "recompute": Llm.recompute, "offload": Llm.offload}  # by last name
SMALLEST_FAST_PACK = 2048  # in tokens. Smaller ones leave a GPU idle, so they come after all else
SMALLEST_PACK = 512


def _keys(recipe: Recipe) -> list[str]:
    return [MICRO_TOKENS, OFFLOAD, *(f"{key_of(name)}.recompute" for name in recipe.modules())]


def with_unset_keys(recipe: Recipe, written: dict[str, Any]) -> Recipe:
    """Notes which of these settings the recipe's plain values lack. Offloading brings recomputation with it."""
    unset = tuple(key for key in _keys(recipe) if section_of(written, key).get(key.rpartition(".")[2]) is None)
    if recipe.llm.offload and RECOMPUTE in unset:
        recipe = replace(recipe, llm=replace(recipe.llm, recompute="blocks"))
    return replace(recipe, unset_keys=unset)


def drop_unset(values: dict[str, Any], unset_keys: tuple[str, ...]) -> None:
    """Takes out of a recipe's plain values those unset keys that still have their defaults."""
    for key in unset_keys:
        section = section_of(values, key)
        name = key.rpartition(".")[2]
        if section.get(name) == DEFAULTS[name]:
            del section[name]


def memory_settings(recipe: Recipe) -> dict[str, Any]:
    """Their values, by dotted key."""
    recomputes = {f"{key_of(name)}.recompute": module.recompute for name, module in recipe.modules().items()}
    return {MICRO_TOKENS: recipe.train.micro_tokens, **recomputes, OFFLOAD: recipe.llm.offload}


def leaner_recipes(recipe: Recipe, longest: int) -> list[Recipe]:
    """What to try, in this order, if the recipe runs out of memory. They differ from it in unset keys alone.

    `longest` is the length of the longest sample. It has a pack to itself, so smaller packs would save nothing.
    """
    ladder = list(_ladder(recipe, longest))
    position = ladder.index(recipe) if recipe in ladder else -1
    return ladder[position + 1 :]


def _ladder(recipe: Recipe, longest: int) -> Iterator[Recipe]:
    """From the fastest settings to the leanest: each kind of recomputation, with ever smaller packs."""
    sizes = [recipe.train.micro_tokens]
    if MICRO_TOKENS in recipe.unset_keys:
        sizes = [Train.micro_tokens]
        while sizes[-1] > max(longest, SMALLEST_PACK):
            sizes.append(max(sizes[-1] // 2, longest, SMALLEST_PACK))
    fast_sizes = [size for size in sizes if size >= SMALLEST_FAST_PACK] or sizes

    *others, leanest = _recomputations(recipe)
    for variant in others:
        yield from (_with_packs(variant, size) for size in fast_sizes)
    yield from (_with_packs(leanest, size) for size in sizes)


def _recomputations(recipe: Recipe) -> list[Recipe]:
    levels: list[tuple[Recompute, bool]] = [("none", False), ("selective", False), ("blocks", False), ("blocks", True)]
    variants: list[Recipe] = []
    for recompute, offload in levels:
        llm = recipe.llm
        if RECOMPUTE in recipe.unset_keys:
            llm = replace(llm, recompute=recompute)
        if OFFLOAD in recipe.unset_keys:
            llm = replace(llm, offload=offload)
        encoders = dict(recipe.encoders)
        for name, encoder in recipe.encoders.items():
            if encoder.train != "frozen" and f"{key_of(name)}.recompute" in recipe.unset_keys:
                encoders[name] = replace(encoder, recompute=recompute)
        variant = replace(recipe, llm=llm, encoders=encoders)
        if variant not in variants and not (llm.offload and llm.recompute == "none"):
            variants.append(variant)
    return variants


def _with_packs(recipe: Recipe, micro_tokens: int) -> Recipe:
    return replace(recipe, train=replace(recipe.train, micro_tokens=micro_tokens))
