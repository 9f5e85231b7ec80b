"""Graphs that break quantizers, each kind in several forms, on both targets and at both widths."""

import numpy as np
import pytest

from pipeline.graph import DType, Tensor
from pipeline.targets.circle import Circle
from pipeline.targets.litert import LiteRT
from tests.support.hard_cases import check_hard_case
from tests.support.in_memory import quantized, samples_of, worst_sqnr
from tests.support.kernel_cases import INT, CaseNet
from tests.support.nets import RELU, RELU6, codes
from tests.support.shared import folders, needs_shared

TARGETS = pytest.mark.parametrize("target", [Circle(), LiteRT()], ids=lambda t: t.name)
LOWEST = float(np.finfo(np.float32).min)
FAR = [-1e4, -1e9, LOWEST, -np.inf]
CAUSAL = np.tril(np.ones((8, 8), bool))
IMAGE = 1, 8, 8, 4


def check(target, n, *outputs, level=24, unseen=None, widths=(8, 16), change=None):
    """Calibrate on 32 samples and score 8 others. `unseen` and `change` edit some or all."""
    model, arrays = n.model(*outputs), n.samples(40)
    if change:
        change(arrays)
    calibration = samples_of({name: values[:32].copy() for name, values in arrays.items()})
    if unseen:
        unseen(arrays)
    test = samples_of({name: values[32:] for name, values in arrays.items()})
    for dtype in (dtype for dtype in target.integer_modes if dtype.bits in widths):
        result = quantized(model, calibration, target, output_model_dtype=dtype)
        for op in result.operators:
            if op.layout:
                assert op.data_input.dtype is dtype
        assert worst_sqnr(model, result, test) > level, dtype
    return result


def kept(n, *shape):
    """Ones and zeros, with a one at the start of each row."""
    return n.drawn(lambda x: (x > -0.5) | (np.arange(shape[-1]) == 0), *shape)


def hidden_by(n, far):
    return n.map("MUL", n.map("SUB", 1.0, kept(n, 1, 8)), far)


def additive(n, far, *shape):
    return n.drawn(lambda x: np.where((x > -0.5) | (np.arange(8) == 0), 0, far), *shape)


def causal(n, far):
    return n.const(np.where(CAUSAL, 0, far))


def selected(n, scores, far):
    keep = n.add("GREATER", [kept(n, 8, 8), n.const(0.5)], Tensor("keep", DType.bool, (8, 8)))
    return n.add("SELECT_V2", [keep, scores, n.const(far)], (8, 8))


def gathered(n, far):
    return n.add("GATHER", [causal(n, far), n.index(8, 8)], (8, 8), "GatherOptions")


def measured(n, scores):
    """A SHAPE reads the masked scores too."""
    shape = n.add("SHAPE", [scores], Tensor("shape", INT, (2,)), "ShapeOptions", outType=INT)
    return n.add("RESHAPE", [scores, shape], (8, 8))


MASKS = {
    "constant": lambda n, s, far: n.map("ADD", s, causal(n, far)),
    "subtracted": lambda n, s, far: n.map("SUB", s, causal(n, -far)),
    "selected": selected,
    "select, then add": lambda n, s, far: n.map("ADD", selected(n, n.const(0.0), far), s),
    "minimum": lambda n, s, far: n.map("MINIMUM", s, n.const(np.where(CAUSAL, -far, far))),
    "gathered": lambda n, s, far: n.map("ADD", s, gathered(n, far)),
    "scaled": lambda n, s, far: n.map("MUL", n.map("ADD", s, causal(n, far)), 0.5),
    "divided": lambda n, s, far: n.map("DIV", n.map("ADD", s, causal(n, far)), 2.0),
    "reshaped": lambda n, s, far: n.reshape(n.map("ADD", s, causal(n, far)), [1, 8, 8]),
    "measured": lambda n, s, far: measured(n, n.map("ADD", s, causal(n, far))),
    "input": lambda n, s, far: n.map("ADD", s, additive(n, far, 8, 8)),
    "reshaped input": lambda n, s, far: n.map("ADD", n.reshape(additive(n, far, 8), [1, 8]), s),
    "computed": lambda n, s, far: n.map("ADD", s, hidden_by(n, far)),
    "computed, subtracted": lambda n, s, far: n.map("SUB", s, hidden_by(n, -far)),
    "computed from -1": lambda n, s, far: n.map(
        "ADD", s, n.map("MUL", n.map("SUB", kept(n, 1, 8), 1.0), -far)
    ),
    "cancelled": lambda n, s, far: n.map(
        "ADD", s, n.map("ADD", n.map("MUL", kept(n, 1, 8), -far), far)
    ),
    "two": lambda n, s, far: n.map("ADD", n.map("ADD", s, causal(n, far)), hidden_by(n, far)),
}
# These multiply the far value by zero, take it as a sample or add it to itself.
FARTHEST = {"input": LOWEST, "computed": LOWEST, "two": LOWEST, "cancelled": -1e9}


