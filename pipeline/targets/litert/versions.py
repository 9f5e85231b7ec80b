"""LiteRT's operator versions, by which an older runtime refuses what it would get wrong.

The kernel table has the version of each plain kernel. The forms here came later.
The numbers are those of LiteRT's converter (op_version.cc and runtime_version.cc).
"""

import json
import math
from dataclasses import replace
from functools import cache
from pathlib import Path

from pipeline.graph import DType, Model, Operator, Tensor, Trait
from pipeline.targets.kernel import Kernel

_METADATA, _WIDENING = "min_runtime_version", (DType.int8, DType.int16)
_RANK_5 = {"PAD": 4, "PADV2": 4, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4}
_BROADCASTING = "MAXIMUM", "MINIMUM", "SUB"
_RANK_5 |= dict.fromkeys((*_BROADCASTING, "SELECT"), 3)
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
    versions = [op.version, kernel.version if kernel else 1, _form_version(op)]
    versions += [since for name, since in _OPTIONS.get(op.code, {}).items() if op.option(name)]
    broadcasts = op.code not in _BROADCASTING or op.operands[0].shape != op.operands[1].shape
    if broadcasts and any(len(tensor.shape) > 4 for tensor in (*op.operands, *op.outputs)):
        versions.append(_RANK_5.get(op.code, 1))
    return max(versions)


def _form_version(op: Operator) -> int:
    if not op.operands:
        return 1
    first, *rest = op.operands
    match op.code:
        case "CONV_2D" if first.shape[-1:] != rest[0].shape[-1:]:  # Grouped.
            return 6
        case "DEPTHWISE_CONV_2D" if max(op.option(f"dilation{x}Factor", 1) for x in "HW") > 1:
            return 2
        case "FULLY_CONNECTED" if len(op.inputs) == 2:
            return 6
        case "MUL" if first.is_quantized and _rescales_up(op):
            return 3
        case "BROADCAST_TO":
            return 2
        case "TRANSPOSE" if len(first.shape) > 5:
            return 6
        case "TRANSPOSE_CONV" if len(rest) == 3:  # With a bias.
            return 3
    return 1


def _rescales_up(op: Operator) -> bool:
    *inputs, output = (float(t.grid.scale[0]) for t in (*op.operands, *op.outputs) if t.grid)
    return math.prod(inputs) >= output


def _conversion_version(before: Tensor, after: Tensor) -> int:
    if not after.is_float:
        return 2 if after.dtype is DType.int16 else 1
    if before.is_constant and before.dtype is DType.int8:  # With a scale for each channel.
        return 5
    return {DType.int8: 2, DType.int16: 3, DType.float16: 3, DType.int4: 6}.get(before.dtype, 1)


def with_runtime_version(model: Model) -> Model:
    """Bring the metadata `min_runtime_version`, if the model has it, in line with its operators."""
    if _METADATA not in dict(model.metadata):
        return model
    releases = ["1.5.0", *filter(None, map(_release, model.operators))]
    newest = max(releases, key=lambda release: tuple(map(int, release.split("."))))
    entries = (
        (k, newest.encode().ljust(16, b"\0") if k == _METADATA else v) for k, v in model.metadata
    )
    return replace(model, metadata=tuple(entries))


def _release(op: Operator) -> str | None:
    """The first release of TensorFlow Lite that runs an operator, by which LiteRT still counts."""
    if op.code == "QUANTIZE" and (op.operands[0].dtype, op.outputs[0].dtype) == _WIDENING:
        return "2.22.0"  # It got no version of its own. LiteRT 2.1.0 refuses it.
    releases = _releases().get(op.code)
    return releases[min(max(op.version, 1), len(releases)) - 1] if releases else None


@cache
def _releases() -> dict[str, list[str]]:
    """By operator, the release that brought each of its versions, from version 1 on."""
    return dict(json.loads(Path(__file__).with_name("releases.json").read_bytes()))
