"""Estimates the squared error that a mode leaves in a product's output, without rounding it."""

import numpy as np

from pipeline.config.language import LANGUAGE
from pipeline.graph import Array, Mode
from pipeline.graph.blocks import searched_scales


def some_rows(rows: Array) -> Array:
    return rows[:: -(-len(rows) // LANGUAGE.judged_rows)]


def weight_error(rows: Array, mode: Mode, importance: Array | None) -> float:
    """The mean error of a row of weights. `importance` is that of their compensator."""
    if mode.weights.bits > 8:
        return 0.0
    errors = searched_scales(rows, mode.weights, mode.block or rows.shape[1], importance)[1]
    return float(errors.sum(1).mean())


def input_error(rows: Array, inputs: Array) -> float:
    """The mean error of a row of weights, from a kernel that rounds each input row to 8 bits."""
    steps = (inputs.max(1, initial=0) - inputs.min(1, initial=0)) / 255
    return float(np.square(steps).mean() / 12 * np.square(rows).sum(1).mean())
