"""The LLM's share of a step, on one rank of one pipeline stage."""

from collections import defaultdict, deque
from functools import partial

import torch
from torch import Tensor

from motley.engine.input.collate import HostPack, StepInputs
from motley.engine.model.part import Part
from motley.engine.runtime.world import World
from motley.kernels.documents import Documents, to_device
from motley.models.llm.inputs import Features, PackInputs, Targets
from motley.parallel.groups import InFlight
from motley.schedule.actions import Transfer
from motley.schedule.timeline import PIPELINE


class PipelineStage:
    def __init__(self, part: Part, number: int, width: int, world: World) -> None:
        self.part, self.number, self.mesh, self.device = part, number, part.mesh, world.device
        self._waiting = partial(world.stopwatch.waiting, PIPELINE)
        self._nothing = torch.empty((0, width), dtype=world.dtype, device=world.device)
        self._inputs: dict[int, InFlight] = {}  # by microbatch, as the next three
        self._outputs: dict[int, Tensor] = {}
        self._output_gradients: dict[int, InFlight] = {}
        self._input_gradients: dict[int, Tensor] = {}
        self._flights: dict[int, deque[InFlight]] = defaultdict(deque)  # by link

    def forward(self, microbatch: int, step: StepInputs, features: tuple[Features, ...]) -> Tensor | None:
        """This rank's share of the step's loss, if it has one."""
        pack = step.packs[microbatch]
        if microbatch == 0:
            self.part.expect(len(step.packs))
        learning, targets = torch.is_grad_enabled(), None
        if pack.targets is not None and self.number == self.mesh.grid.stages - 1:
            rows, ids = to_device(pack.targets, self.device)
            targets = Targets(rows, ids, 1 / max(step.supervised, 1))
        documents, positions = Documents.of(pack.lengths, self.device), to_device(pack.positions, self.device)
        if pack.ids is not None and self.number == 0:
            inputs = to_device(pack.ids, self.device)
        else:
            arriving = self._inputs[microbatch] if learning else self._inputs.pop(microbatch)
            inputs = self._waiting(arriving).requires_grad_(learning)

        tokens = (pack.real, step.tokens) if learning else None
        output = self.part.network(
            inputs, PackInputs(documents, positions, pack.document_lengths, features, targets, tokens)
        )
        if learning or targets is None:
            self._outputs[microbatch] = output
        return output.detach() if targets is not None and self.mesh.tp.index == 0 else None

    def backward(self, microbatch: int, last: bool) -> None:
        arriving = self._output_gradients.pop(microbatch, None)
        self.part.before_backward(last)
        self._outputs.pop(microbatch).backward(self._waiting(arriving) if arriving else None)
        if (received := self._inputs.pop(microbatch, None)) is not None:
            assert received.rows.grad is not None
            self._input_gradients[microbatch] = received.rows.grad

    def transfer(self, action: Transfer, packs: list[HostPack]) -> None:
        def rows(microbatch: int | None) -> int:
            return 0 if microbatch is None else len(packs[microbatch].positions) // self.mesh.tp.size

        if action.stage not in (self.number - 1, self.number):
            return
        flights, grid = self._flights[action.stage], self.mesh.grid
        if len(flights) == grid.transfers_ahead(action.stage):
            self._waiting(flights.popleft())
        link, outgoing = self.mesh.links[action.stage % grid.pp], self._nothing
        if action.stage == self.number:
            if action.forward is not None:
                keep = self._outputs.__getitem__ if torch.is_grad_enabled() else self._outputs.pop
                outgoing = keep(action.forward).detach()
            expected, arrivals = action.backward, self._output_gradients
        else:
            if action.backward is not None:
                outgoing = self._input_gradients.pop(action.backward)
            expected, arrivals = action.forward, self._inputs
        sends, receives = ((0, count) if link.index == 0 else (count, 0) for count in (len(outgoing), rows(expected)))
        flights.append(link.all_to_all(outgoing, sends, receives))
        if expected is not None:
            arrivals[expected] = flights[-1]

    def close_step(self) -> None:
        while self._flights:
            for flight in self._flights.popitem()[1]:
                self._waiting(flight)
