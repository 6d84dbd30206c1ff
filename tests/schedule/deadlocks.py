"""A check for deadlocks: replays the ranks' actions as if each blocked until all its ranks had arrived."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from motley.schedule.actions import Action
from motley.schedule.topology import Topology


class Deadlock(Exception):
    """Some ranks wait at an action that the others never reach."""


@dataclass(frozen=True)
class ActionTime:
    action: Action
    start: float
    end: float


def ranks_of(action: Action, topology: Topology) -> set[int]:
    """The ranks that take part in an action."""
    grids = topology.grids()
    return {rank for module, stage in action.roles() for rank in grids[module].stage(stage)}


def simulate(
    actions_by_rank: Sequence[Sequence[Action]],
    topology: Topology,
    duration: Callable[[Action], float] = lambda _: 1.0,
) -> list[ActionTime]:
    """When each action runs, in an order that the ranks could really take."""
    queues = [deque(actions) for actions in actions_by_rank]
    clocks = [0.0] * len(queues)
    participants: dict[Action, set[int]] = {}
    waiting: dict[Action, set[int]] = defaultdict(set)
    unblocked = deque(range(len(queues)))
    times = []
    while unblocked:
        rank = unblocked.popleft()
        if not queues[rank]:
            continue
        action = queues[rank].popleft()
        if action not in participants:
            participants[action] = ranks_of(action, topology)
        waiting[action].add(rank)
        if waiting[action] == participants[action]:
            ranks = waiting.pop(action)
            start = max(clocks[member] for member in ranks)
            end = start + duration(action)
            times.append(ActionTime(action, start, end))
            for member in ranks:
                clocks[member] = end
            unblocked += ranks
    if waiting:
        stuck = [f"{action} lacks {sorted(participants[action] - ranks)}" for action, ranks in waiting.items()]
        raise Deadlock("; ".join(stuck))
    return times
