"""The ranges of a model's activations."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from pipeline.analysis.masks import masked_spans
from pipeline.analysis.range_clamping import ClampedRanges, clamp_ranges
from pipeline.graph import Model, Range, Tensor

# 16 bits can spare one, so that samples beyond the calibration set are not clipped.
# Just over 2, so that the largest value, such as the 1 of a mask, lies on a step.
HEADROOM = 32767 / 16383
GATED_HEADROOM = 8 * HEADROOM


@dataclass(frozen=True)
class Ranges:
    """Holds what calibration learned about the real values of each activation."""

    observed: Mapping[Tensor, Range]
    """The finite range of each tensor, as `calibrate.mode` reduced it from the samples."""
    unbounded: Mapping[Tensor, Range] = field(default_factory=dict)
    """The tensors that held infinities, with an infinite end on each side that did."""
    row_maxima: Mapping[Tensor, float] = field(default_factory=dict)
    """For the input of a SOFTMAX, the lowest maximum of any row that is not wholly masked."""
    clipped: Mapping[Tensor, Range] = field(default_factory=dict)
    """Narrower ranges from refinement, which replace the observed ones at 8 bits."""
    gated: frozenset[Tensor] = frozenset()
    """The products of gates, whose quiet channels were scaled up and can peak far on new data."""

    def clamped(self, model: Model, bits: int, *, one_compatible: bool) -> ClampedRanges:
        """Give the ranges for `bits`-bit grids. For ONE's numbers, only infinities are clamped."""
        spans, guards = dict(self.observed), not one_compatible
        if guards and bits == 8:
            spans |= self.clipped
        elif guards:
            for tensor, (low, high) in spans.items():
                room = GATED_HEADROOM if tensor in self.gated else HEADROOM
                spans[tensor] = min(low, room * low), max(high, room * high)
        reach = {**spans, **self.unbounded}
        if guards:
            reach |= masked_spans(model, reach)
        clamped = clamp_ranges(model, reach, self.row_maxima, bits)
        for tensor, span in clamped.spans.items():
            if guards or tensor in self.unbounded:
                low, high = (
                    end if math.isfinite(end) else finite
                    for end, finite in zip(span, spans[tensor], strict=True)
                )
                spans[tensor] = low, high
        peaks = {t: max(map(abs, span)) for t, span in reach.items()}
        return ClampedRanges(spans, clamped.bounds, peaks)
