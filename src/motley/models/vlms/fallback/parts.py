"""Telling a transformers model's tower and connector from its language model, by the names that its modules have."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torch import nn

Kind = Literal["tower", "connector", "unused"]

UNUSED = re.compile(r"audio|speech|sound|^generation_|^grounding|^vqmodel")  # no gradient of a text answer gets there
CONNECTOR = re.compile(r"projector|connector|(?<!vit_)merger|adapter|aligner|resampler|newline|separator")
VISION = re.compile(r"vision|visual|image|video|^patch_|^perception")


@dataclass(frozen=True)
class Parts:
    """The paths of modules, and of lone parameters. All that is under none of them is the language model."""

    tower: tuple[str, ...]
    connector: tuple[str, ...]  # some may lie within a tower, as Qwen's merger does
    unused: tuple[str, ...]

    @staticmethod
    def of(model: nn.Module) -> "Parts":
        found = dict(_classified(model, ""))

        def paths(wanted: Kind) -> tuple[str, ...]:
            return tuple(path for path, kind in found.items() if kind == wanted)

        return Parts(paths("tower"), paths("connector"), paths("unused"))

    def is_unused(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{path}.") for path in self.unused)


def _classified(module: nn.Module, prefix: str) -> Iterator[tuple[str, Kind]]:
    for name, member in _members(module):
        path = prefix + name
        if UNUSED.search(name):
            yield path, "unused"
        elif CONNECTOR.search(name):
            yield path, "connector"
        elif VISION.search(name) and isinstance(member, nn.Module) and layer_lists(member):
            yield path, "tower"
            yield from ((f"{path}.{inner}", "connector") for inner, _ in _members(member) if CONNECTOR.search(inner))
        elif VISION.search(name):
            yield path, "connector"
        elif isinstance(member, nn.Module) and not isinstance(member, nn.ModuleList):
            yield from _classified(member, f"{path}.")


def _members(module: nn.Module) -> list[tuple[str, nn.Module | nn.Parameter]]:
    return [*module.named_children(), *module.named_parameters(recurse=False)]


def layer_lists(module: nn.Module) -> list[nn.Module]:
    """The outermost lists of repeated layers in a module."""
    if isinstance(module, nn.ModuleList | nn.Sequential) and len({type(layer) for layer in module}) == 1:
        return [module]
    return [layers for child in module.children() for layers in layer_lists(child)]


def take_out(model: nn.Module, paths: tuple[str, ...]) -> nn.Module:
    """Removes these members from the model. Returns a module that holds just them, under the same paths."""
    holder = nn.Module()
    for path in paths:
        *parents, name = path.split(".")
        owner, new_owner = model, holder
        for parent in parents:
            if not hasattr(new_owner, parent):
                new_owner.add_module(parent, nn.Module())
            owner, new_owner = getattr(owner, parent), getattr(new_owner, parent)
        setattr(new_owner, name, getattr(owner, name))
        delattr(owner, name)
    return holder


def lend(holder: nn.Module, paths: tuple[str, ...], model: nn.Module) -> None:
    """Undoes `take_out` for the model's forward pass alone.

    The members become plain attributes. So they are none of the model's parameters, and FSDP does not shard them.
    """
    for path in paths:
        *parents, name = path.split(".")
        owner, borrower = holder, model
        for parent in parents:
            owner, borrower = getattr(owner, parent), getattr(borrower, parent)
        vars(borrower)[name] = getattr(owner, name)
