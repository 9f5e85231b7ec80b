"""Keeps rows of zeros, such as padding, out of a normalization's ranges.

    variance -> ADD epsilon -> RSQRT -> MUL     =>     ... RSQRT -> MUL gate -> MUL

On such a row RSQRT gives 1 / sqrt(epsilon), hundreds of times its usual value, and the product is
zero whatever it gives. The gate is 0 there and 1 elsewhere. Only calibration runs this model.
"""

from dataclasses import replace

from pipeline.graph import Graph, Model, Operator, Tensor
from pipeline.graph.builder import Builder


def without_empty_rows(model: Model) -> Model:
    changes = {}
    for graph in model.graphs:
        for op in graph.operators:
            if op.code == "RSQRT" and (epsilon := _epsilon(graph, op)):
                b, raw = Builder(), op.outputs[0].like("")
                b.operators.append(replace(op, outputs=(raw,)))
                excess = b.map("MUL", b.map("SUB", op.sources[0], 1.02 * epsilon), 1e3 / epsilon)
                b.map("MUL", raw, b.map("RELU_0_TO_1", excess), into=op.outputs[0])
                changes[op] = b.operators
    return model.replacing(changes) if changes else model


def _epsilon(graph: Graph, op: Operator) -> float | None:
    adding = graph.producer.get(op.sources[0])
    if adding is None or adding.code != "ADD" or not _only_multiplies(graph, op.outputs[0]):
        return None
    values = [t.values.item() for t in adding.sources if t.is_constant and t.size == 1]
    return float(values[0]) if values and 1e-30 < values[0] <= 1e-2 else None


def _only_multiplies(graph: Graph, tensor: Tensor) -> bool:
    return tensor not in graph.outputs and all(
        op.code == "MUL" or (op.code == "RESHAPE" and _only_multiplies(graph, op.outputs[0]))
        for op in graph.consumers[tensor]
    )
