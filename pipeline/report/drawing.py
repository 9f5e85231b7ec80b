"""Lays out a graph with one row for each input, operator and output, in running order.

A tensor keeps a lane from the row that makes it to the last row that reads it, so a chain is a
straight line and each branch or skip connection runs beside it. The time is linear in the edges.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline.graph import Graph, Operator, Tensor
from pipeline.report.layers import OperatorRow, tone_of

ROW = 26
_LANE, _MARGIN, _MOST_WIDTH = 22, 16, 330


@dataclass
class Drawing:
    name: str
    rows: list[OperatorRow]
    width: float
    edges: dict[str, str]
    """This maps each tone to the SVG path of its tensors."""
    dots: dict[str, str]
    """This maps each tone to the SVG path of its rows' dots."""


def _end(kind: str, tensor: Tensor) -> OperatorRow:
    return OperatorRow(-1, kind, tensor.name, str(tensor.dtype), tone_of(tensor))


def draw(graph: Graph, by_operator: Mapping[Operator, OperatorRow]) -> Drawing:
    rows: list[tuple[OperatorRow, Sequence[Tensor], Sequence[Tensor]]] = [
        *((_end("input", tensor), (), (tensor,)) for tensor in graph.inputs),
        *((by_operator[op], op.operands, op.outputs) for op in graph.operators),
        *((_end("output", tensor), (tensor,), ()) for tensor in graph.outputs),
    ]
    maker = {tensor: row for row, (_, _, made) in enumerate(rows) for tensor in made}
    links = [[(maker[t], t) for t in read if t in maker] for _, read, _ in rows]
    last = {origin: row for row, own in enumerate(links) for origin, _ in own}
    lanes = _lanes(links, last)
    pitch = min(_LANE, _MOST_WIDTH / (max(lanes, default=0) + 1))
    xs = [round(_MARGIN + lane * pitch, 1) for lane in lanes]
    edges: dict[str, list[str]] = defaultdict(list)
    dots: dict[str, list[str]] = defaultdict(list)
    for row, (x, own) in enumerate(zip(xs, links, strict=True)):
        y, bend = row * ROW + ROW // 2, row * ROW
        dots[rows[row][0].tone].append(f"M{x} {y}h0")
        for origin, tensor in own:
            down = f"M{xs[origin]} {origin * ROW + ROW // 2}V{y - ROW}"
            edges[tone_of(tensor)].append(f"{down}C{xs[origin]} {bend} {x} {bend} {x} {y}")
    paths = ({tone: "".join(parts) for tone, parts in kind.items()} for kind in (edges, dots))
    return Drawing(graph.name, [row[0] for row in rows], max(xs, default=0) + _MARGIN, *paths)


def _lanes(links: Sequence[Sequence[tuple[int, Tensor]]], last: Mapping[int, int]) -> list[int]:
    """Give each row the leftmost lane that ends in it, or else the leftmost free one."""
    lanes: list[int] = []
    free = list(range(len(links)))
    for row, own in enumerate(links):
        ended = sorted({lanes[origin] for origin, _ in own if last[origin] == row})
        lanes.append(ended.pop(0) if ended else heapq.heappop(free))
        for lane in ended if row in last else [*ended, lanes[row]]:
            heapq.heappush(free, lane)
    return lanes
