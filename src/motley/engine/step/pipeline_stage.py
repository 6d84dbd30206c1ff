"""The LLM's share of a step, on one rank of one pipeline stage."""

from collections import defaultdict, deque
from functools import partial

import numpy as np
import torch
from torch import Tensor

from motley.engine.input.collate import StepInputs
from motley.engine.input.packs import HostPack
from motley.engine.model.part import Part
from motley.engine.runtime.world import World
from motley.kernels.documents import to_device
from motley.kernels.loss import unit_gradient
from motley.models.llm.inputs import Features, Sequences, Targets, TokenCounts
from motley.parallel.collectives import all_reduce, name_of
from motley.parallel.groups import InFlight
from motley.schedule.actions import Transfer
from motley.schedule.timeline import PIPELINE


class PipelineStage:
    def __init__(self, part: Part, number: int, widths: tuple[int, int], world: World) -> None:
        """`widths` are those of the rows that it receives, and of those that it sends on."""
        self.part = part
        self.number = number
        self.mesh = part.mesh
        self.device = world.device
        self._is_last = number == self.mesh.grid.stages - 1
        self._wait = partial(world.stopwatch.waiting, PIPELINE)
        self._no_inputs, self._no_outputs = (
            torch.empty((0, width), dtype=world.dtype, device=world.device) for width in widths
        )
        self._inputs: dict[int, InFlight] = {}  # by microbatch, as the next three
        self._outputs: dict[int, Tensor] = {}
        self._output_gradients: dict[int, InFlight] = {}
        self._input_gradients: dict[int, Tensor] = {}
        self._in_flight: dict[int, deque[InFlight]] = defaultdict(deque)  # by link
        self.logged: dict[int, dict[str, Tensor]] = {}  # by microbatch: what the objective logged in the latest step

    def forward(self, microbatch: int, step: StepInputs, features: tuple[Features, ...]) -> Tensor | None:
        """Returns this rank's share of the step's loss, if it has one."""
        pack = step.packs[microbatch]
        training = torch.is_grad_enabled()
        if microbatch == 0:
            self.part.begin_step(len(step.packs))
            self.logged = {}
        targets = self._targets(pack, step) if self._is_last else None
        token_counts = TokenCounts(pack.real, step.tokens) if training else None
        pack_inputs = pack.on_device(self.device, features, targets, token_counts)

        output, router_loads = self.part.network(self._input(microbatch, pack), pack_inputs)
        if self.part.routers:
            self.part.routers.add(router_loads)
        if training or not self._is_last:
            self._outputs[microbatch] = output
        if targets is None or self.mesh.tp.index > 0:  # all tensor ranks have the same results
            return None
        self.logged[microbatch] = targets.logged
        return output.detach()

    def backward(self, microbatch: int, last: bool) -> None:
        gradient = unit_gradient(self.device) if self._is_last else self._wait(self._output_gradients.pop(microbatch))
        with self.part.backward_pass(last):
            self._outputs.pop(microbatch).backward(gradient)
        if self.number > 0:
            input_gradient = self._inputs.pop(microbatch).rows.grad
            assert input_gradient is not None
            self._input_gradients[microbatch] = input_gradient

    def transfer(self, action: Transfer, packs: list[HostPack]) -> None:
        """Takes part in a transfer between `action.stage` and the next: activations go on, and gradients come back."""
        if action.stage not in (self.number - 1, self.number):
            return
        grid = self.mesh.grid
        in_flight = self._in_flight[action.stage]
        if len(in_flight) == grid.transfers_ahead(action.stage):
            self._wait(in_flight.popleft())

        if action.stage == self.number:
            outgoing = self._activations_to_send(action.forward)
            arriving, arrivals = action.backward, self._output_gradients
        else:
            outgoing = self._no_inputs if action.backward is None else self._input_gradients.pop(action.backward)
            arriving, arrivals = action.forward, self._inputs
        incoming_rows = 0 if arriving is None else len(packs[arriving].positions) // self.mesh.tp.size

        link = self.mesh.links[action.stage % grid.pp]
        peer = 1 - link.index
        send_counts, receive_counts = [0, 0], [0, 0]
        send_counts[peer] = len(outgoing)
        receive_counts[peer] = incoming_rows
        in_flight.append(link.all_to_all(outgoing, send_counts, receive_counts))
        if arriving is not None:
            arrivals[arriving] = in_flight[-1]

    def close_step(self) -> None:
        while self._in_flight:
            _, transfers = self._in_flight.popitem()
            for transfer in transfers:
                self._wait(transfer)

    def _targets(self, pack: HostPack, step: StepInputs) -> Targets:
        rows, ids = to_device(pack.targets, self.device)
        cp = self.mesh.cp
        ends = np.cumsum(pack.lengths)
        sequences = Sequences(ends[ends <= pack.real], cp.index * len(pack.ids), cp.size, self._sum_over_context)
        values = {name: to_device(array, self.device) for name, array in pack.values.items()}
        return Targets(rows, ids, step.objective, 1 / max(step.denominator, 1), sequences, values, logged={})

    def _sum_over_context(self, values: Tensor) -> Tensor:
        return all_reduce(values, name_of(self.mesh.cp)) if self.mesh.cp.size > 1 else values

    def _input(self, microbatch: int, pack: HostPack) -> Tensor:
        if self.number == 0:
            return to_device(pack.ids, self.device)
        if torch.is_grad_enabled():  # it is kept for its gradient
            return self._wait(self._inputs[microbatch]).requires_grad_()
        return self._wait(self._inputs.pop(microbatch))

    def _activations_to_send(self, microbatch: int | None) -> Tensor:
        if microbatch is None:
            return self._no_outputs
        if torch.is_grad_enabled():  # they are kept for the backward pass
            return self._outputs[microbatch].detach()
        return self._outputs.pop(microbatch)
