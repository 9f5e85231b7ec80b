"""Gives convolutions the bias that some runtimes insist on."""

import numpy as np

from pipeline.graph import DType, Operator, constant
from pipeline.graph.arithmetic import round_bias
from pipeline.graph.match import Matcher, require
from pipeline.graph.tensor import stored
from pipeline.rewrite.base import Changes, each_match


def with_bias(op: Operator) -> Operator:
    """A weighted operator with one bias for each channel. FULLY_CONNECTED may keep none."""
    bias, channels = op.bias, op.weights.shape[op.channel_axis]
    needed = bias is None and op.code in ("CONV_2D", "DEPTHWISE_CONV_2D")
    if needed or (bias and bias.is_constant and bias.is_float and bias.shape != (channels,)):
        values = np.broadcast_to(0 if bias is None else bias.values.reshape(-1), channels)
        bias, grids = (
            constant(f"{op.name}_bias", values.copy()),
            (op.data_input.grid, op.weights.grid),
        )
        if op.data_input.is_quantized and grids[0] and grids[1]:
            bias = stored(bias, *round_bias(bias.values, grids[0], grids[1]))
        op = op.with_weights(None, bias)
    if (
        op.outputs[0].is_float
        and op.option("quantizedBiasType", DType.float32) is not DType.float32
    ):
        op = op.with_options(quantizedBiasType=DType.float32)
    return op


@each_match
def add_biases(_: Matcher, op: Operator) -> Changes:
    require(op.layout and with_bias(op) is not op)
    return {op: [with_bias(op)]}
