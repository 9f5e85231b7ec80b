"""LiteRT's operator versions, by which an older runtime refuses what it would get wrong.

A row of the table has the version of the plain 8-bit and 16-bit kernel. The forms here came later.
The numbers are those of LiteRT's converter (tools/versioning/op_version.cc).
"""

from pipeline.graph import DType, Operator, Tensor
from pipeline.targets.rule import Rule

_INT4 = {"CONV_2D": 7, "DEPTHWISE_CONV_2D": 7, "FULLY_CONNECTED": 10}
_RANK_5 = {"PAD": 4, "PADV2": 4, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4}
_RANK_5 |= dict.fromkeys(("MAXIMUM", "MINIMUM", "SELECT", "SUB"), 3)
_OPTIONS = {
    "FULLY_CONNECTED": {"keepNumDims": 5},
    "GATHER": {"batchDims": 5},
    "RESIZE_BILINEAR": {"halfPixelCenters": 3},
    "RESIZE_NEAREST_NEIGHBOR": {"halfPixelCenters": 3, "alignCorners": 3},
    "STRIDED_SLICE": {"ellipsisMask": 6, "newAxisMask": 6, "offset": 8},
    "TRANSPOSE_CONV": {"fusedActivationFunction": 4},
}


def integer_version(op: Operator, rule: Rule) -> int:
    """Never below the float operator's, which covers what does not depend on the types."""
    tensors = *op.sources, *op.outputs
    wide = any(t.dtype is DType.int16 and t.is_quantized for t in tensors)
    versions = [op.version, rule.versions[wide], _form_version(op, wide)]
    versions += [since for name, since in _OPTIONS.get(op.code, {}).items() if op.option(name)]
    if any(tensor.dtype is DType.int4 for tensor in tensors):
        versions.append(_INT4[op.code])
    if any(len(tensor.shape) > 4 for tensor in tensors):
        versions.append(_RANK_5.get(op.code, 1))
    return max(versions)


def _form_version(op: Operator, wide: bool) -> int:
    first, *rest = op.sources
    match op.code:
        case "CONV_2D" if first.shape[-1:] != rest[0].shape[-1:]:  # Grouped.
            return 6
        case "EMBEDDING_LOOKUP" if op.outputs[0].is_float:  # With a scale for each row.
            return 4
        case "FULLY_CONNECTED" if wide and rest[0].dtype is DType.int4:
            return 13
        case "TRANSPOSE" if len(first.shape) > 5:
            return 6
        case "TRANSPOSE_CONV" if len(rest) == 3:  # With a bias.
            return 3
    return 1


def conversion_version(source: Tensor, made: Tensor) -> int:
    if made.is_float:
        return {DType.uint8: 1, DType.int8: 2, DType.int16: 3}[source.dtype]
    return 2 if made.dtype is DType.int16 else 1
