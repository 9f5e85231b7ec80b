"""MediaPipe's custom operators that are built-in ones under another name.

Convolution2DTransposeBias(x, weights, bias)     =>     TRANSPOSE_CONV(shape, weights, x, bias)
"""

import struct

from pipeline.errors import UserError
from pipeline.graph import DType, Operator, Tensor, constant
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, require
from pipeline.rewrite.base import Changes, each_match

# The custom options are a C struct, whose paddings are numbered otherwise than the schema's.
_PARAMETERS = struct.Struct("<3i")
_PADDINGS = {1: 0, 2: 1}


@each_match
def builtin_operators(_: Matcher, op: Operator) -> Changes:
    require(op.custom_code == "Convolution2DTransposeBias")
    options = bytes(op.extra.get("customOptions", b"")).ljust(_PARAMETERS.size, b"\0")
    padding, stride_w, stride_h = _PARAMETERS.unpack_from(options)
    ranks = [len(tensor.shape) for tensor in (*op.operands, *op.outputs)]
    if ranks != [4, 4, 1, 4] or padding not in _PADDINGS or min(stride_w, stride_h) < 1:
        raise UserError(
            f"The model is corrupt: {op} has tensors of ranks {ranks}, padding {padding} "
            f"and strides {stride_h} and {stride_w}. Export it again."
        )
    x, weights, bias, made = *op.operands, op.outputs[0]
    b = Builder(op.layer)
    shape = _output_shape(b, x, made, (1, stride_h, stride_w, 0))
    fields = {"padding": _PADDINGS[padding], "strideW": stride_w, "strideH": stride_h}
    b.add("TRANSPOSE_CONV", (shape, weights, x, bias), made, "TransposeConvOptions", **fields)
    return {op: b.operators}


def _output_shape(b: Builder, x: Tensor, made: Tensor, steps: tuple[int, ...]) -> Tensor:
    """A constant, or for a dynamic input `steps` times its shape plus a constant."""
    name = f"{made.name}/output_shape"
    if not x.is_dynamic:
        return constant(name, made.shape, DType.int32)
    sizes, scaled, shape = (Tensor(name + end, DType.int32, (4,)) for end in ("/in", "/scaled", ""))
    rest = [out - step * n for out, step, n in zip(made.shape, steps, x.shape, strict=True)]
    b.add("SHAPE", [x], sizes, "ShapeOptions", outType=DType.int32)
    b.map("MUL", sizes, constant(f"{name}/steps", steps, DType.int32), into=scaled)
    return b.map("ADD", scaled, constant(f"{name}/rest", rest, DType.int32), into=shape)
