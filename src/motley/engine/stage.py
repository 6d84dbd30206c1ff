"""The LLM's share of a step, on one rank of one pipeline stage."""

import torch
from torch import Tensor

from motley.engine.collate import HostPack, StepInputs
from motley.engine.part import Part
from motley.engine.world import World
from motley.kernels.documents import Documents, put
from motley.models.inputs import Features, PackInputs, Targets
from motley.parallel.groups import InFlight
from motley.schedule.actions import Transfer


class Stage:
    def __init__(self, part: Part, width: int, world: World) -> None:
        self.part, self.mesh, self.device = part, part.mesh, world.device
        self._nothing = torch.empty((0, width), dtype=world.dtype, device=world.device)
        self._inputs: dict[int, InFlight] = {}  # by microbatch, as the next three
        self._outputs: dict[int, Tensor] = {}
        self._output_gradients: dict[int, InFlight] = {}
        self._input_gradients: dict[int, Tensor] = {}
        self._latest: dict[int, InFlight] = {}  # by link

    def forward(self, microbatch: int, step: StepInputs, features: tuple[Features, ...]) -> Tensor | None:
        """This rank's share of the step's loss, if it has one."""
        pack = step.packs[microbatch]
        learning, targets = torch.is_grad_enabled(), None
        if pack.targets is not None:
            rows, ids = put(pack.targets, self.device)
            targets = Targets(rows, ids, 1 / max(step.supervised, 1))
        documents, positions = Documents.of(pack.lengths, self.device), put(pack.positions, self.device)
        if pack.ids is not None:
            inputs = put(pack.ids, self.device)
        else:
            inputs = (
                (self._inputs[microbatch] if learning else self._inputs.pop(microbatch)).wait().requires_grad_(learning)
            )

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
        self._outputs.pop(microbatch).backward(arriving.wait() if arriving else None)
        if (received := self._inputs.pop(microbatch, None)) is not None:
            assert received.rows.grad is not None
            self._input_gradients[microbatch] = received.rows.grad

    def transfer(self, action: Transfer, packs: list[HostPack]) -> None:
        def rows(microbatch: int | None) -> int:
            return 0 if microbatch is None else len(packs[microbatch].positions) // self.mesh.tp.size

        if (before := self._latest.get(action.stage)) is not None:
            before.wait()
        onward, back, outgoing = rows(action.forward), rows(action.backward), self._nothing
        if action.stage == self.mesh.seat.stage:
            if action.forward is not None:
                keep = self._outputs.__getitem__ if torch.is_grad_enabled() else self._outputs.pop
                outgoing = keep(action.forward).detach()
            flight = self.mesh.following.trade(outgoing, (0, onward), (0, back))
            if action.backward is not None:
                self._output_gradients[action.backward] = flight
        else:
            if action.backward is not None:
                outgoing = self._input_gradients.pop(action.backward)
            flight = self.mesh.previous.trade(outgoing, (back, 0), (onward, 0))
            if action.forward is not None:
                self._inputs[action.forward] = flight
        self._latest[action.stage] = flight

    def close_step(self) -> None:
        while self._latest:
            self._latest.popitem()[1].wait()
