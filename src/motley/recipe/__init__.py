"""The typed recipe and its validation."""

from motley.recipe.files import RecipeLike, load, save
from motley.recipe.schema import Data, Encoder, Layout, Llm, Lora, Module, Projector, Recipe, Train

__all__ = [
    "Data", "Encoder", "Layout", "Llm", "Lora", "Module", "Projector", "Recipe", "RecipeLike", "Train", "load", "save",
]  # fmt: skip
