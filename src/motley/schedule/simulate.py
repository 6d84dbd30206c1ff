"""Replays the ranks' lists as if every event blocked until all its ranks had arrived. Never part of a step."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from motley.schedule.actions import Action, ranks_of
from motley.schedule.topology import Topology


class Deadlock(Exception):
    pass


@dataclass(frozen=True)
class ActionTime:
    action: Action
    start: float
    end: float


def simulate(
    lists: Sequence[Sequence[Action]], topology: Topology, duration: Callable[[Action], float] = lambda _: 1.0
) -> list[ActionTime]:
    """When each event runs, in an order that the ranks could really take."""
    queues = [deque(actions) for actions in lists]
    clocks = [0.0] * len(queues)
    needed: dict[Action, set[int]] = {}
    arrived: dict[Action, set[int]] = defaultdict(set)
    free, spans = deque(range(len(queues))), []
    while free:
        rank = free.popleft()
        if not queues[rank]:
            continue
        action = queues[rank].popleft()
        if action not in needed:
            needed[action] = ranks_of(action, topology)
        arrived[action].add(rank)
        if arrived[action] == needed[action]:
            ranks = arrived.pop(action)
            start = max(clocks[member] for member in ranks)
            spans.append(ActionTime(action, start, start + duration(action)))
            for member in ranks:
                clocks[member] = spans[-1].end
            free += ranks
    if arrived:
        raise Deadlock("; ".join(f"{action} lacks {sorted(needed[action] - arrived[action])}" for action in arrived))
    return spans
