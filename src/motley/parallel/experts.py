"""Expert parallelism: rows travel to the ranks that hold their experts, and their weighted sums travel back.

Between machines a rank's tokens go in chunks, so that the experts work on one while the other is on its way. The
backward pass is written out, to put its exchanges behind the recomputation and behind the weights' gradients.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from motley.kernels.moe.experts import ExpertMlps, Runs, weight_gradient
from motley.kernels.moe.rows import collect_rows, spread_rows
from motley.kernels.multiprocessors import beside_collectives
from motley.models.parallel_hooks import ParallelHooks
from motley.parallel import collectives
from motley.parallel.expert_routes import Arrivals, Departures, plan_departures
from motley.parallel.groups import Group, InFlight
from motley.parallel.mesh import Mesh
from motley.recipe.schema import Recompute

MACHINE_RANKS = 8  # the most that are taken to share a machine


def exchange_chunks(ranks: int) -> int:
    """Within a machine, a second chunk's smaller matmuls and further launches cost as much as it hides."""
    return 1 if ranks <= MACHINE_RANKS else 2


class ExpertParallelHooks(ParallelHooks):
    def __init__(self, mesh: Mesh, experts: int) -> None:
        self.mesh = mesh  # its groups' names are valid only while they live
        self.slices = collectives.name_of(mesh.slices) if mesh.slices.size > 1 else None
        self.experts = experts
        self.chunks = exchange_chunks(mesh.ep.size)
        self.exchanges_rows = mesh.ep.size > 1

    def sum_over_slices(self, counts: Tensor) -> Tensor:
        return collectives.all_reduce(counts, self.slices) if self.slices else counts

    def start_experts(
        self, mlps: ExpertMlps, rows: Tensor, choices: Tensor, weights: Tensor, recompute: Recompute
    ) -> Callable[[], Tensor]:
        if not torch.is_grad_enabled():
            recompute = "blocks"  # which keeps the least
        exchange = _Exchange(self.mesh.ep, mlps, self.experts, self.chunks, recompute)
        link = _Start.apply(exchange, choices, rows, weights, *mlps.projections, mlps.down)
        return partial(_Finish.apply, exchange, link)


@dataclass
class _Chunk:
    """Some of this rank's tokens on their way, and the rows that it gets from the same chunk of all ranks."""

    group: Group
    tokens: slice
    departures: Departures
    send_counts: list[int]
    receive_counts: list[int]
    arrivals: Arrivals = field(init=False)
    received: Tensor | None = None  # these two are kept for the backward pass, unless it makes them again
    activations: tuple[Tensor, ...] = ()
    flights: dict[str, InFlight] = field(default_factory=dict)

    def send(self, name: str, outgoing: Tensor) -> None:
        outgoing = outgoing[: sum(self.send_counts)]
        self.flights[name] = self.group.all_to_all(outgoing, self.send_counts, self.receive_counts)

    def send_rows(self, name: str, rows: Tensor) -> None:
        """`rows` has one for each of the rank's tokens."""
        self.send(name, spread_rows(rows[self.tokens], self.departures.places, sum(self.send_counts)))

    def send_back(self, name: str, outgoing: Tensor) -> None:
        self.flights[name] = self.group.all_to_all(outgoing, self.receive_counts, self.send_counts)

    def take(self, name: str) -> Tensor:
        return self.flights.pop(name).wait()

    def for_experts(self, received: Tensor) -> Tensor:
        return spread_rows(received, self.arrivals.places, self.arrivals.inputs)


