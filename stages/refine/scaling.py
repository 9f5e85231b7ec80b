"""Multiplies the channels of a layer's input or output, by changing its constants."""

from collections import Counter
from dataclasses import replace

import numpy as np

from pipeline.graph import Array, Model, Operator, Tensor
from pipeline.targets.rule import LAYERS


def private(model: Model) -> set[Operator]:
    """The layers whose float weights are theirs alone. Changing shared ones would double them."""
    layers = [op for op in model.operators if op.code in LAYERS]
    constants = {
        op: op.sources[LAYERS[op.code].weights].data
        for op in layers
        if all(t.is_constant and t.is_float for t in _parameters(op))
    }
    places = {op: data.ctypes.data for op, data in constants.items() if data is not None}
    users = Counter(places.values())
    return {op for op, place in places.items() if users[place] == 1}


def _parameters(op: Operator) -> list[Tensor]:
    layer = LAYERS[op.code]
    return [tensor for tensor in map(op.input, (layer.weights, layer.bias)) if tensor]


def holding(tensor: Tensor, values: Array) -> Tensor:
    data = np.asarray(values, np.float32)
    return replace(
        tensor, data=data, shape=data.shape, grid=None, recorded=None, shape_signature=None
    )


def by_input_channel(op: Operator, entries: Array) -> Array:
    """One entry for each input channel, shaped to broadcast against the layer's weights."""
    shape = op.sources[LAYERS[op.code].weights].shape
    if op.code == "DEPTHWISE_CONV_2D":
        return np.repeat(entries, shape[3] // len(entries))
    groups = len(entries) // shape[-1]
    if groups == 1:
        return entries
    return np.repeat(entries.reshape(groups, 1, 1, -1), shape[0] // groups, axis=0)


def scaled_layer(op: Operator, source: Array | None, result: Array | None) -> Operator:
    """The layer that takes its input times `source`, and gives its output times `result`."""
    layer = LAYERS[op.code]
    weights, bias = op.sources[layer.weights], op.input(layer.bias)
    values, changes = weights.values, {}
    if source is not None:
        values = values / by_input_channel(op, source.astype(np.float32))
    if result is not None:
        shape = [-1 if axis == layer.axis else 1 for axis in range(values.ndim)]
        values = values * result.astype(np.float32).reshape(shape)
        if bias:
            changes[layer.bias] = holding(bias, bias.values.reshape(-1) * result)
    return op.with_inputs({**changes, layer.weights: holding(weights, values)})
