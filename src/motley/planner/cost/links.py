"""Collectives: how the cost model counts them, and how long they take on a machine's interconnect."""

import math
from typing import NamedTuple

import numpy as np

from motley.hardware.machine import Hardware
from motley.planner.cost.loads import ONE, Form
from motley.schedule.topology import Grid

GATHER = "all_gather"
SCATTER = "reduce_scatter"
SUM = "all_reduce"
ALL_TO_ALL = "all_to_all"  # pipeline transfers and feature exchanges are these too
COLLECTIVES = (GATHER, SCATTER, SUM, ALL_TO_ALL)
# A module's process groups, under their names in `parallel.mesh.Mesh`.
GROUPS = ("tp", "cp", "ep", "slices", "stage", "ends", "shard", "copies", "expert shard", "expert copies")
CALLS, BYTES = range(2)
LAUNCH_SECONDS = 10e-6  # of any collective

# [collectives, groups, 2, counts]: the `CALLS` that a rank makes, and the `BYTES` that it hands to them.
Traffic = np.ndarray
SILENCE = np.zeros((len(COLLECTIVES), len(GROUPS), 2, len(ONE)))


def message(kind: str, group: str, size: Form, calls: Form = ONE) -> Traffic:
    """The traffic of one kind of collective in one group. `size` is the bytes of all the calls together."""
    traffic = SILENCE.copy()
    traffic[COLLECTIVES.index(kind), GROUPS.index(group)] = calls, size
    return traffic


def only(name: str, traffic: Traffic) -> Traffic:
    """The part of some traffic that is of one kind of collective, or in one group."""
    index = (COLLECTIVES.index(name),) if name in COLLECTIVES else (slice(None), GROUPS.index(name))
    part = SILENCE.copy()
    part[index] = traffic[index]
    return part


def traffic_seconds(traffic: Traffic, prices: np.ndarray) -> Form:
    """How long some traffic takes. `prices` are from `Interconnect.module_prices`."""
    return prices.ravel() @ traffic.reshape(-1, len(ONE))


class GroupShape(NamedTuple):
    """A process group of `size` ranks that lie `stride` apart."""

    size: int
    stride: int = 1


def group_shapes(grid: Grid) -> list[GroupShape]:
    """The shape of each of `GROUPS`, as `parallel.mesh.connect` makes them."""
    shapes = {
        "tp": GroupShape(grid.tp),
        "cp": GroupShape(grid.cp, stride=grid.tp),
        "ep": GroupShape(grid.ep),
        "slices": GroupShape(grid.slices),
        "stage": GroupShape(grid.stage_size),
        "ends": GroupShape(min(grid.pp, 2), stride=max(grid.stage_size * (grid.pp - 1), 1)),
        "shard": GroupShape(grid.shards, stride=grid.tp),
        "copies": GroupShape(grid.replicate, stride=grid.shards * grid.tp),
        "expert shard": GroupShape(grid.expert_shards, stride=grid.ep),
        "expert copies": GroupShape(grid.expert_copies, stride=grid.stage_size // grid.expert_copies),
    }
    return [shapes[group] for group in GROUPS]


class Interconnect:
    """A latency and bandwidth (alpha-beta) model of the links within and between a job's nodes."""

    def __init__(self, hardware: Hardware, world: int) -> None:
        self.gpus_per_node = hardware.gpus_per_node
        self.one_node = world <= hardware.gpus_per_node
        self.node_bandwidth = hardware.node_gbps * 1e9  # bytes a second
        self.network_bandwidth = hardware.network_gbps * 1e9
        self.node_latency = hardware.node_latency_us * 1e-6  # seconds a hop
        self.network_latency = hardware.network_latency_us * 1e-6
        self._prices: dict[GroupShape, np.ndarray] = {}

    def module_prices(self, grid: Grid) -> np.ndarray:
        """[collectives, groups, 2]: the seconds of a call, and of a byte handed to it, in each of a module's groups."""
        return np.stack([self._group_prices(group) for group in group_shapes(grid)], axis=1)

    def collective_seconds(self, kind: str, ranks: int, size: float) -> float:
        """The time of one collective among neighbouring ranks, each of which hands in `size` bytes."""
        return self._group_prices(GroupShape(ranks))[COLLECTIVES.index(kind)] @ (1, size)

    def send_seconds(self, size: float | np.ndarray, module_ranks: int) -> float | np.ndarray:
        """The time to send `size` bytes from one rank of a module to another."""
        if self._within_a_node(module_ranks):
            return LAUNCH_SECONDS + self.node_latency + size / self.node_bandwidth
        return LAUNCH_SECONDS + self.network_latency + size / self.network_bandwidth

    def _within_a_node(self, neighbours: int) -> bool:
        return self.one_node or self.gpus_per_node % neighbours == 0

    def _group_prices(self, group: GroupShape) -> np.ndarray:
        """[collectives, 2]. A group of one rank costs nothing."""
        if group not in self._prices:
            self._prices[group] = self._model(group) if group.size > 1 else np.zeros((len(COLLECTIVES), 2))
        return self._prices[group]

    def _model(self, group: GroupShape) -> np.ndarray:
        """All-gather and reduce-scatter go round a ring. All-reduce has a ring's bandwidth, and a tree's latency."""
        size = group.size
        if self._within_a_node(size * group.stride):
            per_node = size
        else:
            per_node = max(min(self.gpus_per_node // group.stride, size // 2), 1)
        nodes = -(-size // per_node)

        ring_bandwidth = self.node_bandwidth
        direct_latency = LAUNCH_SECONDS + self.node_latency
        if nodes > 1:  # rings leave a node through the network ports of all its members
            ring_bandwidth = min(ring_bandwidth, per_node * self.network_bandwidth)
            direct_latency += self.network_latency
        ring_latency = LAUNCH_SECONDS + (size - nodes) * self.node_latency + (nodes - 1) * self.network_latency
        up_the_tree = (per_node - 1) * self.node_latency + math.log2(nodes) * self.network_latency
        slower_link = max((per_node - 1) / self.node_bandwidth, (size - per_node) / self.network_bandwidth)
        prices = {
            GATHER: (ring_latency, (size - 1) / ring_bandwidth),
            SCATTER: (ring_latency, (size - 1) / size / ring_bandwidth),
            SUM: (LAUNCH_SECONDS + 2 * up_the_tree, 2 * (size - 1) / size / ring_bandwidth),
            ALL_TO_ALL: (direct_latency, slower_link / size),
        }
        return np.array([prices[kind] for kind in COLLECTIVES])
