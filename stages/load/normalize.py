"""Rewrites the forms that files use for float models into plain ones.

float16 constant -> DEQUANTIZE -> CONV     =>     float32 constant -> CONV
"""

from dataclasses import replace

import numpy as np

from pipeline.graph import DType, Graph, Model, Tensor


def normalize(model: Model) -> Model:
    return model.with_graphs(map(_fold_constants, model.graphs))


def _fold_constants(graph: Graph) -> Graph:
    folded: dict[Tensor, Tensor] = {}
    kept = []
    for op in graph.operators:
        source = op.sources[0] if op.code == "DEQUANTIZE" else None
        if source and source.is_constant:
            values = source.values.astype(np.float32)
            folded[op.outputs[0]] = replace(op.outputs[0], dtype=DType.float32, data=values)
        else:
            kept.append(op)
    return graph.with_operators(kept).rewired(folded) if folded else graph
