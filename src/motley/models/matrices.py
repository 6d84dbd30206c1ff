"""Which of a part's weights are the matrices of its hidden layers, which Muon orthogonalises."""

from collections.abc import Iterator

from torch import nn
from transformers.pytorch_utils import Conv1D

from motley.models.blocks.moe import Experts
from motley.models.connectors.connector import Connector
from motley.models.linear import Linear
from motley.models.part_spec import PartSpec


def hidden_matrices(spec: PartSpec) -> dict[str, int]:
    """By their names in checkpoints, with the number of matrices that each stacks: one, or one for each expert.

    They are the linear layers and experts of the blocks and of a connector, with their adapters, but without routers.
    """
    network = spec.skeleton()
    roots = [network] if isinstance(network, Connector) else network.blocks()
    counts = {parameter: count for root in roots for parameter, count in _matrices_in(root)}
    return {
        f"{spec.name}.{spec.blueprint.stable_name(name)}": counts[parameter]
        for name, parameter in network.named_parameters()
        if parameter in counts
    }


def _matrices_in(module: nn.Module) -> Iterator[tuple[nn.Parameter, int]]:
    for parameter in module.parameters(recurse=False):
        if count := _count(module, parameter):
            yield parameter, count
    for name, child in module.named_children():
        if not _is_router(module, name):
            yield from _matrices_in(child)


def _count(owner: nn.Module, parameter: nn.Parameter) -> int:
    if isinstance(owner, Experts):
        return owner.count
    if isinstance(owner, Linear | nn.Linear | Conv1D) and parameter.ndim == 2:
        return 1
    is_transformers_experts = type(owner).__name__.endswith("Experts") and parameter.ndim == 3
    return len(parameter) if is_transformers_experts else 0


def _is_router(parent: nn.Module, name: str) -> bool:
    """transformers' routers may be plain linear layers. One that is called a gate stands beside the experts."""
    return "router" in name or (name.endswith("gate") and hasattr(parent, "experts"))
