"""Finds a topological order that stays as near as it can to a given one."""

import heapq
from collections.abc import Iterable, Mapping
from graphlib import TopologicalSorter
from typing import TypeVar

Node = TypeVar("Node")


def stable_order(predecessors: Mapping[Node, Iterable[Node]]) -> list[Node]:
    """Sort so that the first ready node in the mapping goes next. Raises CycleError."""
    nodes, sorter = list(predecessors), TopologicalSorter(predecessors)
    positions = {node: at for at, node in enumerate(nodes)}
    sorter.prepare()
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for node in sorter.get_ready():
            heapq.heappush(ready, positions[node])
        ordered.append(nodes[heapq.heappop(ready)])
        sorter.done(ordered[-1])
    return ordered
