"""Multiplies the channels of a weighted operator's input or output, by changing its constants."""

from dataclasses import replace

import numpy as np

from pipeline.graph import Array, Operator, Tensor


def holding(tensor: Tensor, values: Array) -> Tensor:
    data = np.asarray(values, np.float32)
    return replace(
        tensor, data=data, shape=data.shape, grid=None, recorded=None, shape_signature=None
    )


def by_input_channel(op: Operator, entries: Array) -> Array:
    """One entry for each input channel, shaped to broadcast against the weights."""
    shape = op.weights.shape
    if op.code == "DEPTHWISE_CONV_2D":
        return np.repeat(entries, shape[3] // len(entries))
    groups = len(entries) // shape[-1]
    if groups == 1:
        return entries
    return np.repeat(entries.reshape(groups, 1, 1, -1), shape[0] // groups, axis=0)


def rescaled(op: Operator, incoming: Array | None, outgoing: Array | None) -> Operator:
    """The operator that takes its input times `incoming`, and gives its output times `outgoing`."""
    if incoming is None and outgoing is None:
        return op
    values, bias = op.weights.values, op.bias
    if incoming is not None:
        values = values / by_input_channel(op, incoming.astype(np.float32))
    if outgoing is not None:
        shape = [-1 if axis == op.channel_axis else 1 for axis in range(values.ndim)]
        values = values * outgoing.astype(np.float32).reshape(shape)
        bias = bias and holding(bias, bias.values.reshape(-1) * outgoing)
    return op.with_weights(holding(op.weights, values), bias)
