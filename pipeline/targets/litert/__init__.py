"""LiteRT, formerly TensorFlow Lite, with its built-in kernels and the XNNPACK delegate."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Self

from pipeline.graph import FLOAT, DType, Format, Granularity, Model, Operator
from pipeline.graph.match import Matcher, require
from pipeline.rewrite.base import Changes, each_match, rewritten
from pipeline.rewrite.bias import add_biases
from pipeline.rewrite.fusion import global_pools_to_means
from pipeline.targets.litert.kernels import (
    BLOCKWISE,
    DELEGATED,
    DYNAMIC4,
    DYNAMIC8,
    INT8,
    INT8_W4,
    INT16,
    KERNELS,
    WEIGHTS8,
    WEIGHTS16,
)
from pipeline.targets.litert.rewrites import (
    as_written,
    fold_columns,
    pointwise_to_dense,
    split_transpose_convs,
)
from pipeline.targets.litert.runtime import Interpreters
from pipeline.targets.litert.versions import version_of, with_runtime_version
from pipeline.targets.target import Target
from pipeline.targets.times import TimeTable

_INTEGER = INT8_W4, INT8, INT16


class LiteRT(Target):
    """This target writes .tflite files, and judges them on LiteRT's real kernels."""

    name = "litert"
    format = Format.tflite
    runtimes = "LiteRT, with or without XNNPACK"
    kernels = KERNELS
    levels = {
        mode.level: mode
        for mode in (*_INTEGER, DYNAMIC4, *BLOCKWISE[::-1], DYNAMIC8, WEIGHTS8, WEIGHTS16, FLOAT)
    }
    granularities = {
        **dict.fromkeys((DType.int8, DType.int16), (Granularity.channel, Granularity.layer)),
        DType.uint8: (Granularity.layer,),
    }
    io_types = DType.float32, DType.int8, DType.uint8, DType.int16
    runtime = Interpreters()
    speed_rewrites = split_transpose_convs, global_pools_to_means
    # The 16-bit kernels rescale sums of up to 48 bits, by at least 2**-31.
    accumulator_bits = {8: 32, 16: 42}
    most_quantize_steps = 2.0**30  # It counts them in an int32 before it saturates.
    keeps_output_names = True
    serves_tasks = True
    times = TimeTable(Path(__file__).with_name("times.json"), as_written)
    # From int8 to int16 that is 16 times slower than through float, and old runtimes lack it.
    mixed_conversions = False

    def without_slow_kernels(self, *, integer: bool) -> Self:
        fast = super().without_slow_kernels(integer=integer)
        return fast.with_kernels(DELEGATED) if integer else fast

    def export(self, model: Model) -> Model:
        @each_match
        def set_versions(_: Matcher, op: Operator) -> Changes:
            version = version_of(op, self.kernel(op, self.mode_of(op)))
            require(version != op.version)
            return {op: [replace(op, version=version)]}

        faster = (fold_columns, pointwise_to_dense) * self.for_speed
        rewrites = *faster, add_biases, set_versions, with_runtime_version
        return rewritten(super().export(model), *rewrites)

    def faults(self, op: Operator) -> Iterator[str]:
        if op.layout and (grid := op.weights.grid) and op.weights.dtype is not DType.uint8:
            if grid.zero_point.any():
                yield f"needs the zero point 0 for the weights {op.weights.name!r}"
            # With one scale, the dynamic-range depthwise kernel gives a wrong result.
            if op.data_input.is_float and len(grid.scale) < op.weights.shape[op.channel_axis]:
                yield f"needs a scale for each channel of {op.weights.name!r}"
