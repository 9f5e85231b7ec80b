"""Plans where each activation lies in TFLM's arena, and estimates the arena's size.

The arena has a head, with the activations and the kernels' scratch space, and a tail, with what
the interpreter keeps of each tensor and operator. TFLM's own planner can waste much of the head.
"""

import random
from dataclasses import replace

import numpy as np

from pipeline.analysis.liveness import Liveness
from pipeline.graph import DType, Graph, Model, Operator, Tensor

METADATA = "OfflineMemoryAllocation"
ALIGNMENT = 16
# The plan's format, and the offset that leaves a tensor to TFLM.
_VERSION, _UNPLANNED = 1, -1
# The search for a plan places at most this many tensors, over all its orders.
_MOST_PLACEMENTS = 20_000
# Bytes of the tail on a 64-bit host, rounded up. A tensor and an operator also need some to plan.
_FIXED_BYTES, _TENSOR_BYTES, _OPERATOR_BYTES, _CHANNEL_BYTES = 2048, 96, 256, 8
# Some kernels keep lookup tables, or as the recurrent ones many parameters.
_TABLE_BYTES = {"SOFTMAX": 2200, "RSQRT": 1100, "UNIDIRECTIONAL_SEQUENCE_LSTM": 2048}


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def with_plan(model: Model) -> Model:
    """Embed a plan, in place of any earlier one. TFLM plans control flow by itself."""
    metadata = [entry for entry in model.metadata if entry[0] != METADATA]
    graph, *others = model.graphs
    if not others and not any("intermediates" in op.extra for op in graph.operators):
        places = offsets(graph)
        entries = [places.get(tensor, _UNPLANNED) for tensor in graph.tensors]
        metadata += [(METADATA, np.array([_VERSION, 0, len(entries), *entries], "<i4").tobytes())]
    return replace(model, metadata=tuple(metadata))


def offsets(graph: Graph) -> dict[Tensor, int]:
    """Place the largest first, and then try other orders until no plan could be smaller."""
    live = Liveness(graph)
    tensors = [tensor for tensor in live.made if tensor.size and not tensor.is_variable]
    sizes = [aligned(tensor.bytes) for tensor in tensors]
    first = np.array([max(live.made[tensor], 0) for tensor in tensors], int)
    last = np.maximum(first, [live.last.get(tensor, 0) for tensor in tensors])
    overlaps = [
        np.flatnonzero((first <= b) & (last >= a)).tolist()
        for a, b in zip(first, last, strict=True)
    ]
    least = max((np.dot((first <= step) & (step <= last), sizes) for step in first), default=0)
    draws, best, lowest = random.Random(0), list[int](), np.inf
    for attempt in range(_MOST_PLACEMENTS // (len(tensors) + 1) + 1):
        # Each further order shakes the sizes, by up to their whole value.
        shaken = [size * (1 - (attempt % 5) / 4 * draws.random()) for size in sizes]
        order = sorted(range(len(sizes)), key=shaken.__getitem__, reverse=True)
        starts = _first_fit(order, sizes, overlaps)
        if (top := max(map(sum, zip(starts, sizes, strict=True)), default=0)) < lowest:
            best, lowest = starts, top
        if lowest <= least:
            break
    return dict(zip(tensors, best, strict=True))


def _first_fit(order: list[int], sizes: list[int], overlaps: list[list[int]]) -> list[int]:
    """Put each tensor in the lowest gap between those that are alive with it."""
    starts: dict[int, int] = {}
    for index in order:
        start = 0
        for other in sorted(filter(starts.__contains__, overlaps[index]), key=starts.__getitem__):
            if starts[other] >= start + sizes[index]:
                break
            start = max(start, starts[other] + sizes[other])
        starts[index] = start
    return [starts[index] for index in range(len(sizes))]


def estimated_bytes(model: Model) -> int:
    """The size of the arena without running TFLM. It is meant to err on the large side."""
    places = (offsets(graph).items() for graph in model.graphs)
    head = sum(max((at + aligned(t.bytes) for t, at in own), default=0) for own in places)
    return head + overhead_bytes(model, len(model.operators))


def overhead_bytes(model: Model, operators: int) -> int:
    """Estimate the tail and the scratch space, for a file with this many operators in all."""
    total = _FIXED_BYTES + _TENSOR_BYTES * len(model.tensors) + _OPERATOR_BYTES * operators
    total += max(map(_scratch_bytes, model.operators), default=0)
    total += sum(_bytes(tensor) for tensor in model.tensors if tensor.is_variable)
    for op in model.operators:
        total += _TABLE_BYTES.get(op.code, 0)
        total += _CHANNEL_BYTES * op.weights.shape[op.channel_axis] if op.layout else 0
        total += sum(map(_bytes, op.operands)) if op.code == "BATCH_MATMUL" else 0
        total += sum(map(_bytes, op.outputs)) if op.code == "READ_VARIABLE" else 0
    return aligned(total)


def _bytes(tensor: Tensor) -> int:
    return aligned(tensor.bytes)


def _scratch_bytes(op: Operator) -> int:
    """Kernels unpack 4-bit weights, or keep a wide sum for each output."""
    if op.layout and op.weights.dtype is DType.int4:
        return aligned(op.weights.size)
    sums = op.code in ("MEAN", "SUM", "TRANSPOSE_CONV") or "LSTM" in op.code
    return 4 * _bytes(op.outputs[0]) if sums else 0
