"""Which tokens go to which ranks of expert parallelism, and to which experts there.

A token is sent to a rank once, however many of its experts lie there. Its row travels with a label: for each of its
choices, the expert's number on that rank and the router's weight.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from motley.kernels.moe import sort_by_expert
from motley.kernels.moe.experts import Runs

NOWHERE = 2**31 - 1  # as a place for `spread_rows` and `collect_rows`


@dataclass(frozen=True)
class Departures:
    """Where its tokens stand among the rows that this rank sends, which are sorted by rank."""

    places: Tensor  # [tokens, ranks]
    place_of_choice: Tensor  # [tokens, top_k]

    @property
    def most_rows(self) -> int:
        """Only the device knows how many rows there are. The host knows this bound."""
        return len(self.places) * min(self.places.shape[1], self.place_of_choice.shape[1])


def plan_departures(choices: Tensor, weights: Tensor, experts: int, ranks: int) -> tuple[Departures, Tensor, Tensor]:
    """Also returns the labels, and what each rank is told first: its count of rows, and then each of its experts'.

    The labels are [most rows, 2, top_k] in fp32. A choice of another rank's expert has the number after the last.
    """
    tokens, top_k = choices.shape
    local_experts = experts // ranks
    chosen = choices.new_zeros((tokens, experts), dtype=torch.bool).scatter_(1, choices, True)
    chosen = chosen.view(tokens, ranks, local_experts)
    goes = chosen.any(dim=2)  # [tokens, ranks]
    counts = torch.cat([goes[:, :, None], chosen], dim=2).sum(dim=0)

    numbered = goes.T.flatten().cumsum(0, dtype=torch.int32).view(ranks, tokens).T - 1
    place_of_choice = numbered.gather(1, choices // local_experts).long()
    departures = Departures(numbered.masked_fill(~goes, NOWHERE).contiguous(), place_of_choice)

    labels = weights.new_zeros((departures.most_rows, 2, top_k))
    labels[:, 0].fill_(local_experts).scatter_(0, place_of_choice, (choices % local_experts).float())
    labels[:, 1].scatter_(0, place_of_choice, weights)
    return departures, labels, counts


@dataclass(frozen=True)
class Arrivals:
    """Where the rows that this rank has received stand among its experts' inputs, which are sorted by expert."""

    places: Tensor  # [rows, top_k]
    weights: Tensor  # [rows, top_k]
    runs: Runs

    @staticmethod
    def of(labels: Tensor, runs: Runs) -> "Arrivals":
        experts, weights = labels.unbind(1)
        _, places = sort_by_expert(experts.flatten(), len(runs.counts) + 1)  # other ranks' choices come last
        return Arrivals(places.view(experts.shape).int(), weights.contiguous(), runs)

    @property
    def inputs(self) -> int:
        """Of all experts together."""
        return sum(self.runs.counts)

    def sorted_weights(self) -> Tensor:
        """[inputs]."""
        weights = self.weights.new_empty(self.weights.numel())
        weights[self.places.flatten()] = self.weights.flatten()
        return weights[: self.inputs]

    def by_choice(self, sorted_values: Tensor) -> Tensor:
        """The inverse of `sorted_weights`. The entries of other ranks' choices mean nothing."""
        return sorted_values[self.places.clamp(max=self.inputs - 1)]