def attention(n, mask):
    x = n.input(8, 16)
    keys = n.dense(x, 16, weights=n.normal(16, 16, std=0.08))
    scores = n.add("BATCH_MATMUL", [n.dense(x, 16), keys], (8, 8), "BatchMatMulOptions", adjY=True)
    weights = n.softmax(mask(scores))
    shape = *weights.shape[:-1], 16
    return n.add("BATCH_MATMUL", [weights, n.dense(x, 16)], shape, "BatchMatMulOptions")


@TARGETS
@pytest.mark.parametrize("form", MASKS)
def test_a_mask_sets_no_scale(target, form):
    farthest = next((far for word, far in FARTHEST.items() if word in form), -np.inf)
    for far in FAR[: FAR.index(farthest) + 1]:
        n = CaseNet()
        check(target, n, attention(n, lambda s, n=n, far=far: MASKS[form](n, s, far)))


@TARGETS
@pytest.mark.parametrize("form", ["selected", "select, then add", "input", "computed"])
def test_a_mask_that_calibration_never_saw(target, form):
    n, real = CaseNet(), {}

    def nothing_hidden(arrays):
        real["x1"] = arrays["x1"].copy()
        arrays["x1"][:] = form != "input"

    made = attention(n, lambda scores: MASKS[form](n, scores, -1e9))
    check(target, n, made, change=nothing_hidden, unseen=lambda arrays: arrays.update(real))


@TARGETS
@pytest.mark.parametrize("far", [-1e9, LOWEST])
def test_a_row_that_is_wholly_masked(target, far):
    n, mask = CaseNet(), np.where(CAUSAL & (np.arange(8) != 5)[:, None], 0, far)
    check(target, n, attention(n, lambda scores: n.map("ADD", scores, n.const(mask))))


@TARGETS
def test_a_mask_that_is_an_output_too(target):
    n = CaseNet()
    mask = hidden_by(n, -1e9)
    check(target, n, attention(n, lambda scores: n.map("ADD", scores, mask)), mask)


@TARGETS
def test_a_mask_from_a_logarithm(target):
    n = CaseNet()
    check(target, n, attention(n, lambda s: n.map("ADD", s, n.map("LOG", kept(n, 1, 8)))))


@TARGETS
@pytest.mark.parametrize("far", FAR)
def test_a_mask_in_a_bias(target, far):
    n = CaseNet()
    check(target, n, n.softmax(n.dense(n.input(4, 16), 6, bias=[0, far, 0.5, 0, far, 0])))


@TARGETS
def test_a_mask_before_a_softmax_that_is_written_out(target):
    n = CaseNet()
    x = n.map("ADD", n.dense(n.input(8, 16), 8), causal(n, -1e9))
    x = n.map("EXP", n.map("SUB", x, n.reduce("REDUCE_MAX", x, [1], keep=True)))
    check(target, n, n.map("DIV", x, n.reduce("SUM", x, [1], keep=True)))


