"""One weight for each buffer, however many operators and signatures read it."""

from dataclasses import dataclass, field

from pipeline.graph import Model, Operator, Tensor


@dataclass(frozen=True, eq=False)
class Weight:
    """A weight is one buffer of weights or one lookup table, with the operators that read it."""

    uses: list[Operator] = field(default_factory=list)


def address(constant: Tensor) -> int:
    """Where a constant's buffer lies, which is the same for all tensors that share it."""
    assert constant.data is not None
    return constant.data.ctypes.data


def weights_of(model: Model) -> dict[Operator, Weight]:
    """The weight of each operator that has constant float weights or a constant float table."""
    by_address: dict[int, Weight] = {}
    for op in model.operators:
        if (first := op.input(min(op.matrices, default=None))) and first.is_float and first.size:
            by_address.setdefault(address(first), Weight()).uses.append(op)
    return {op: weight for weight in by_address.values() for op in weight.uses}


def sole_users(model: Model) -> set[Operator]:
    """The weighted operators whose constants can change without storing a buffer twice."""
    return {
        op
        for op, weight in weights_of(model).items()
        if [use for use in weight.uses if use.layout] == [op]
        if op.bias is None or (op.bias.is_constant and op.bias.is_float)
    }


def is_gate(op: Operator) -> bool:
    """Whether an operator is a 1x1 depthwise one, which only scales each channel."""
    return op.code == "DEPTHWISE_CONV_2D" and op.operands[1].shape[1:3] == (1, 1)
