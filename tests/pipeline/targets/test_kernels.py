"""Every row of the LiteRT table, on the real kernels, against the simulation."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from pipeline.engine.session import Session
from pipeline.formats.flatbuffer.writer import serialize
from pipeline.graph import DType, Granularity, Graph, Grid, Mode, Model, Tensor
from pipeline.graph.arithmetic import round_onto
from pipeline.graph.ops import OPS, UNKNOWN
from pipeline.plan.conversions import Inserter
from pipeline.targets.litert import LiteRT
from pipeline.targets.litert.kernels import INT8, INT16
from tests.support.in_memory import quantized, runtimes, samples_of, worst_sqnr
from tests.support.kernel_cases import CASES, CaseNet

TARGET = LiteRT()
ROWS = {code: row for code, row in TARGET.kernels.items() if INT8 in row}
WIDTHS = DType.int8, DType.int16
# In steps of the output. The 16-bit kernels that interpolate in a table stay under one 8-bit step.
WIDE_TOLERANCE = {"EXP": 64, "GELU": 16, "LOGISTIC": 4, "SOFTMAX": 128, "TANH": 4}


def built(form, gains=()):
    net = CaseNet()
    outputs = form(net)
    model = net.model(*outputs if isinstance(outputs, tuple) else [outputs])
    arrays = net.samples()
    for name, gain in zip([t.name for t in net.inputs if t.is_float], gains, strict=False):
        arrays[name] *= np.float32(gain)
    return model, samples_of(arrays)


def steps_off(result, samples):
    """The largest difference between a real kernel and the simulation."""
    sessions, graph = runtimes(result), result.main
    simulation, steps = sessions.pop("simulation"), [0.0]
    last = graph.producer[graph.outputs[0]]
    step = last.operands[0].grid.scale[0] if last.code == "DEQUANTIZE" else 1e-4
    for sample in samples:
        pairs = zip(graph.inputs, sample, strict=True)
        exact = [t.grid.real(round_onto(x, t.grid)) if t.grid else x for t, x in pairs]
        for session in sessions.values():
            for expected, actual in zip(simulation.run(exact), session.run(exact), strict=True):
                steps.append(np.abs(actual - expected).max() / step)
    return np.max(steps)


def check(code, model, samples, dtype, **keys):
    keys |= {"output_model_dtype": dtype, "input_type": dtype, "levels": [4, 8, 16]}
    result = quantized(model, samples, TARGET, **keys)
    op = [op for op in result.operators if op.code == code][-1]
    assert any(tensor.is_quantized for tensor in op.operands)
    assert steps_off(result, samples) <= 0.1 + (
        WIDE_TOLERANCE.get(code, 2) if dtype.bits > 8 else 1
    )
    return op


def widths(code):
    return WIDTHS if INT16 in ROWS[code] else WIDTHS[:1]


def test_every_row_has_a_case():
    assert CASES.keys() == ROWS.keys()


@pytest.mark.parametrize(("code", "form"), [(c, form) for c in CASES for form in CASES[c]])
def test_kernel_agrees_with_the_simulation(code, form):
    model, samples = built(CASES[code][form])
    for dtype in widths(code):
        check(code, model, samples, dtype)
        if OPS.get(code, UNKNOWN).layout:
            check(code, model, samples, dtype, granularity=Granularity.layer)
        if Mode(dtype, DType.int4) in ROWS[code]:
            assert check(code, model, samples, dtype, weight_bits=4).inputs[1].dtype is DType.int4


# At these scales float EXP overflows, and float L2_NORMALIZATION meets its own epsilon.
RESCALING = [
    c for c, row in ROWS.items() if not row[INT8].strict and c not in ("EXP", "L2_NORMALIZATION")
]


@pytest.mark.parametrize("code", RESCALING)
def test_kernel_at_extreme_scales(code):
    names = [next(iter(CASES[code])), *CASES[code].keys() & {"relu6", "itself", "pointwise"}]
    for name, gains in itertools.product(names, [(1e-12, 1e-12), (1e-6, 1), (30, 30), (1e3, 1e5)]):
        model, samples = built(CASES[code][name], gains)
        for dtype in widths(code):
            check(code, model, samples, dtype)


# A plan goes from int16 to uint8 through int8.
CONVERSIONS = [
    pair
    for pair in itertools.product(TARGET.io_types, repeat=2)
    if pair not in [(DType.float32, DType.float32), (DType.int16, DType.uint8)]
]


@pytest.mark.parametrize(("given", "made"), CONVERSIONS)
def test_conversion_at_any_ratio(given, made):
    def tensor(dtype, scale):
        zero = {DType.int8: -100, DType.uint8: 228}.get(dtype, 0)
        grid = None if dtype is DType.float32 else Grid.of(dtype, scale, zero)
        return Tensor(f"{dtype}_{scale}", dtype, (67,), grid=grid)

    for ratio in 1.37 * 2.0 ** np.arange(-36, 40, 5):
        x, y = tensor(given, ratio), tensor(made, 1)
        values = np.linspace(-ratio, ratio, 67, dtype=np.float32)
        if x.grid:
            values = x.grid.real(np.linspace(given.limits[0] + 1, given.limits[1], 67).astype(int))
        inserter = Inserter(Graph((x,), (y,), ()), TARGET)
        inserter.convert(x, y, peak=ratio)
        model = TARGET.export(Model((Graph((x,), (y,), tuple(inserter.operators)),)))
        expected = np.clip(values, *y.grid.span) if y.grid else values
        for delegate in False, True:
            [actual] = Session(model, delegate=delegate).run([values])
            np.testing.assert_allclose(actual, expected, atol=1.01 if y.grid else 1e-3 * ratio)


def level(n, *shape):
    return n.drawn(lambda x: 1 + 0.01 * x, *shape)


def dynamic_mean(n):
    return n.reduce("MEAN", n.input(1, 4, 4, 2, signature=(1, -1, -1, 2)), [1, 2])


def uneven_resize(n):
    inputs = n.input(1, 6, 6, 1), n.ints([333, 333])
    return n.add("RESIZE_BILINEAR", inputs, (1, 333, 333, 1), "ResizeBilinearOptions")


def long_matmul(n):
    inputs = level(n, 1, 40_000), level(n, 40_000, 1)
    return n.add("BATCH_MATMUL", inputs, (1, 1), "BatchMatMulOptions")


REFUSED = {
    "a long mean": (lambda n: n.reduce("MEAN", level(n, 1, 400, 400, 1), [1, 2]), DType.int16),
    "a long sum": (lambda n: n.reduce("SUM", level(n, 1, 160_000), [1]), DType.int16),
    "a mean of any size": (dynamic_mean, DType.int16),
    "a long pool": (
        lambda n: n.pool(level(n, 1, 400, 400, 1), "AVERAGE_POOL_2D", 400),
        DType.int16,
    ),
    "a long softmax": (lambda n: n.softmax(n.drawn(lambda x: 4 * x, 1, 5000)), DType.int16),
    "a coarse table": (lambda n: n.map("RSQRT", n.positive(64)), DType.int16),
    "a wide slope": (lambda n: n.map("PRELU", n.input(8, 4), n.const(n.normal(4))), DType.int16),
    "a long product": (long_matmul, DType.int8),
    "a computed divisor": (lambda n: n.map("DIV", n.input(64), level(n, 64)), DType.int8),
    "a drifting resize": (uneven_resize, DType.int8),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_kernel_gets_wrong_stays_float(name):
    form, dtype = REFUSED[name]
    model, samples = built(form)
    result = quantized(model, samples, TARGET, output_model_dtype=dtype)
    assert not any(tensor.is_quantized for tensor in result.tensors)
    assert worst_sqnr(model, result, samples) > 60


@pytest.mark.parametrize(
    ("code", "form", "keys", "version"),
    [
        ("CONV_2D", "plain", {}, 3),
        ("CONV_2D", "grouped", {}, 6),
        ("FULLY_CONNECTED", "rank_3", {}, 5),
        ("FULLY_CONNECTED", "plain", {"weight_bits": 4}, 10),
        ("RESIZE_BILINEAR", "half_pixel", {}, 3),
        ("SLICE", "rank_5", {}, 5),
        ("EMBEDDING_LOOKUP", "long_rows", {"output_model_dtype": DType.int16}, 4),
    ],
)
def test_operator_version(code, form, keys, version):
    """The numbers are those of LiteRT's converter, in tools/versioning/op_version.cc."""
    result = quantized(*built(CASES[code][form]), TARGET, **keys)
    assert [op.version for op in result.operators if op.code == code] == [version]


@pytest.mark.parametrize("code", CASES)
def test_litert_has_the_written_version_and_refuses_an_unknown_one(code):
    model, samples = built(next(iter(CASES[code].values())))
    for dtype in widths(code):
        result = quantized(model, samples, TARGET, output_model_dtype=dtype, levels=[8, 16])
        Interpreter(model_content=bytes(serialize(result)))
        later = {op: [replace(op, version=99)] for op in result.operators if op.code == code}
        with pytest.raises(ValueError, match="version '99'"):
            Interpreter(model_content=bytes(serialize(result.replacing(later))))
