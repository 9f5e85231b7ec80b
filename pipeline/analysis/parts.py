"""The parts of a model's outputs. A detector's boxes must not hide its scores."""

import numpy as np

from pipeline.formats.task import Part
from pipeline.graph import Array, Graph, Operator, Tensor, Trait


def joined_from(op: Operator) -> list[Tensor]:
    """The tensors whose elements an operator only puts together or rearranges."""
    if op.has(Trait.JOINS):
        return op.operands
    return op.operands[:1] if op.has(Trait.REARRANGES) else []


def output_parts(graph: Graph) -> list[Part]:
    parts = []
    for index, output in enumerate(graph.outputs):
        origins: list[Tensor] = []
        labels = _labels(graph, output, origins, depth=0).reshape(-1)
        if len(origins) == 1:
            parts.append(Part(output.name, index, output))
        else:
            parts += [
                Part(f"{output.name}[{i}: {origin.name}]", index, origin, labels == i)
                for i, origin in enumerate(origins)
            ]
    return parts


def _labels(graph: Graph, tensor: Tensor, origins: list[Tensor], depth: int) -> Array:
    """For each element, the index in `origins` of the tensor that it was joined from."""
    op, known = graph.producer.get(tensor), len(origins)
    if op and tensor.is_float and depth < 16:
        try:
            if op.has(Trait.JOINS):
                join = np.stack if op.code == "PACK" else np.concatenate
                pieces = [_labels(graph, t, origins, depth + 1) for t in op.operands]
                return np.reshape(join(pieces, op.option("axis", 0)), tensor.shape)
            if op.has(Trait.RESHAPES):
                return _labels(graph, op.operands[0], origins, depth + 1).reshape(tensor.shape)
            if op.code == "TRANSPOSE" and (axes := op.operands[1].data) is not None:
                return _labels(graph, op.operands[0], origins, depth + 1).transpose(axes)
        except ValueError:
            del origins[known:]  # The stored shapes of a dynamic model need not agree.
    origins.append(tensor)
    return np.broadcast_to(np.int32(known), tensor.shape)
