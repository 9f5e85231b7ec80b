"""LiteRT, formerly TensorFlow Lite, with its built-in kernels and the XNNPACK delegate."""

from collections.abc import Iterator
from dataclasses import replace

from pipeline.graph import FLOAT, DType, Format, Granularity, Model, Operator
from pipeline.graph.match import Matcher, require
from pipeline.rewrite.base import Changes, each_match, rewritten
from pipeline.rewrite.bias import add_biases
from pipeline.targets.litert.kernels import INT8, INT8_W4, INT16, KERNELS
from pipeline.targets.litert.runtime import Interpreters
from pipeline.targets.litert.versions import version_of
from pipeline.targets.target import Target


class LiteRT(Target):
    """This target writes .tflite files, and judges them on LiteRT's real kernels."""

    name = "litert"
    format = Format.tflite
    runtimes = "LiteRT 2.3 or later, with or without XNNPACK"
    kernels = KERNELS
    levels = {4: INT8_W4, 8: INT8, 16: INT16, 32: FLOAT}
    granularities = {
        **dict.fromkeys((DType.int8, DType.int16), (Granularity.channel, Granularity.layer)),
        DType.uint8: (Granularity.layer,),
    }
    io_types = DType.float32, DType.int8, DType.uint8, DType.int16
    runtime = Interpreters()
    # The 16-bit kernels rescale sums of up to 48 bits, by at least 2**-31.
    accumulator_bits = {8: 32, 16: 42}
    most_quantize_steps = 2.0**30  # It counts them in an int32 before it saturates.
    keeps_output_names = True

    def export(self, model: Model) -> Model:
        @each_match
        def set_versions(_: Matcher, op: Operator) -> Changes:
            version = version_of(op, self.kernel(op, self.mode_of(op)))
            require(version != op.version)
            return {op: [replace(op, version=version)]}

        return rewritten(super().export(model), add_biases, set_versions)

    def faults(self, op: Operator) -> Iterator[str]:
        if op.layout and (grid := op.weights.grid) and op.weights.dtype is not DType.uint8:
            if grid.zero_point.any():
                yield f"needs the zero point 0 for the weights {op.weights.name!r}"
            # With one scale, the dynamic-range depthwise kernel gives a wrong result.
            if op.data_input.is_float and len(grid.scale) < op.weights.shape[op.channel_axis]:
                yield f"needs a scale for each channel of {op.weights.name!r}"
