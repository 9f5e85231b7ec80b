"""What the tests of target=tflm and target=ethos_u share."""

from importlib.util import find_spec

import pytest

from pipeline.engine.score import Scorer
from pipeline.graph import DType, Tensor
from pipeline.rewrite.base import rewritten
from tests.support.in_memory import quantized, samples_of
from tests.support.kernel_cases import CASES, CaseNet, moves

needs_tflm = pytest.mark.skipif(not find_spec("tflite_micro"), reason="needs the extra tflm")
needs_vela = pytest.mark.skipif(not find_spec("ethosu"), reason="needs the extra ethos-u")


def _shaped_by_itself(n):
    x = n.input(1, 6, signature=(-1, 6))
    shape = n.add(
        "SHAPE", [x], Tensor("shape", DType.int32, (2,)), "ShapeOptions", outType=DType.int32
    )
    return n.add("RESHAPE", [n.map("TANH", x), shape], (1, 6))


def _masked(n):
    inputs = n.flags(1, 8), n.ints([[[0, column] for column in range(8)]])
    mask = n.add("GATHER_ND", inputs, Tensor("mask", DType.bool, (1, 8)))
    return n.add("SELECT_V2", [mask, n.input(4, 8), n.const(-2.0)], (4, 8))


# The forms of the LiteRT table but for its slow ones, and those that only these targets rewrite.
FORMS = {
    **{(c, name): form for c in CASES for name, form in CASES[c].items() if "long" not in name},
    ("EMBEDDING_LOOKUP", "long_rows"): CASES["EMBEDDING_LOOKUP"]["long_rows"],
    ("SQUARE", "plain"): lambda n: n.map("SQUARE", n.input(8, 8)),
    ("NEG", "plain"): lambda n: n.map("NEG", n.input(8, 8)),
    ("DIV", "by_channel"): lambda n: n.map("DIV", n.input(8, 4), n.const([1, -2, 0.5, 3])),
    ("SELECT", "rows"): lambda n: n.add(
        "SELECT", [n.flags(4), n.input(4, 4), n.input(4, 4)], (4, 4)
    ),
    ("TILE", "often"): lambda n: moves((2, 3), (2, 69), [1, 23])(n, "TILE"),
    ("CONCATENATION", "many"): lambda n: n.concatenate([n.input(2, 3) for _ in range(13)], -1),
    ("MEAN", "batch"): lambda n: n.reduce("MEAN", n.input(3, 4, 4, 5), [1, 2]),
    ("MEAN", "deep"): lambda n: n.reduce("MEAN", n.input(1, 3, 5, 16), [3], keep=True),
    ("PAD", "channels"): lambda n: moves((1, 16, 16, 20), (1, 16, 16, 27), [[0, 0]] * 3 + [[3, 4]])(
        n, "PAD"
    ),
    ("CONV_2D", "stem"): lambda n: n.conv(n.input(1, 48, 48, 3), 24, 3, stride=2, act=3),
    ("GATHER_ND", "in_order"): _masked,
    ("RESHAPE", "computed"): _shaped_by_itself,
}


def case(key):
    """The float model of one of `FORMS`, and its samples."""
    net = CaseNet()
    outputs = FORMS[key](net)
    model = net.model(*outputs if isinstance(outputs, tuple) else [outputs])
    return model, samples_of(net.samples())


def result_of(model, samples, target, dtype, layers=None, **keys):
    """Rewritten and quantized for a target, with inputs and outputs of the same type."""
    model = rewritten(model, *target.rewrites)
    if dtype is DType.float32:
        return target.export(model)
    keys = {"output_model_dtype": dtype, "input_type": dtype, "output_type": dtype, **keys}
    return quantized(model, samples, target, layers and layers(model), **keys)


def sqnr_db(model, session, samples):
    return Scorer(model, samples).score(session).worst_sqnr_db