@TARGETS
def test_a_mask_before_arg_max(target):
    n = CaseNet()
    x = n.map("ADD", n.dense(n.input(8, 16), 8), causal(n, -1e9))
    best = n.add(
        "ARG_MAX", [x, n.ints(1)], Tensor("best", INT, (8,)), "ArgMaxOptions", outputType=2
    )
    check(target, n, best, level=12)


@TARGETS
@pytest.mark.parametrize("far", FAR)
@pytest.mark.parametrize("reader", ["MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN", "RELU"])
def test_a_far_pad_sets_no_scale(target, reader, far):
    n = CaseNet()
    x = n.conv(n.drawn(np.tanh, *IMAGE), 4, bias=np.full(4, -1.0))
    value = n.const(-far if reader == "REDUCE_MIN" else far)
    x = n.add("PADV2", [x, n.ints([[0, 0], [1, 1], [1, 1], [0, 0]]), value], (1, 10, 10, 4))
    if reader.startswith("REDUCE"):
        x = n.reduce(reader, x, [1, 2], keep=True)
    else:
        x = n.map(reader, x) if reader == "RELU" else n.pool(x)
    check(target, n, n.conv(x, 4))


@TARGETS
@pytest.mark.parametrize("far", FAR)
@pytest.mark.parametrize(("code", "sign"), [("MAXIMUM", 1), ("MINIMUM", -1)])
def test_a_limit_outside_the_range(target, code, sign, far):
    n = CaseNet()
    limits = n.const(sign * np.array([far, 6, 0, far]))
    check(target, n, n.conv(n.map(code, n.conv(n.input(*IMAGE), 4), limits), 4))


@TARGETS
@pytest.mark.parametrize("code", ["LOGISTIC", "TANH", "RELU6", "HARD_SWISH", "GELU", "ELU", "EXP"])
def test_a_range_is_limited_to_what_its_reader_tells_apart(target, code):
    n = CaseNet()
    x = n.conv(n.input(*IMAGE), 4, weights=n.normal(4, 1, 1, 4, std=0.2), bias=[0, -900, 1, 0])
    check(target, n, n.conv(n.map(code, x), 4))


@TARGETS
def test_exp_of_large_values(target):
    n = CaseNet()
    x = n.dense(n.input(4, 8), 8, weights=n.normal(8, 8, std=0.1), bias=np.full(8, 20))
    check(target, n, n.map("EXP", x))


def power(n, x, square):
    squares = {
        "MUL": lambda: n.map("MUL", x, x),
        "SQUARE": lambda: n.map("SQUARE", x),
        "POW": lambda: n.map("POW", x, 2.0),
        "SQUARED_DIFFERENCE": lambda: n.map("SQUARED_DIFFERENCE", x, 0.0),
    }
    return n.reduce("MEAN", squares[square](), [1], keep=True)


def centred(n, x):
    return n.map("SUB", x, n.reduce("MEAN", x, [1], keep=True))


def plus(n, x, square="MUL", epsilon=1e-6):
    return n.map("ADD", power(n, x, square), epsilon)


NORMS = {
    "layer": lambda n, x: NORMS["rms"](n, centred(n, x)),
    "rms": lambda n, x: n.map("MUL", x, n.map("RSQRT", plus(n, x))),
    "square": lambda n, x: n.map("MUL", x, n.map("RSQRT", plus(n, x, "SQUARE", 1e-12))),
    "pow": lambda n, x: n.map("MUL", x, n.map("RSQRT", plus(n, x, "POW", 1e-5))),
    "reshaped": lambda n, x: n.map(
        "MUL",
        x,
        n.reshape(n.map("RSQRT", n.reshape(plus(n, x, "SQUARED_DIFFERENCE"), [8])), [8, 1]),
    ),
    "maximum": lambda n, x: n.map(
        "MUL", x, n.map("RSQRT", n.map("MAXIMUM", power(n, x, "MUL"), 1e-12))
    ),
    "sqrt, div": lambda n, x: n.map("DIV", x, n.map("SQRT", plus(n, x))),
    "epsilon outside": lambda n, x: n.map(
        "DIV", x, n.map("ADD", n.map("SQRT", power(n, x, "MUL")), 1e-6)
    ),
    "reciprocal": lambda n, x: n.map("MUL", x, n.map("DIV", 1.0, n.map("SQRT", plus(n, x)))),
    "pow -0.5": lambda n, x: n.map("MUL", x, n.map("POW", plus(n, x), -0.5)),
}


