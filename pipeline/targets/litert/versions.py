"""LiteRT's operator versions, by which an older runtime refuses what it would get wrong.

The kernel table has the version of each plain kernel. The forms here came later.
The numbers are those of LiteRT's converter (tools/versioning/op_version.cc).
"""

from pipeline.graph import DType, Operator, Tensor, Trait
from pipeline.targets.kernel import Kernel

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


def version_of(op: Operator, kernel: Kernel | None) -> int:
    """Return the version that an operator needs. It is never below the one that it has."""
    if op.has(Trait.CONVERTS):
        return max(op.version, _conversion_version(op.operands[0], op.outputs[0]))
    if kernel is None:
        return op.version
    versions = [op.version, kernel.version, _form_version(op)]
    versions += [since for name, since in _OPTIONS.get(op.code, {}).items() if op.option(name)]
    if any(len(tensor.shape) > 4 for tensor in (*op.operands, *op.outputs)):
        versions.append(_RANK_5.get(op.code, 1))
    return max(versions)


def _form_version(op: Operator) -> int:
    first, *rest = op.operands
    match op.code:
        case "CONV_2D" if first.shape[-1:] != rest[0].shape[-1:]:  # Grouped.
            return 6
        case "TRANSPOSE" if len(first.shape) > 5:
            return 6
        case "TRANSPOSE_CONV" if len(rest) == 3:  # With a bias.
            return 3
    return 1


def _conversion_version(before: Tensor, after: Tensor) -> int:
    if not after.is_float:
        return 2 if after.dtype is DType.int16 else 1
    if before.is_constant and before.dtype is DType.int8:  # With a scale for each channel.
        return 5
    return {DType.int8: 2, DType.int16: 3, DType.int4: 6}.get(before.dtype, 1)
