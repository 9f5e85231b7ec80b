"""A rough figure for how much noise in each channel disturbs the outputs, without a gradient.

Gains go backwards through the squares of the weights. They are only compared among neighbouring
tensors, so each operator passes on as much relative noise as it was given.
"""

from collections.abc import Mapping

import numpy as np

from pipeline.config.tuning import TUNING
from pipeline.graph import Array, Graph, Operator, Tensor


def squares(op: Operator, channels: int) -> Array:
    """Sum an operator's squared weights over the taps, into [group, output, input]."""
    values = op.operands[1].values
    rows = values.reshape(len(values), -1, values.shape[-1])
    summed: Array = np.einsum("oti,oti->oi", rows, rows)
    if op.code == "DEPTHWISE_CONV_2D":
        return summed.reshape(channels, -1, 1)
    return summed.reshape(max(channels // values.shape[-1], 1), -1, values.shape[-1])


def gains(graph: Graph, sizes: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    """Estimate, for each channel of the tensors in `sizes`, the output noise per unit of noise."""
    by_tensor: dict[Tensor, Array] = {}
    for op in reversed(graph.operators):
        for result in op.outputs:
            if result in sizes and (result not in by_tensor or result in graph.outputs):
                even = 1 / (np.square(sizes[result]).sum() + 1e-30)
                by_tensor[result] = by_tensor.get(result, 0) + np.full(len(sizes[result]), even)
        if not op.outputs or op.outputs[0] not in by_tensor:
            continue
        for operand in dict.fromkeys(op.operands):
            if operand in sizes:
                passed = _passed(op, operand, by_tensor[op.outputs[0]], sizes)
                by_tensor[operand] = by_tensor.get(operand, 0) + passed
    return by_tensor


def _passed(op: Operator, operand: Tensor, gain: Array, sizes: Mapping[Tensor, Array]) -> Array:
    result, size = op.outputs[0], sizes[operand]
    total = float(gain @ np.square(sizes[result]))
    passed = np.ones(len(size))
    if op.layout and op.operands[1].is_constant:
        power = squares(op, len(size))
        if power.shape[0] * power.shape[2] == len(size):
            passed = (gain.reshape(len(power), 1, -1) @ power).reshape(-1)
    elif op.code == "MUL" and len(gain) == len(size):
        share = TUNING.gate_gain if operand.size < result.size else 1
        return gain * (share * np.square(sizes[result] / (size + 1e-30)))
    elif op.code == "PAD" and op.operands[1].is_constant:
        return gain[op.operands[1].values[-1, 0] :][: len(size)]
    elif len(gain) == len(size):
        pooled = op.code in ("MEAN", "AVERAGE_POOL_2D")  # Part of the noise averages out.
        return gain * (result.size / operand.size) ** 0.5 if pooled else gain
    return passed * (total / (passed @ np.square(size) + 1e-300))
