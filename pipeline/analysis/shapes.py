"""Finds the operators whose output shapes depend on values, and not on input shapes alone."""

from pipeline.graph import DType, Graph, Operator, Tensor, Trait

_SIZED_BY_DATA = (
    "WHERE",
    "UNIQUE",
    "SEGMENT_SUM",
    "NON_MAX_SUPPRESSION_V4",
    "NON_MAX_SUPPRESSION_V5",
)


def sizing_inputs(op: Operator) -> list[Tensor]:
    """The inputs whose values, such as sizes or axes, can change the shape of the output."""
    if op.code in ("RANGE", "CUSTOM", *_SIZED_BY_DATA) or op.subgraphs:
        return op.operands
    if op.has(Trait.SELECTS) or op.has(Trait.REDUCES) or op.code == "SCATTER_ND":
        values = op.operands[slice(*op.info.typed)]
        return [t for t in op.operands if t not in values and t.dtype in (DType.int32, DType.int64)]
    return [tensor] if (tensor := op.input(op.info.sized_by)) else []


def computed_shapes(graph: Graph) -> set[Operator]:
    """The operators that a computed tensor sizes, and all that follow them."""
    late: set[Tensor] = set()
    for op in graph.operators:
        sized = any(not t.is_constant for t in sizing_inputs(op))
        late.update(op.outputs if sized or not late.isdisjoint(op.operands) else ())
    return {graph.producer[tensor] for tensor in late}
