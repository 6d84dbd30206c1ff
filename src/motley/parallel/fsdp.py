"""FSDP and HSDP over a module's `dp × cp` ranks: when each unit is gathered, freed and reduced. Gradients are summed.

Each layer is a unit, and its routed experts another, on their own ranks. While a layer runs, the next one's weights
arrive, and in the backward pass the gradients of the one before leave. What lies outside the layers, such as the
embedding and the head, is gathered once a step and reduced once a step.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from motley import private_apis
from motley.models.blueprint import Network, expert_modules
from motley.parallel.fsdp_unit import ShardedParameter, Unit
from motley.parallel.mesh import FsdpGroups, Mesh

Units = tuple[Unit, ...]  # of one layer


def drop_elements(network: Network) -> dict[str, torch.Size]:
    """Empties the parameters on the meta device, so that the whole network never has memory. Returns their shapes."""
    shapes = {}
    for name, parameter in network.named_parameters():
        shapes[name] = parameter.shape
        parameter.data = parameter.new_empty(0)
    return shapes


class FullSharding:
    def __init__(self, network: Network, mesh: Mesh, shapes: dict[str, torch.Size]) -> None:
        """`shapes` are from `drop_elements`. Since then, the network has moved to its device."""
        is_sharded = max(mesh.weights.shard.size, mesh.experts.shard.size) > 1
        self.reshard = mesh.grid.reshard and is_sharded
        self._shard_gradients = mesh.grid.shard_gradients
        self._shapes = {parameter: shapes[name] for name, parameter in network.named_parameters()}
        self.parameters: dict[nn.Parameter, ShardedParameter] = {}

        self._behind_exchange: set[Unit] = set()
        blocks = list(dict.fromkeys(network.blocks()))
        uses = Counter(parameter for _, parameter in network.named_parameters(remove_duplicate=False))
        self.layers = [self._layer_units(block, mesh, uses) for block in blocks]
        self._tail = self._unit(network.after_blocks() if blocks else [], mesh.weights)
        self._root = self._unit(network.parameters(), mesh.weights)
        self.units = [self._root, *(unit for layer in self.layers for unit in layer), self._tail]

        network.register_forward_pre_hook(self._before_network)
        for number, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(self._before_layer, number), prepend=True)
            block.register_forward_hook(partial(self._after_layer, number))

        self._calls = 0  # of layers, in all forward passes so far
        self._called_last: Units = ()  # in this forward pass
        # Of the backward pass under way:
        self._is_last = False
        self._in_backward: Units = ()
        self._reached_call = 0
        self._unfinished: dict[Unit, None] = {}  # an ordered set of those that still need their last reduction
        self._scattering: list[Unit] = []

    def _layer_units(self, block: nn.Module, mesh: Mesh, uses: Counter[nn.Parameter]) -> Units:
        """A weight that is used outside the layer too is left to the root."""
        expert_weights = [parameter for module in expert_modules(block) for parameter in module.parameters()]
        experts = self._unit(expert_weights, mesh.experts)
        for module in expert_modules(block):
            if mesh.ep.size > 1 and hasattr(module, "await_weights"):
                module.await_weights = experts.gather  # type: ignore[assignment]
                self._behind_exchange.add(experts)
        uses_here = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
        only_here = [parameter for parameter, count in uses_here.items() if count == uses[parameter]]
        dense = self._unit(only_here, mesh.weights)
        return tuple(unit for unit in (dense, experts) if unit.parameters)

    def _unit(self, parameters: Iterable[nn.Parameter], groups: FsdpGroups) -> Unit:
        """Of those of the parameters that no other unit has."""
        free = [parameter for parameter in parameters if parameter not in self.parameters]
        for parameter in free:
            self.parameters[parameter] = ShardedParameter(parameter, self._shapes[parameter], groups)
        return Unit([self.parameters[parameter] for parameter in free], groups)

    def _before_network(self, *_: Any) -> None:
        self._called_last = ()
        self._root.gather()

    def _before_layer(self, number: int, *_: Any) -> None:
        following = self.layers[number + 1] if number + 1 < len(self.layers) else (self._tail,)
        self._gather(self.layers[number], prefetch=following)

    def _gather(self, units: Units, prefetch: Units) -> None:
        """Experts are awaited once their rows are on the way. If a rank holds them whole, it rounds them only then."""
        for unit in (*units, *prefetch):
            if unit.groups.shard.size > 1 or unit not in self._behind_exchange:
                unit.start_gather()
        for unit in units:
            if unit not in self._behind_exchange:
                unit.gather()

    def _after_layer(self, number: int, _block: nn.Module, _inputs: Any, outputs: Any) -> None:
        layer = self.layers[number]
        self._calls += 1
        results = [value for value in private_apis.tree_leaves(outputs) if _needs_gradient(value)]
        for result in results:
            result.register_hook(partial(self._before_layer_backward, self._calls, layer, self._called_last))
        if results:
            self._called_last = layer
        if self.reshard:
            _free(layer)
        if number + 1 == len(self.layers):
            self._tail.gather()

    @contextmanager
    def backward_pass(self, last: bool) -> Iterator[None]:
        """The network's backward pass runs inside. After the step's `last`, call `finish_gradients`."""
        self._is_last = last
        self._in_backward = ()
        self._reached_call = self._calls + 1
        self._unfinished |= dict.fromkeys([self._tail, self._root])
        yield
        self._end_layer_backward()
        if last:
            self._reduce(list(self._unfinished))

    def _before_layer_backward(self, call: int, layer: Units, earlier: Units, _gradient: Tensor) -> None:
        """Autograd runs the latest operations first. So once it reaches a layer's result, it is done with all later."""
        if call >= self._reached_call:  # this is a further result of a layer that has begun
            return
        if self._is_last and self._reached_call > self._calls:
            self._reduce([self._tail])
        self._reached_call = call
        self._end_layer_backward()
        self._gather(layer, prefetch=earlier)
        self._in_backward = layer

    def _end_layer_backward(self) -> None:
        layer, self._in_backward = self._in_backward, ()
        if self.reshard:
            _free(layer)
        self._unfinished |= dict.fromkeys(layer)
        due = [unit for unit in layer if self._is_last or (self._shard_gradients and unit.groups.shard.size > 1)]
        self._reduce(due)

    def _reduce(self, units: list[Unit]) -> None:
        """The reduction before is awaited first, which bounds the memory of whole gradients."""
        if not units:
            return
        self._end_reductions()
        for unit in units:
            unit.start_reduce_scatter(self._is_last)
            if self._is_last:
                del self._unfinished[unit]
        self._scattering = units

    def _end_reductions(self) -> None:
        for unit in self._scattering:
            unit.end_reduce_scatter()
        self._scattering = []

    def finish_gradients(self) -> None:
        """From here on, each shard has its gradient."""
        self._end_reductions()
        for unit in self.units:
            unit.finish_gradients()

    def release(self) -> None:
        """Drop the gathered weights, which an update is about to outdate."""
        _free(self.units)


def _needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _free(units: Iterable[Unit]) -> None:
    for unit in units:
        unit.free()
