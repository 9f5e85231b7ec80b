"""Expresses the operators that only Circle has in those of LiteRT, for the simulation."""

from collections.abc import Callable
from itertools import chain, repeat

from pipeline.errors import UserError
from pipeline.graph import Operator, Tensor
from pipeline.graph.builder import Builder


def _normalized(b: Builder, x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    power = b.reduce("MEAN", b.map("MUL", x, x), axes, keep=True)
    return b.map("MUL", x, b.map("RSQRT", b.map("ADD", power, epsilon)))


def _instance_norm(b: Builder, op: Operator) -> None:
    """Normalize each channel. The axes are N, H, W, C at rank 4, and N, C, D at rank 3."""
    x, gamma, beta = op.operands
    axes, shape = ([1, 2], [-1]) if len(x.shape) == 4 else ([2], [-1, 1])
    centred = b.map("SUB", x, b.reduce("MEAN", x, axes, keep=True))
    normal = _normalized(b, centred, axes, op.option("epsilon", 0.0))
    inputs = b.map("MUL", normal, b.reshape(gamma, shape)), b.reshape(beta, shape)
    b.add("ADD", inputs, op.outputs[0], fusedActivationFunction=int(op.activation))


def _rms_norm(b: Builder, op: Operator) -> None:
    x, gamma = op.operands
    normal = _normalized(b, x, [len(x.shape) - 1], op.option("epsilon", 0.0))
    b.map("MUL", normal, gamma, into=op.outputs[0])


def _rope(b: Builder, op: Operator) -> None:
    """GPT-NeoX pairs the two halves of the last axis; GPT-J pairs neighbours."""
    x, sin, cos = op.operands
    last = len(x.shape) - 1
    if op.option("mode", 0) == 0:
        first, second = b.split(x, last, 2)
        turned = b.concatenate([b.map("MUL", second, -1.0), first], last)
    else:
        first, second = b.split(b.reshape(x, [-1, 2]), 1, 2)
        pairs = b.concatenate([b.map("MUL", second, -1.0), first], 1)
        turned = b.reshape(pairs, [-1, *x.shape[1:]])
    b.map("ADD", b.map("MUL", x, cos), b.map("MUL", turned, sin), into=op.outputs[0])


def _gru(b: Builder, op: Operator) -> None:
    """Unrolled over axis 0. As in ONE, the first weights act on the input and the second on h.

    The schema names them the other way round, and some files have the shapes to match.
    """
    x, on_input, input_bias, on_state, state_bias, state = op.inputs
    assert x and on_input and on_state and state
    if on_input.shape[-1:] != x.shape[-1:]:
        on_input, input_bias, on_state, state_bias = on_state, state_bias, on_input, input_bias
    width = state.shape[-1] if state.shape else 0
    if (on_input.shape, on_state.shape) != ((3 * width, *x.shape[2:]), (3 * width, width)):
        raise UserError(f"The weights of {op} do not fit {x} and {state}. Export the model again.")

    def gates(values: Tensor, weights: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
        shape = values.size // weights.shape[1], weights.shape[0]
        inputs = values, weights, bias
        return b.split(b.add("FULLY_CONNECTED", inputs, shape, "FullyConnectedOptions"), 1, 3)

    h, history = b.reshape(state, [-1, on_state.shape[1]]), []
    for step in b.split(x, 0, x.shape[0]):
        from_h, from_x = gates(h, on_state, state_bias), gates(step, on_input, input_bias)
        update, reset = (b.map("LOGISTIC", b.map("ADD", from_h[i], from_x[i])) for i in (0, 1))
        new = b.map("TANH", b.map("ADD", b.map("MUL", reset, from_h[2]), from_x[2]))
        h = b.map("ADD", new, b.map("MUL", update, b.map("SUB", h, new)))
        history.append(h)
    result = b.concatenate(history, 0) if op.outputs[0].size > h.size else h
    b.reshape(result, op.outputs[0].shape, into=op.outputs[0])


def _reshape(b: Builder, op: Operator) -> None:
    """In Circle the shape may be left to the output, and a 0 in it keeps the input's size."""
    x, given, made = op.operands[0], op.input(1), op.outputs[0]
    sizes = given.data if given else op.option("newShape")
    if given is None and sizes is None:
        b.reshape(x, made.shape_signature or made.shape, into=made)
    elif sizes is not None and x.size and 0 in sizes:
        kept = chain(x.shape, repeat(0))
        b.reshape(x, [size or own for size, own in zip(sizes, kept, strict=False)], into=made)
    else:
        b.operators.append(op)


def _unsupported(b: Builder, op: Operator) -> None:
    raise UserError(
        f"{op} has no counterpart in LiteRT, so the model cannot be run. Give a model that holds "
        "recorded ranges, with solver=none and no data."
    )


LOWERINGS: dict[str, Callable[[Builder, Operator], None]] = {
    "INSTANCE_NORM": _instance_norm,
    "RMS_NORM": _rms_norm,
    "ROPE": _rope,
    "GRU": _gru,
    "RESHAPE": _reshape,
    **dict.fromkeys(("BCQ_FULLY_CONNECTED", "BCQ_GATHER", "RUN_MODEL", "ATTENTION"), _unsupported),
}
