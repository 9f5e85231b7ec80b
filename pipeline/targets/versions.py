"""LiteRT's operator versions, by which an older runtime refuses what it would get wrong."""

from pipeline.graph import DType, Operator, Tensor
from pipeline.targets.rule import Rule


def integer_version(op: Operator, rule: Rule) -> int:
    wide = any(tensor.dtype is DType.int16 for tensor in (*op.sources, *op.outputs))
    return max(op.version, rule.versions[wide])


def conversion_version(source: Tensor, made: Tensor) -> int:
    if made.is_float:
        return {DType.uint8: 1, DType.int8: 2, DType.int16: 3}[source.dtype]
    return 2 if made.dtype is DType.int16 else 1