class _Exchange:
    """One pass of one block. It keeps the experts' activations, or the rows that it received, or only its own rows."""

    def __init__(self, group: Group, mlps: ExpertMlps, experts: int, chunks: int, recompute: Recompute) -> None:
        self._group = group
        self._mlps = mlps
        self._experts = experts
        self._chunk_count = chunks
        self._recompute = recompute
        self._chunks: list[_Chunk] = []
        self._rows: Tensor | None = None

    def start(self, rows: Tensor, choices: Tensor, weights: Tensor) -> None:
        self._rows = rows.detach() if self._recompute == "blocks" else None
        all_runs = self._dispatch(rows, choices, weights)
        self._mlps.await_weights()
        with beside_collectives(self._chunk_count > 1):
            for chunk, runs in zip(self._chunks, all_runs, strict=True):
                chunk.arrivals = Arrivals.of(chunk.take("labels"), runs)
                chunk.send_back("results", self._run_experts(chunk, chunk.take("rows")))

    def finish(self) -> Tensor:
        return self._collect("results")

    def _dispatch(self, rows: Tensor, choices: Tensor, weights: Tensor) -> list[Runs]:
        """Makes the chunks, and starts to send their rows."""
        ranks, chunks = self._group.size, self._chunk_count
        spans = [slice(len(rows) * number // chunks, len(rows) * (number + 1) // chunks) for number in range(chunks)]
        plans = [plan_departures(choices[span], weights[span], self._experts, ranks) for span in spans]
        outgoing = torch.stack([counts for _, _, counts in plans], dim=1)  # [ranks, chunks, 1 + a rank's experts]
        incoming = self._group.all_to_all(outgoing, [1] * ranks, [1] * ranks).wait()
        on_host = torch.stack([outgoing, incoming]).to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if rows.is_cuda else None

        # This keeps the device busy during the block's one wait for it.
        ends = incoming[:, :, 1:].sum(dim=0).cumsum(dim=1, dtype=torch.int32)
        buffers = [
            spread_rows(rows[span], departures.places, departures.most_rows)
            for span, (departures, _, _) in zip(spans, plans, strict=True)
        ]
        if copied:
            copied.synchronize()

        sent, received = on_host.numpy().transpose(0, 2, 3, 1)  # each [chunks, 1 + a rank's experts, ranks]
        for number, (departures, labels, _) in enumerate(plans):
            chunk = _Chunk(
                self._group, spans[number], departures, sent[number, 0].tolist(), received[number, 0].tolist()
            )
            chunk.send("labels", labels)
            chunk.send("rows", buffers[number])
            self._chunks.append(chunk)
        return [Runs(received[number, 1:].sum(axis=1).tolist(), ends[number].clone()) for number in range(chunks)]

    def _run_experts(self, chunk: _Chunk, received: Tensor) -> Tensor:
        """For each received row, the weighted sum of its experts' results."""
        if self._recompute != "blocks":
            chunk.received = received
        if not len(received):
            return received
        arrivals = chunk.arrivals
        activations = self._mlps.activate(chunk.for_experts(received), arrivals.runs)
        if self._recompute == "none":
            chunk.activations = activations
        return collect_rows(self._mlps.outputs(activations, arrivals.runs), arrivals.places, arrivals.weights)

    def _collect(self, name: str) -> Tensor:
        """For each of this rank's tokens, the sum of what the ranks have sent back under this name."""
        like = self._chunks[0].flights[name].rows
        sums = like.new_empty((self._chunks[-1].tokens.stop, like.shape[1]))
        for chunk in self._chunks:
            collect_rows(chunk.take(name), chunk.departures.places, out=sums[chunk.tokens])
        return sums

    def start_backward(self, gradient: Tensor) -> None:
        for chunk in self._chunks:
            if self._rows is not None:
                chunk.send_rows("rows", self._rows)
            chunk.send_rows("gradients", gradient)
        self._rows = None

    def finish_backward(self) -> tuple[Tensor | None, ...]:
        """The gradients of the rows, of the router's weights, and of the experts' weights."""
        weights = (*self._mlps.projections, self._mlps.down)
        totals: list[Tensor | None] = [None] * len(weights)
        self._mlps.await_weights()
        for chunk in self._chunks:
            with beside_collectives(self._chunk_count > 1):
                all_operands = self._experts_backward(chunk)
            for number, operands in enumerate(all_operands):
                if weights[number].requires_grad:
                    with beside_collectives(self._chunk_count > 1 or number == 0):
                        gradient = weight_gradient(weights[number], *operands, chunk.arrivals.runs)
                    totals[number] = _plus(totals[number], gradient)
            del all_operands  # before the next chunk's are made

        d_rows = self._collect("row gradients")
        d_weights = [
            chunk.take("weight gradients").gather(0, chunk.departures.place_of_choice) for chunk in self._chunks
        ]
        self._chunks = []  # autograd holds this object until the whole backward pass is over
        return d_rows, torch.cat(d_weights), *totals

    def _experts_backward(self, chunk: _Chunk) -> list[tuple[Tensor, Tensor]]:
        """Starts to send the chunk's gradients back. Returns, for each weight, the `dy` and `x` of its own gradient."""
        arrivals, runs = chunk.arrivals, chunk.arrivals.runs
        received = chunk.take("rows") if chunk.received is None else chunk.received
        if not len(received):
            chunk.send_back("weight gradients", arrivals.weights)
            chunk.send_back("row gradients", chunk.take("gradients"))
            return []
        inputs = chunk.for_experts(received)
        with beside_collectives():  # the gradients are arriving
            activations = chunk.activations or self._mlps.activate(inputs, runs)
        chunk.received, chunk.activations = None, ()

        d_outputs = chunk.for_experts(chunk.take("gradients"))
        gradients = self._mlps.backward(d_outputs, activations, arrivals.sorted_weights(), runs)
        d_inputs = self._mlps.input_gradient(gradients.projections, runs)
        chunk.send_back("weight gradients", arrivals.by_choice(gradients.router_weights))
        chunk.send_back("row gradients", collect_rows(d_inputs, arrivals.places))
        return [
            *((d_projection, inputs) for d_projection in gradients.projections),
            (d_outputs, gradients.weighted_products),
        ]


def _plus(total: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    return gradient if total is None or gradient is None else total + gradient


class _Start(torch.autograd.Function):
    """Its result is empty, and only links it to `_Finish`. What runs between the two overlaps in both passes."""

    @staticmethod
    def forward(ctx: Any, exchange: _Exchange, choices: Tensor, rows: Tensor, weights: Tensor, *_: Tensor) -> Tensor:
        ctx.exchange = exchange
        exchange.start(rows, choices, weights)
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _link: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.exchange.finish_backward()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: _Exchange, _link: Tensor) -> Tensor:
        ctx.exchange = exchange
        return exchange.finish()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        ctx.exchange.start_backward(gradient)
        return None, gradient.new_empty(0)
