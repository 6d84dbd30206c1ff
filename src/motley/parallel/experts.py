"""Expert parallelism: rows travel to the ranks that hold their experts, and their weighted sums travel back.

The backward pass is written out, to put its exchanges behind the recomputation and behind the weights' gradients. In
the forward pass only a shared expert hides one. Sending the tokens in two chunks would hide more, but its smaller
matmuls and further launches cost as much.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from motley.kernels.moe.experts import ExpertMlps, GradientFactors, Runs, weight_gradient
from motley.kernels.moe.rows import collect_rows, spread_rows
from motley.kernels.multiprocessors import beside_collectives
from motley.models.parallel_hooks import ParallelHooks
from motley.parallel import collectives
from motley.parallel.expert_routes import Arrivals, plan_departures
from motley.parallel.groups import Group, InFlight
from motley.parallel.mesh import Mesh
from motley.recipe.schema import Recompute


class ExpertParallelHooks(ParallelHooks):
    def __init__(self, mesh: Mesh, experts: int) -> None:
        self.mesh = mesh  # its groups' names are valid only while they live
        self.slices = collectives.name_of(mesh.slices) if mesh.slices.size > 1 else None
        self.experts = experts
        self.exchanges_rows = mesh.ep.size > 1

    def sum_over_slices(self, counts: Tensor) -> Tensor:
        return collectives.all_reduce(counts, self.slices) if self.slices else counts

    def start_experts(
        self, mlps: ExpertMlps, rows: Tensor, choices: Tensor, weights: Tensor, recompute: Recompute
    ) -> Callable[[], Tensor]:
        exchange = _Exchange(self.mesh.ep, mlps, self.experts, recompute)
        link = _Start.apply(exchange, choices, rows, weights, *mlps.trainable())
        return partial(_Finish.apply, exchange, link)


class _Exchange:
    """One microbatch in one block.

    For the backward pass it keeps the rows that it received and the experts' activations. Under `selective` it keeps
    only those rows. Under `blocks` it keeps the rank's own rows, which are fewer, and sends them again.
    """

    def __init__(self, group: Group, mlps: ExpertMlps, experts: int, recompute: Recompute) -> None:
        self._group = group
        self._mlps = mlps
        self._experts = experts
        self._recompute = recompute
        self._flights: dict[str, InFlight] = {}
        self._kept_rows: Tensor | None = None
        self._kept_activations: tuple[Tensor, ...] = ()

    def start(self, rows: Tensor, choices: Tensor, weights: Tensor) -> None:
        runs = self._dispatch(rows, choices, weights)
        self._mlps.await_weights()
        self._arrivals = arrivals = Arrivals.of(self._take("labels"), runs)
        received = self._take("rows")
        self._kept_rows = rows.detach() if self._recompute == "blocks" else received
        if not len(received):
            self._send_back("results", received)
            return
        activations = self._mlps.activate(self._for_experts(received), runs)
        if self._recompute == "none":
            self._kept_activations = activations
        results = self._mlps.outputs(activations, runs)
        self._send_back("results", collect_rows(results, arrivals.places, arrivals.weights))

    def finish(self) -> Tensor:
        return collect_rows(self._take("results"), self._departures.places)

    def _dispatch(self, rows: Tensor, choices: Tensor, weights: Tensor) -> Runs:
        """Tells each rank how much it will get, and starts to send that."""
        ranks = self._group.size
        self._departures, labels, outgoing = plan_departures(choices, weights, self._experts, ranks)
        incoming = self._group.all_to_all(outgoing, [1] * ranks, [1] * ranks).wait()  # [ranks, 1 + its experts]
        on_host = torch.stack([outgoing, incoming]).to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if rows.is_cuda else None

        # This keeps the device busy during the block's one wait for it.
        ends = incoming[:, 1:].sum(dim=0).cumsum(0, dtype=torch.int32)
        buffer = spread_rows(rows, self._departures.places, self._departures.most_rows)
        if copied:
            copied.synchronize()

        sent, received = on_host.numpy()
        self._send_counts: list[int] = sent[:, 0].tolist()
        self._receive_counts: list[int] = received[:, 0].tolist()
        self._send("labels", labels)
        self._send("rows", buffer)
        return Runs(received[:, 1:].sum(axis=0).tolist(), ends)

    def start_backward(self, gradient: Tensor) -> None:
        places, count = self._departures.places, sum(self._send_counts)
        if self._recompute == "blocks":
            self._send("rows", spread_rows(self._take_kept_rows(), places, count))
        self._send("gradients", spread_rows(gradient, places, count))

    def finish_backward(self) -> tuple[Tensor | None, ...]:
        """The gradients of the rows, of the router's weights, and of the experts' weights."""
        self._mlps.await_weights()
        weights = self._mlps.trainable()
        d_expert_weights: list[Tensor | None] = [None] * len(weights)
        for number, (dy, x) in enumerate(self._experts_backward()):
            if weights[number].requires_grad:
                with beside_collectives(is_running=number == 0):
                    d_expert_weights[number] = weight_gradient(weights[number], dy, x, self._arrivals.runs)
        d_rows = collect_rows(self._take("row gradients"), self._departures.places)
        d_router_weights = self._take("weight gradients").gather(0, self._departures.place_of_choice)
        return d_rows, d_router_weights, *d_expert_weights

    def _experts_backward(self) -> list[GradientFactors]:
        """Starts to send the gradients back. Returns what the gradients of the experts' weights are made of."""
        arrivals, runs = self._arrivals, self._arrivals.runs
        received = self._take("rows") if self._recompute == "blocks" else self._take_kept_rows()
        if not len(received):
            self._send_back("weight gradients", arrivals.weights)
            self._send_back("row gradients", self._take("gradients"))
            return []
        inputs = self._for_experts(received)
        del received
        with beside_collectives():  # the gradients are arriving
            activations = self._kept_activations or self._mlps.activate(inputs, runs)
        self._kept_activations = ()

        d_outputs = self._for_experts(self._take("gradients"))
        gradients = self._mlps.backward(d_outputs, activations, arrivals.sorted_weights(), runs)
        d_inputs = self._mlps.input_gradient(gradients.projections, runs)
        self._send_back("weight gradients", arrivals.by_choice(gradients.router_weights))
        self._send_back("row gradients", collect_rows(d_inputs, arrivals.places))
        return self._mlps.gradient_factors(inputs, d_outputs, gradients, runs)

    def _take_kept_rows(self) -> Tensor:
        """Autograd holds this object until the whole backward pass is over, so it lets go of them here."""
        rows, self._kept_rows = self._kept_rows, None
        assert rows is not None
        return rows

    def _for_experts(self, received: Tensor) -> Tensor:
        return spread_rows(received, self._arrivals.places, self._arrivals.inputs)

    def _send(self, name: str, buffer: Tensor) -> None:
        outgoing = buffer[: sum(self._send_counts)]
        self._flights[name] = self._group.all_to_all(outgoing, self._send_counts, self._receive_counts)

    def _send_back(self, name: str, outgoing: Tensor) -> None:
        self._flights[name] = self._group.all_to_all(outgoing, self._receive_counts, self._send_counts)

    def _take(self, name: str) -> Tensor:
        return self._flights.pop(name).wait()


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
