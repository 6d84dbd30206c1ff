"""Evens out the work of an encoder's replicas, and moves as little of it as that takes.

Work stays on its home replica while that has room, and else on the same machine. First, though, each machine hands its
excess to others in a few costly pieces. Otherwise many cheap ones would leave at the end, when no room is left.

No replica gets far ahead of its neighbours either. Those behind would collect all the cheap pieces, which take more
memory for their cost.
"""

import heapq
from bisect import bisect_right
from collections.abc import Sequence

from motley.schedule.packs import least_loaded

NOWHERE = -1  # in place of a replica or a machine
SLACK = 200  # rather than leave its machine, work takes a replica that is busier than the idlest by mean load / SLACK


class Balancer:
    """Loads carry over from one call to the next, so that replicas take turns at the leftovers.

    After each call, no two replicas are further apart than the costliest piece of work so far.
    """

    def __init__(self, machines: Sequence[int]) -> None:
        """`machines` gives each replica's."""
        self._loads = [0] * len(machines)
        self._replicas_by_load = [(0, replica) for replica in range(len(machines))]  # heaps, for `least_loaded`
        self._by_load_on: dict[int, list[tuple[int, int]]] = {}  # by machine
        for replica, machine in enumerate(machines):
            self._by_load_on.setdefault(machine, []).append((0, replica))

    def assign(self, costs: list[int], homes: list[int], machines: list[int]) -> list[int]:
        """A replica for each piece of work. The costliest stands first, and each has its home replica and machine."""
        loads = self._loads
        mean = (sum(loads) + sum(costs)) // len(loads)
        moved = self._move_excess(costs, machines, mean)
        replicas = []
        for number, (cost, home) in enumerate(zip(costs, homes, strict=True)):
            slack = min(mean // SLACK, costs[0] - cost)
            replica = self._away_from_home(moved.get(number, machines[number]), mean - cost, slack)
            has_home = home != NOWHERE and number not in moved
            if has_home and loads[home] + cost <= mean and loads[home] <= loads[replica] + cost:
                replica = home
            loads[replica] += cost
            replicas.append(replica)
        return replicas

    def _away_from_home(self, machine: int, most_load: int, slack: int) -> int:
        """The machine's idlest replica, if it has no more than `most_load` or is nearly the idlest of all."""
        idlest = least_loaded(self._replicas_by_load, self._loads)
        if machine not in self._by_load_on:
            return idlest
        nearby = least_loaded(self._by_load_on[machine], self._loads)
        return nearby if self._loads[nearby] <= max(most_load, self._loads[idlest] + slack) else idlest

    def _move_excess(self, costs: list[int], machines: list[int], mean: int) -> dict[int, int]:
        """The new machine of each piece that should leave its own. The busiest machines give to the idlest."""
        if len(self._by_load_on) == 1:
            return {}
        excess = {
            machine: sum(self._loads[replica] - mean for _, replica in replicas)
            for machine, replicas in self._by_load_on.items()
        }
        cheapest_first: dict[int, list[int]] = {machine: [] for machine in excess}
        for number in reversed(range(len(costs))):
            if machines[number] in excess:
                excess[machines[number]] += costs[number]
                cheapest_first[machines[number]].append(number)

        takers = [(amount, machine) for machine, amount in excess.items() if amount < 0]
        heapq.heapify(takers)
        moved = {}
        for giver in sorted(excess, key=excess.__getitem__, reverse=True):
            left, held = excess[giver], cheapest_first[giver]
            while left > 0 and held and takers:
                takers_excess, taker = takers[0]
                fitting = bisect_right(held, min(left, -takers_excess), key=costs.__getitem__)
                number = held.pop(max(fitting - 1, 0))
                if takers_excess + costs[number] >= left:  # the two would be no closer than they are
                    break
                moved[number] = taker
                left -= costs[number]
                heapq.heapreplace(takers, (takers_excess + costs[number], taker))
        return moved