def pad_rows(arrays):
    arrays["x0"][:, -1] = 0


@TARGETS
@pytest.mark.parametrize("when", ["change", "unseen"])
@pytest.mark.parametrize("form", NORMS)
def test_a_normalization_survives_a_row_of_zeros(target, form, when):
    n = CaseNet()
    check(target, n, n.dense(NORMS[form](n, n.input(8, 64)), 16), **{when: pad_rows})


@TARGETS
def test_a_row_of_zeros_is_safe_at_any_mix_of_widths(target):
    n = CaseNet()
    model = n.model(NORMS["rms"](n, n.input(8, 64)))
    arrays = n.samples(8)
    pad_rows(arrays)
    adding, root = (op.layer for op in model.operators if op.code in ("ADD", "RSQRT"))
    modes = [target.mode(dtype) for dtype in (*target.integer_modes, DType.float32)]
    for layers in ({adding: a, root: b} for a in modes for b in modes):
        result = quantized(model, samples_of(arrays), target, layers)
        assert worst_sqnr(model, result, samples_of(arrays)) > 30, layers


def joined(n, code, parts):
    if code == "CONCATENATION":
        return n.concatenate(parts, 1)
    shape = parts[0].shape[0], len(parts), *parts[0].shape[1:]
    return n.add(code, parts, shape, "PackOptions", valuesCount=len(parts), axis=1)


@TARGETS
@pytest.mark.parametrize("join", ["CONCATENATION", "PACK"])
@pytest.mark.parametrize("code", ["LOGISTIC", "TANH", "SOFTMAX"])
@pytest.mark.parametrize("gain", [0.3, 300])
def test_a_fixed_scale_in_a_join(target, join, code, gain):
    n = CaseNet()
    x = n.input(4, 16)
    fixed = n.softmax(n.dense(x, 4)) if code == "SOFTMAX" else n.map(code, n.dense(x, 4))
    other = n.dense(x, 4, weights=n.normal(4, 16, std=gain / 4))
    check(target, n, n.reshape(joined(n, join, [n.reshape(fixed, [4, 4]), other]), [32]))


def fanout(n, gain):
    small = n.dense(n.input(4, 16), 8)
    large = n.dense(n.input(4, 16), 8, weights=n.normal(8, 16, std=gain / 4))
    return small, n.concatenate([small, large], 1)


@TARGETS
@pytest.mark.parametrize("gain", [100, 1e6])
def test_a_join_ruins_neither_its_small_part_nor_another_reader(target, gain):
    n = CaseNet()
    small, both = fanout(n, gain)
    check(target, n, n.add("TRANSPOSE", [both, n.ints([1, 0])], (16, 4)), n.dense(small, 4))


@TARGETS
def test_an_inner_join_does_not_ruin_another_reader(target):
    n = CaseNet()
    small, both = fanout(n, 100)
    check(target, n, n.dense(both, 4), n.dense(n.reshape(small, [2, 16]), 4))


@pytest.mark.parametrize(
    ("gain", "override", "dtype"),
    [
        (1, "seed=0", "int8"),
        (50, "seed=0", "float32"),
        (50, "quantize.allow_float=false", "int16"),
        (1e5, "seed=0", "float32"),
        (1e5, "quantize.allow_float=false", "int16"),
        (1e5, "solver.levels=[8,16]", "int16"),
        (50, "solver.levels=[8,32]", "float32"),
        (50, "solver.levels=[8]", "int8"),
        (50, "quantize.output_type=int8", "int8"),
        (50, "quantize.layer_params=[{op_type:CONCATENATION,dtype:int8}]", "int8"),
    ],
)
def test_the_width_of_an_output_join(run, tmp_path, gain, override, dtype):
    n = CaseNet()
    paths = n.save(tmp_path, fanout(n, gain)[1])
    model = run(*paths, "experiment=fast", "dump.min_sqnr_db=null", override).model
    assert str(model.operators[codes(model).index("CONCATENATION")].outputs[0].dtype) == dtype


