"""Communication: the collectives that a module's ranks make, and what they take on a machine's links."""

import math
from typing import NamedTuple

import numpy as np

from motley.planner.cost.loads import ONE, Form
from motley.planner.hardware import Hardware
from motley.schedule.topology import Grid

GATHER, SCATTER, SUM, ALL_TO_ALL = OPERATIONS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
GROUPS = ("tp", "cp", "ep", "slices", "stage", "ends", "shard", "copies", "expert shard", "expert copies")
LAUNCH = 10e-6  # seconds, of any collective

# [operations, groups, 2, counts]: the calls that a rank makes, and the bytes that it hands to them.
Traffic = np.ndarray
SILENCE = np.zeros((len(OPERATIONS), len(GROUPS), 2, len(ONE)))


def message(operation: str, group: str, size: Form, calls: Form = ONE) -> Traffic:
    """`size` is that of all the calls together."""
    traffic = SILENCE.copy()
    traffic[OPERATIONS.index(operation), GROUPS.index(group)] = calls, size
    return traffic


class Reach(NamedTuple):
    """A group of ranks that lie `stride` apart."""

    size: int
    stride: int = 1


def groups_of(grid: Grid) -> dict[str, Reach]:
    """As `parallel.mesh.connect` makes them."""
    stage = grid.stage_size
    reaches = (
        Reach(grid.tp),
        Reach(grid.cp, grid.tp),
        Reach(grid.ep),
        Reach(grid.slices),
        Reach(stage),
        Reach(min(grid.pp, 2), max(stage * (grid.pp - 1), 1)),
        Reach(grid.shards, grid.tp),
        Reach(grid.replicate, grid.shards * grid.tp),
        Reach(grid.expert_shards, grid.ep),
        Reach(grid.expert_copies, stage // grid.expert_copies),
    )
    return dict(zip(GROUPS, reaches, strict=True))


class Links:
    def __init__(self, hardware: Hardware, world: int) -> None:
        self.hardware, self.one_node = hardware, world <= hardware.gpus_per_node
        self._prices: dict[Reach, np.ndarray] = {}

    def prices(self, reach: Reach) -> np.ndarray:
        """[operations, 2]: the seconds of a call, and of a byte handed to it."""
        if reach not in self._prices:
            self._prices[reach] = self._priced(reach) if reach.size > 1 else np.zeros((len(OPERATIONS), 2))
        return self._prices[reach]

    def _priced(self, reach: Reach) -> np.ndarray:
        """Gathers and scatters go round rings, through the ports of all members on a node. Sums may take a tree."""
        hardware, (size, stride) = self.hardware, reach
        near, far = hardware.node_gbps * 1e9, hardware.network_gbps * 1e9
        if self.one_node or hardware.gpus_per_node % (size * stride) == 0:
            together = size
        else:
            together = max(min(hardware.gpus_per_node // stride, size // 2), 1)
        nodes, ring = -(-size // together), near if together == size else min(near, together * far)
        hop, leap = hardware.node_latency_us * 1e-6, hardware.network_latency_us * 1e-6
        around = LAUNCH + (size - nodes) * hop + (nodes - 1) * leap
        tree = LAUNCH + 2 * ((together - 1) * hop + math.log2(nodes) * leap)
        direct = max((together - 1) / near, (size - together) / far) / size
        return np.array(
            [
                (around, (size - 1) / ring),
                (around, (size - 1) / size / ring),
                (tree, 2 * (size - 1) / size / ring),
                (LAUNCH + hop + (nodes > 1) * leap, direct),
            ]
        )

    def tariff(self, grid: Grid) -> np.ndarray:
        """[operations, groups, 2], for a module's traffic."""
        return np.stack([self.prices(reach) for reach in groups_of(grid).values()], axis=1)

    def between(self, size: float | np.ndarray, span: int) -> float | np.ndarray:
        """The seconds to send so many bytes to another rank of a run of `span`."""
        hardware = self.hardware
        if self.one_node or hardware.gpus_per_node % span == 0:
            return LAUNCH + hardware.node_latency_us * 1e-6 + size / (hardware.node_gbps * 1e9)
        return LAUNCH + hardware.network_latency_us * 1e-6 + size / (hardware.network_gbps * 1e9)


def seconds(traffic: Traffic, tariff: np.ndarray) -> Form:
    return tariff.ravel() @ traffic.reshape(-1, len(ONE))
