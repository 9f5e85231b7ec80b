"""Compares sorted detections by matching them, since near ties swap their rows."""

from collections.abc import Mapping

import numpy as np

from pipeline.graph import Array

# A detection is lost at this squared error over its squared values, and no worse beyond it.
# Losing a tenth of them is then an SQNR of 20 dB.
LOST = 0.1
Pair = tuple[Array, Array]


def matched(rows: Mapping[int, int], pairs: list[Pair]) -> tuple[list[Pair], float]:
    """Give the pairs of values and errors anew, and the share of the detections that are found.

    Only the better half of the rows counts: the others may just miss the cut.
    """
    tables = {
        index: [side.reshape(count, -1) for side in pairs[index]]
        for index, count in rows.items()
        if count and pairs[index][0].size and pairs[index][0].size % count == 0
    }
    count = min((len(real) for real, _ in tables.values()), default=0)
    if not count:
        return pairs, 1.0
    filled = np.any([real[:count].any(1) for real, _ in tables.values()], 0)
    best = np.flatnonzero(filled)[: -(-count // 2)]
    gaps = {
        i: (real + error)[None, :count] - real[best, None] for i, (real, error) in tables.items()
    }
    distances = sum(
        np.square(gaps[i]).mean(2) / (np.square(real[:count][filled]).sum() + 1e-30) * real.size
        for i, (real, _) in tables.items()
    ) * np.mean(filled)
    nearest, least = np.argmin(distances, 1), np.min(distances, 1)
    share, result = np.sqrt(LOST / np.maximum(least, LOST))[:, None], list(pairs)
    for index, (real, _) in tables.items():
        result[index] = real[best], gaps[index][np.arange(len(best)), nearest] * share
    return result, float(np.mean(least < LOST)) if len(best) else 1.0
