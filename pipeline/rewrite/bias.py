"""Gives convolutions the bias that some runtimes insist on."""

import numpy as np

from pipeline.graph import DType, Operator, constant
from pipeline.graph.arithmetic import round_bias
from pipeline.graph.match import Matcher, require
from pipeline.graph.tensor import stored
from pipeline.rewrite.base import Changes, each_match


def with_bias(op: Operator) -> Operator:
    """Give a weighted operator one bias for each channel. FULLY_CONNECTED may keep none."""
    bias, channels = op.bias, op.weights.shape[op.channel_axis]
    needed = bias is None and op.code in ("CONV_2D", "DEPTHWISE_CONV_2D")
    if needed or (bias and bias.is_constant and bias.is_float and bias.shape != (channels,)):
        values = np.broadcast_to(0 if bias is None else bias.values.reshape(-1), channels)
        bias, data = constant(f"{op.name}_bias", values.copy()), op.data_input
        if data.is_quantized and data.grid and op.weights.grid:
            bias = stored(bias, *round_bias(bias.values, data.grid, op.weights.grid))
        op = op.with_weights(None, bias)
    bias_type = op.option("quantizedBiasType", DType.float32)
    if op.outputs[0].is_float and bias_type is not DType.float32:
        op = op.with_options(quantizedBiasType=DType.float32)
    return op


@each_match
def add_biases(_: Matcher, op: Operator) -> Changes:
    biased = with_bias(op) if op.layout else op
    require(biased is not op)
    return {op: [biased]}