@TARGETS
@pytest.mark.parametrize("gain", [1e-9, 1e-4, 1e4, 1e12])
def test_tiny_and_huge_ranges(target, gain):
    n = CaseNet()
    x = n.conv(n.drawn(lambda x: gain * x, *IMAGE), 8, 3, act=RELU, bias=gain * n.normal(8))
    y = n.depthwise(x, weights=n.normal(1, 3, 3, 8, std=0.3 / gain), act=RELU6)
    check(target, n, n.map("ADD", x, n.conv(x, 8, bias=None)), n.conv(y, 4))


@TARGETS
@pytest.mark.parametrize("layer", ["conv", "depthwise", "dense"])
@pytest.mark.parametrize("size", [0, 1e-20, 1e-8])
def test_the_bias_of_a_dead_channel_does_not_overflow(target, layer, size):
    n, live = CaseNet(), np.array([1, size, 1, 1])
    x, bias = n.input(*IMAGE), [0.1, -2.5, 0, 0]
    if layer == "depthwise":
        made = n.depthwise(x, weights=n.normal(1, 3, 3, 4, std=0.3) * live, bias=bias)
    else:
        weights = (n.normal(4, 4) * live[:, None]).reshape(
            (4, 4) if layer == "dense" else (4, 1, 1, 4)
        )
        made = getattr(n, layer)(x, 4, weights=weights, bias=bias)
    check(target, n, made)


@TARGETS
def test_the_bias_on_an_input_of_zeros_survives(target):
    n = CaseNet()
    silent = n.conv(n.drawn(np.zeros_like, *IMAGE), 4, bias=[300, -200, 100, 50])
    check(target, n, silent, n.map("ADD", n.conv(n.input(*IMAGE), 4), silent))


@TARGETS
def test_a_long_sum_does_not_overflow(target):
    n = CaseNet()
    x = n.drawn(lambda x: 1 + 0.01 * x, 1, 150_000)
    made = n.dense(x, 2, weights=np.ones((2, 150_000)), bias=None)
    result = check(target, n, made, widths=[8])
    data, weights, *_ = result.operators[codes(result).index("FULLY_CONNECTED")].inputs
    assert np.abs(weights.values.sum(1) / weights.grid.scale).max() * 255 < 2**31
    assert data.dtype.bits == 8


@TARGETS
def test_shared_constants_get_what_each_reader_needs(target):
    n = CaseNet()
    weights, bias = n.const(n.normal(4, 1, 1, 4)), n.const(n.normal(4))
    small = n.conv(n.input(*IMAGE), 4, weights=weights, bias=bias)
    large = n.conv(n.drawn(lambda x: 1000 * x, *IMAGE), 4, weights=weights, bias=bias)
    scaled = n.map("MUL", n.map("ADD", small, bias), weights)
    limited = n.map("MAXIMUM", n.drawn(lambda x: 1e-2 * x, 4, 1, 1, 4), weights)
    check(target, n, small, large, scaled, limited)


@TARGETS
def test_one_tensor_as_both_operands(target):
    n = CaseNet()
    x = n.conv(n.input(*IMAGE), 4)
    square = n.map("MUL", x, x)
    both = n.concatenate([n.map("ADD", square, square)] * 2, 3)
    check(target, n, n.conv(n.map("MAXIMUM", both, both), 4), level=20)


@needs_shared
@pytest.mark.parametrize("target", ["circle", "litert"])
@pytest.mark.parametrize("name", folders("cases"))
def test_hard_case(run, name, target):
    check_hard_case(run, name, f"target={target}", "solver=none")
