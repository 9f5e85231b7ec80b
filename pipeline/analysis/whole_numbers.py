"""Finds the operators on whole numbers that are held in float, which no grid may round."""

from pipeline.graph import DType, Graph, Operator, Tensor, Trait

_ARITHMETIC = "ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM"


def whole_number_operators(graph: Graph) -> set[Operator]:
    return _making_indices(graph) | _giving_integers(graph)


def _making_indices(graph: Graph) -> set[Operator]:
    """float ids, or float arithmetic -> CAST -> the indices of a lookup"""
    needed: set[Tensor] = set()
    found: set[Operator] = set()
    for op in reversed(graph.operators):
        if op.code != "CAST" and any(tensor.is_float for tensor in op.outputs):
            needed.update(t for t in op.operands if not t.is_float and t.dtype is not DType.bool)
        picks = op.has(Trait.READS_SHAPE) or op.code in ("ARG_MAX", "ARG_MIN", "TOPK_V2")
        if not (op.macs or op.has_weights or picks) and not needed.isdisjoint(op.outputs):
            needed.update(t for t in op.operands if t.dtype is not DType.bool)
            found.add(op)
    # A comparison of such numbers, as for a padding mask, must see them whole too.
    readers = (op for tensor in needed if tensor.is_float for op in graph.consumers[tensor])
    return found | {op for op in readers if op.outputs and op.outputs[0].dtype is DType.bool}


def _giving_integers(graph: Graph) -> set[Operator]:
    """integers -> CAST -> moves, or arithmetic with whole constants -> a float output"""
    whole: set[Tensor] = set()

    def is_whole(tensor: Tensor) -> bool:
        return tensor in whole or (tensor.is_constant and not (tensor.values % 1).any())

    for op in graph.operators:
        casts = op.code == "CAST" and op.operands[0].dtype.numpy.kind in "iu"
        if casts or (
            not whole.isdisjoint(op.operands)
            and (
                op.has(Trait.MOVES) or (op.code in _ARITHMETIC and all(map(is_whole, op.operands)))
            )
        ):
            whole.update(tensor for tensor in op.outputs if tensor.is_float)
    wanted, found = whole & set(graph.outputs), set()
    for op in reversed(graph.operators):
        if not wanted.isdisjoint(op.outputs):
            wanted.update(whole.intersection(op.operands))
            found.add(op)
    return found
