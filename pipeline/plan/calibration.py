"""Reduces the extremes of each run to one range for each tensor."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from pipeline.engine.extremes import ABOVE, BELOW, HIGH, LOW, ROW_MAXIMUM
from pipeline.graph import Array, Range, Tensor
from pipeline.plan.ranges import Ranges

Reduction = Callable[[Array, Array], Range]
"""A reduction makes one range from each run's minimum and maximum."""


def min_max(minima: Array, maxima: Array) -> Range:
    return float(minima.min()), float(maxima.max())


def ranges_from(records: Mapping[Tensor, Array], reduce: Reduction = min_max) -> Ranges:
    observed, unbounded, row_maxima = {}, {}, {}
    for tensor, rows in records.items():
        valid = rows[~np.isnan(rows[:, LOW])]
        low, high = reduce(valid[:, LOW], valid[:, HIGH]) if len(valid) else (0.0, 0.0)
        observed[tensor] = low, high
        below, above = rows[:, BELOW].any(), rows[:, ABOVE].any()
        if below or above:
            unbounded[tensor] = -math.inf if below else low, math.inf if above else high
        if not math.isnan(lowest_maximum := float(np.fmin.reduce(rows[:, ROW_MAXIMUM]))):
            row_maxima[tensor] = lowest_maximum
    return Ranges(observed, unbounded, row_maxima)
