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


@dataclass(frozen=True)
class Ranges:
    observed: Mapping[Tensor, Range]
    """Finite, by the calibration's rule."""
    unbounded: Mapping[Tensor, Range] = field(default_factory=dict)
    """The tensors that held infinities, with an infinite end on each side that did."""
    row_maxima: Mapping[Tensor, float] = field(default_factory=dict)
    """For the input of a SOFTMAX, the lowest maximum of any row that is not wholly masked."""
    clipped: Mapping[Tensor, Range] = field(default_factory=dict)
    """Better ranges for 8 bits."""

    def clamped(self, model: Model, bits: int, *, one_compatible: bool) -> ClampedRanges:
        """The range of each tensor at a width. For ONE's numbers, only infinities are clamped."""
        spans, guards = dict(self.observed), not one_compatible
        if guards and bits == 8:
            spans |= self.clipped
        elif guards:
            spans = {t: _with_headroom(span) for t, span in spans.items()}
        reach = {**spans, **self.unbounded}
        if guards:
            reach |= masked_spans(model, reach)
        found = clamp_ranges(model, reach, self.row_maxima, bits)
        for tensor, span in found.spans.items():
            if guards or tensor in self.unbounded:
                low, high = (
                    end if math.isfinite(end) else finite
                    for end, finite in zip(span, spans[tensor], strict=True)
                )
                spans[tensor] = low, high
        return ClampedRanges(
            spans, found.bounds, {t: max(map(abs, span)) for t, span in reach.items()}
        )


def _with_headroom(span: Range) -> Range:
    return min(span[0], HEADROOM * span[0]), max(span[1], HEADROOM * span[1])
