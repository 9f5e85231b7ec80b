"""Checks that a graph is well formed. The schemas leave arity and options open."""

import math
from collections.abc import Container
from graphlib import CycleError

import numpy as np

from pipeline.errors import some
from pipeline.graph import Graph, Operator, Tensor
from pipeline.graph.operator import Activation
from pipeline.graph.ops import ANY
from pipeline.util.ordering import stable_order

MAX_RANK = 16
_POSITIVE = range(1, 2**20)
# The values that an option may have, in whichever table. StableHLO's namesakes are lists.
_VALUES = {
    **dict.fromkeys(("strideD", "strideH", "strideW", "blockSize"), _POSITIVE),
    **dict.fromkeys(("dilationDFactor", "dilationHFactor", "dilationWFactor"), _POSITIVE),
    **dict.fromkeys(("filterHeight", "filterWidth"), _POSITIVE),
    "fusedActivationFunction": range(len(Activation)),
    "padding": range(2),
    "radius": range(2**20),
}
# An output above this many elements, and above its stored shape, is no mere stale shape.
_SUSPECT_SIZE = 2**24


class MalformedGraph(Exception):
    """A graph that no runtime could run. The message names the operator or the tensor."""


def _is_given(tensor: Tensor) -> bool:
    return tensor.is_constant or tensor.is_variable


def checked(graph: Graph, sound: Container[Operator] = ()) -> Graph:
    """The graph in an order in which it can run. `sound` operators need no check of their form."""
    for op in graph.operators:
        if op not in sound and (fault := operator_fault(op)):
            raise MalformedGraph(f"{op} {fault}")
    made: set[Tensor] = set()
    ordered, ready = True, set(graph.inputs)
    for tensor in (*graph.inputs, *(t for op in graph.operators for t in op.outputs)):
        if tensor in made and not tensor.is_variable:
            raise MalformedGraph(f"tensor {tensor.name!r} has two producers")
        made.add(tensor)
    for op in graph.operators:
        for at, tensor in enumerate(op.operands):
            if tensor in ready or _is_given(tensor):
                continue
            if tensor in made:
                ordered = False
            # RESHAPE takes its shape from the options unless that input is a vector.
            elif (op.code, at) != ("RESHAPE", 1) or len(tensor.shape) == 1:
                raise MalformedGraph(
                    f"{op} reads {tensor.name!r}, which has no data and no producer"
                )
        ready.update(op.outputs)
    for tensor in graph.outputs:
        if tensor not in made and not _is_given(tensor):
            raise MalformedGraph(f"the output {tensor.name!r} has no data and no producer")
    return graph if ordered else _sorted(graph)


def _sorted(graph: Graph) -> Graph:
    """Sort the operators, keeping near the file's order, which is that of side effects."""
    maker = {t: op for t, op in graph.producer.items() if not t.is_variable}
    before = {op: [maker[t] for t in op.operands if t in maker] for op in graph.operators}
    try:
        return graph.with_operators(stable_order(before))
    except CycleError as error:
        raise MalformedGraph(f"the graph has a cycle: {some(error.args[1])}") from error


def operator_fault(op: Operator) -> str:
    """What is wrong with an operator, as the rest of a sentence about it, or nothing."""
    for name, value in op.options.fields.items() if op.options else ():
        if name in _VALUES and not np.ndim(value) and value not in _VALUES[name]:
            return f"has the option {name} = {value}"
    if op.info.inputs is None:
        return ""
    fault = _arity_fault(op, op.info.inputs) or _table_fault(op)
    return fault or _type_fault(op) or _weights_fault(op) or _size_fault(op)


def _arity_fault(op: Operator, count: int) -> str:
    needed = op.inputs if op.info.optional == ANY else op.inputs[:count]
    if not count <= len(op.inputs) <= count + op.info.optional or None in needed:
        return f"has the wrong number of inputs, {len(op.operands)}"
    wanted = op.option("numSplits", op.option("num", op.info.outputs))
    if len(op.outputs) != wanted and (wanted is not None or not (op.outputs or op.subgraphs)):
        return f"has the wrong number of outputs, {len(op.outputs)}"
    return ""


def _table_fault(op: Operator) -> str:
    if op.info.options is None or (op.options is None and not op.info.needs_options):
        return ""
    table, wanted = op.options.table if op.options else "no options", f"{op.info.options}Options"
    return "" if table == wanted else f"has {table} where it needs {wanted}"


def _type_fault(op: Operator) -> str:
    """Find mismatched types, on which some of LiteRT's kernels abort the process."""
    for operand in op.operands[slice(*op.info.typed)]:
        for made in op.outputs:
            hybrid = operand.is_constant and made.is_float and operand.dtype.bits <= 16
            if operand.dtype is not made.dtype and not (hybrid or operand.grid or made.grid):
                return f"turns {operand.dtype} into {made.dtype}"
    return ""


def _weights_fault(op: Operator) -> str:
    if not op.layout:
        return ""
    weights, bias = op.weights, op.bias
    if not weights.is_constant and not weights.shape:
        return ""  # Computed, and of unknown rank.
    if len(weights.shape) != (2 if op.code == "FULLY_CONNECTED" else 4) or (
        weights.is_constant and not weights.size
    ):
        return f"has weights of shape {list(weights.shape)}"
    if bias and bias.is_constant and bias.size not in (1, weights.shape[op.channel_axis]):
        return f"has weights of shape {list(weights.shape)}, but {bias.size} biases"
    return ""


def _size_fault(op: Operator) -> str:
    """Find an absurd output size. Runtimes take it from a constant, not the stored shape."""
    if (given := op.input(op.info.sized_by)) is None or not given.is_constant:
        return ""
    operand, made = op.operands[0], op.outputs[0]
    size = _asked_size(op.code, operand, np.ravel(given.values)[: 2 * MAX_RANK].tolist())
    if not 0 <= size <= max(_SUSPECT_SIZE, made.size) and made.shape and not made.is_dynamic:
        return f"asks for {size:,} elements, but its output has the shape {list(made.shape)}"
    return ""


def _asked_size(code: str, operand: Tensor, given: list[int]) -> int:
    if "PAD" in code:
        return math.prod(map(sum, zip(operand.shape, given[::2], given[1::2], strict=False)))
    if "RESIZE" in code:
        return math.prod((*operand.shape[:1], *given[:2], *operand.shape[3:]))
    return math.prod(given) * (operand.size if code in ("ONE_HOT", "TILE") else 1)
