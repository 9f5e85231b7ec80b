"""record-minmax's two reductions of each run's extremes, computed in ONE's float widths."""

import numpy as np

from pipeline.graph import Array

f32 = np.float32


def percentile(values: Array, percent: float) -> float:
    ordered, last, p = np.sort(values), len(values) - 1, f32(percent)
    index = int(float(f32(last) * p) / 100)
    if last == 0 or p == 0 or index >= last:
        return float(ordered[index])
    below = float(f32(index) / f32(last))
    share = f32((float(p) / 100 - below) / ((index + 1) / last - below))
    return float(ordered[index] + share * (ordered[index + 1] - ordered[index]))


def moving_average(values: Array, extreme: np.ufunc, batch: int, constant: float) -> float:
    first, *rest = extreme.reduceat(values, range(0, len(values), batch))
    kept, average = f32(1) - f32(constant), first
    for value in rest:
        average = f32(float(average * kept) + float(value) * (1 - float(kept)))
    return float(average)
