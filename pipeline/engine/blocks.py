"""Keeps weights in blocks off LiteRT's built-in kernel, which is 800 times slower than XNNPACK."""

from dataclasses import replace

from pipeline.graph import DType, Model, Operator
from pipeline.util.mapped import Store

# XNNPACK takes blocks of a multiple of this many weights.
_LEAST_BLOCK = 32


def has_blocks(op: Operator) -> bool:
    """Whether an operator multiplies by weights in blocks. A lookup is fast on any kernel."""
    return bool(op.layout and op.weights.block)


def slow_blocks(model: Model, *, delegate: bool = True) -> list[Operator]:
    """The operators whose blocks would run on the built-in kernel."""
    blockwise = filter(has_blocks, model.operators)
    return [op for op in blockwise if not delegate or op.weights.block % _LEAST_BLOCK]


def without_slow_blocks(model: Model, *, delegate: bool) -> Model:
    """Give those operators their weights as floats."""
    store, changes = Store(), {}
    for op in slow_blocks(model, delegate=delegate):
        values = store.keep(op.weights.values)
        real = replace(op.weights, dtype=DType.float32, data=values, grid=None)
        changes[op] = [op.with_weights(real)]
    return model.replacing(changes)
