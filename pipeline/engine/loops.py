"""Makes LiteRT stop a WHILE that does not end. Its Python API cannot cancel a run.

    WHILE(x)     =>     WHILE(x, left), whose body starts with  left -= left // left

When no round is left, the division fails, and with it the run.
"""

import re
from dataclasses import replace

from pipeline.analysis.control_flow import called
from pipeline.graph import DType, Graph, Model, Tensor, constant
from pipeline.graph.builder import Builder

MOST_ROUNDS = 1_000_000
STOPPED = re.compile(r"Node number 0 \(FLOOR_DIV\) failed to invoke\.\s*Node number \d+ \(WHILE\)")
"""This matches LiteRT's message for a loop that has used up its rounds."""


def with_bounded_loops(model: Model) -> Model:
    loops = [op for op in model.operators if op.code == "WHILE"]
    conds, bodies = ({called(model, op, role) for op in loops} for role in ("cond", "body"))
    others = {model.graphs[i] for op in model.operators if op.code != "WHILE" for i in op.subgraphs}
    if not loops or conds & bodies or others & (conds | bodies):
        return model  # A graph with two roles cannot take another input for one of them.
    rounds = constant("", [MOST_ROUNDS], DType.int32)
    counting = {
        op: [replace(op, inputs=(*op.inputs, rounds), outputs=(*op.outputs, _counter()))]
        for op in loops
    }

    def bounded(graph: Graph) -> Graph:
        changed = graph.replacing(counting)
        if graph in conds:
            return replace(changed, inputs=(*graph.inputs, _counter()))
        return _counting_down(changed) if graph in bodies else changed

    return model.with_graphs(map(bounded, model.graphs))


def _counter() -> Tensor:
    return Tensor("", DType.int32, (1,))


def _counting_down(body: Graph) -> Graph:
    b, left = Builder(), _counter()
    fewer = b.map("SUB", left, b.map("FLOOR_DIV", left, left, into=_counter()), into=_counter())
    return Graph((*body.inputs, left), (*body.outputs, fewer), (*b.operators, *body.operators))
