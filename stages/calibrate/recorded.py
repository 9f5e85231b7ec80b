"""Float models that hold their ranges, as record-minmax writes them."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.engine.extremes import record_of
from pipeline.errors import UserError, some
from pipeline.formats.flatbuffer.writer import write_model
from pipeline.graph import Format, Model
from pipeline.graph.tensor import ends
from pipeline.plan.calibration import ranges_from
from pipeline.plan.ranges import Ranges
from pipeline.util.files import replacing


def write_recorded(model: Model, ranges: Ranges, path: Path) -> None:
    spans = ranges.clamped(model, 8, one_compatible=True).spans
    changes = {t: replace(t, grid=None, recorded=ends(span)) for t, span in spans.items()}
    with replacing(path) as partial:
        write_model(replace(model.rewired(changes), format=Format(path.suffix)), partial)


def recorded_ranges(model: Model) -> Ranges:
    """The ranges that record-minmax, or `dump.recorded`, left in the model."""
    missing = [t.name for t in model.main.activations if t.is_float and not t.recorded]
    if missing:
        partly = any(tensor.recorded for tensor in model.activations)
        lacking = f"range for {some(missing, 3)}" if partly else "ranges"
        raise UserError(
            f"There are no samples, and the model records no {lacking}. Set data.path to an .npz "
            "or a folder of images (or data=random, for a trial on noise)."
        )
    rows = {}
    for tensor in model.activations:
        if tensor.is_float and tensor.recorded:
            low, high = (float(end[0]) for end in tensor.recorded)
            if not low <= high:
                raise UserError(f"Tensor {tensor.name!r} records the range {low} to {high}.")
            rows[tensor] = record_of(np.array([low, high], np.float32))[None]
    return ranges_from(rows)
