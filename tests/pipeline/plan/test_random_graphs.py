"""Seeded random graphs at random modes: what verifies runs, and agrees with the simulation.

The clean-up keeps their function, and a whole run ends in a verified model or a `UserError`.
"""

import re

import numpy as np
import pytest

from pipeline.engine.score import decibels
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.formats.flatbuffer.reader import parse_model
from pipeline.formats.flatbuffer.writer import serialize
from pipeline.graph import FLOAT, DType
from pipeline.graph.ops import VALID
from pipeline.rewrite.base import rewritten
from pipeline.targets.circle import Circle
from pipeline.targets.litert import LiteRT
from pipeline.targets.onert import Onert
from pipeline.targets.verify import verify
from stages.rewrite.cleanup import CLEANUP
from tests.support.in_memory import recipe_of, runtimes, samples_of
from tests.support.nets import RELU, RELU6, Net, save

SHAPE = 1, 6, 6, 8
UNARY = "ABS ELU GELU HARD_SWISH LOGISTIC NEG RELU RELU6 SIN TANH"


def halves(n, *tensors):
    half = 1, 6, 6, 4
    parts = [n.add("SLICE", [x, n.ints([0] * 4), n.ints(half)], half) for x in tensors]
    return n.concatenate(parts, 3)


def pooled(n, x, code):
    small = n.pool(x, code)
    return n.add("PAD", [small, n.ints([[0, 0], [1, 2], [2, 1], [0, 0]])], SHAPE)


def normalized(n, x):
    mean = n.reduce("MEAN", n.map("MUL", x, x), [1, 2, 3], keep=True)
    return n.map("MUL", x, n.map("RSQRT", n.map("ADD", mean, 1e-5)))


def one_of(n, options):
    return options[n.random.integers(len(options))]


def transposed(n, x, order):
    return n.add("TRANSPOSE", [x, n.ints(order)], [x.shape[axis] for axis in order])


def with_constant(n, x):
    """Arithmetic with a constant that is a scalar, or runs along any one axis, on either side."""
    axis = n.random.integers(len(x.shape))
    shape = one_of(n, [(), x.shape[-1:], (x.shape[axis], *[1] * (len(x.shape) - 1 - axis))])
    fixed = n.const(n.random.uniform(0.5, 2, shape) * n.random.choice([-1, 1], shape))
    code = one_of(n, ["ADD", "SUB", "MUL", "DIV"])
    operands = [x, fixed] if code == "DIV" else one_of(n, [[x, fixed], [fixed, x]])
    return n.add(code, operands, x.shape, fusedActivationFunction=one_of(n, [0, 0, RELU, RELU6]))


def between_transposes(n, x):
    order = n.random.permutation(4)
    x = transposed(n, x, order)
    for _ in range(n.random.integers(3)):
        x = with_constant(n, x) if n.random.integers(2) else n.map(one_of(n, UNARY.split()), x)
    back = np.argsort(order)
    return transposed(n, x, one_of(n, [back, back, back[[0, 2, 1, 3]]]))


def padded_conv(n, x):
    (top, bottom), (left, right) = (one_of(n, [(1, 1), (1, 1), (0, 2)]) for _ in "hw")
    x = n.add("PAD", [x, n.ints([[0, 0], [top, bottom], [left, right], [0, 0]])], (1, 8, 8, 8))
    inputs = x, n.const(n.normal(8, 3, 3, 8, std=0.1)), n.const(n.normal(8))
    return n.add("CONV_2D", inputs, SHAPE, "Conv2DOptions", strideH=1, strideW=1, padding=VALID)


def by_matrix(n, x):
    matrix = n.const(n.normal(*one_of(n, [(), (1,), (1, 6)]), 8, 8, std=0.3))
    adjoint = bool(n.random.integers(2))
    return n.add("BATCH_MATMUL", [x, matrix], SHAPE, "BatchMatMulOptions", adjY=adjoint)


def centred(n, x):
    axis = int(n.random.integers(1, 4))
    shape = [1 if i == axis else size for i, size in enumerate(SHAPE)]
    axes = n.ints(one_of(n, [axis, axis - 4, [axis]]))
    return n.map("SUB", x, n.add("MEAN", [x, axes], shape, "ReducerOptions", keepDims=True))


def grow_untidy(n, x, y):
    """What converters leave for the clean-up, and near misses of it."""
    shared = n.const(n.normal(8, 1, 1, 8, std=0.3))
    steps = [
        lambda: grow(n, x, y),
        lambda: grow(n, x, y),
        lambda: with_constant(n, x),
        lambda: with_constant(n, with_constant(n, one_of(n, [n.conv, n.dense])(x, 8))),
        lambda: with_constant(n, n.depthwise(x, bias=None)),
        lambda: with_constant(n, n.deconv(n.pool(x), 8)),
        lambda: with_constant(n, n.conv(n.conv(x, 8, weights=shared), 8, weights=shared)),
        lambda: n.map(one_of(n, ["RELU", "RELU6", "RELU_N1_TO_1"]), x),
        lambda: n.dense(x, 8, weights=n.map("MUL", n.const(n.normal(8, 8)), 0.3)),
        lambda: n.map("MUL", x, n.map("LOGISTIC", n.pool(y, "AVERAGE_POOL_2D", 6))),
        # Wide enough for the dynamic-range kernels to pay.
        lambda: n.dense(n.dense(x, 128, act=RELU), 8),
        lambda: between_transposes(n, x),
        lambda: padded_conv(n, x),
        lambda: by_matrix(n, x),
        lambda: centred(n, x),
    ]
    return one_of(n, steps)()


def grow(n, x, y):
    def pick(options):
        return one_of(n, options)

    act, bias = pick([0, RELU, RELU6]), pick(["random", None])
    steps = [
        lambda: n.conv(x, 8, pick([1, 3]), act=act, bias=bias),
        lambda: n.depthwise(x, act=act, bias=bias),
        lambda: n.dense(x, 8, act=act, bias=bias),
        lambda: n.deconv(n.pool(x), 8),
        lambda: n.map(pick(UNARY.split()), x),
        lambda: n.map(pick(["ADD", "MUL", "MAXIMUM", "MINIMUM"]), x, y),
        lambda: n.map(pick(["ADD", "SUB", "MUL", "MAXIMUM"]), x, n.const(n.normal(8))),
        lambda: n.reshape(n.reshape(x, [36, 8]), SHAPE),
        lambda: n.add("TRANSPOSE", [x, n.ints([0, 2, 1, 3])], SHAPE),
        lambda: n.softmax(x),
        lambda: halves(n, x, y),
        lambda: pooled(n, x, pick(["MAX_POOL_2D", "AVERAGE_POOL_2D"])),
        lambda: normalized(n, x),
    ]
    return pick(steps)()


def random_model(n, step=grow):
    tensors = [n.input(*SHAPE), n.input(*SHAPE)]
    for _ in range(n.random.integers(2, 9)):
        recent, other = tensors[-n.random.integers(1, 3)], tensors[n.random.integers(len(tensors))]
        tensors.append(step(n, recent, other))
    return n.model(tensors[-1], tensors[n.random.integers(len(tensors))])


def modes_of(target):
    bits = (8, 4) if 4 in target.levels else (8,)
    return [
        FLOAT,
        *(mode for level, mode in target.levels.items() if isinstance(level, str)),
        *(
            target.mode(dtype, granularity, weight_bits)
            for dtype in target.integer_modes
            for granularity in target.granularities[dtype]
            for weight_bits in bits
        ),
    ]


def power(values):
    return float(np.square(values).sum())


def outputs(session, samples):
    return [np.stack(column) for column in zip(*map(session.run, samples), strict=True)]


@pytest.mark.parametrize("target", [Circle(), LiteRT()], ids=lambda t: t.name)
@pytest.mark.parametrize("seed", range(40))
def test_what_verifies_runs_and_agrees(target, seed):
    n = Net(seed)
    model, samples = random_model(n), samples_of(n.samples(4))
    io_types = [str(n.random.choice(np.array(target.io_types))) for _ in range(2)]
    recipe = recipe_of(model, samples, target, input_type=io_types[0], output_type=io_types[1])
    expected, choices = outputs(Session.simulating(model), samples), modes_of(target)
    for _ in range(3):
        layers = {op.layer: choices[n.random.integers(len(choices))] for op in model.operators}
        result = parse_model(serialize(recipe.build(layers)))
        verify(result.operators, target)
        assert {str(t.dtype) for t in result.main.inputs} == {io_types[0]}
        assert {str(t.dtype) for t in result.main.outputs} == {io_types[1]}
        simulated, *real = (outputs(session, samples) for session in runtimes(result).values())
        int4 = any(tensor.dtype is DType.int4 for tensor in result.tensors)
        for index, values in enumerate(expected):
            signal, noise = power(values), power(simulated[index] - values)
            assert decibels(signal, noise) > (3 if int4 else 12)
            for actual in real:
                # A tie that rounds the other way spreads like the rounding noise itself.
                apart = power(actual[index] - simulated[index])
                assert apart <= 4 * noise + 1e-5 * signal


@pytest.mark.parametrize("seed", range(150))
def test_the_clean_up_keeps_the_function(seed):
    n = Net(seed)
    model, samples = random_model(n, grow_untidy), samples_of(n.samples(2))
    cleaned = parse_model(serialize(rewritten(model, *CLEANUP, *LiteRT.speed_rewrites)))
    expected, actual = (outputs(Session.simulating(x), samples) for x in (model, cleaned))
    for before, after in zip(expected, actual, strict=True):
        assert before.shape == after.shape
        assert decibels(power(before), power(after - before)) > 80


TARGETS = {target.name: target for target in (LiteRT(), Circle(), Onert())}
RUNS = [
    *(f"{name} solver.levels=[{level}]" for name, t in TARGETS.items() for level in t.levels),
    *TARGETS,
    "litert solver.levels=[dynamic4,dynamic8,weights8,weights16] solver.min_sqnr_db=35",
    "litert solver.levels=[4,8,16,dynamic8,weights16,32] solver.min_sqnr_db=35",
    "litert solver=bisection solver.qerror_ratio=0.5",
    "litert experiment=microcontroller",
    "litert quantize=QuantizeWeights quantize.hybrid=true",
    "litert quantize=QuantizeWeights quantize.weight_bits=4",
    "circle quantize=QuantizeWeights",
    "circle experiment=one",
]


@pytest.mark.parametrize("overrides", RUNS)
@pytest.mark.parametrize("seed", range(3))
def test_a_run_ends_in_a_verified_model_or_a_refusal(run, tmp_path, overrides, seed):
    n, target = Net([seed, *overrides.encode()]), TARGETS[overrides.split()[0]]
    model, arrays = random_model(n, grow_untidy), n.samples(12)
    keys = f"target={overrides}".split()
    if "QuantizeWeights" not in overrides:
        keys.append(one_of(n, ["refine=none", "refine=full"]))
    try:
        outcome = run(*save(tmp_path, model, arrays), *keys, "dump.latency=false", "threads=1")
    except UserError as error:
        # The model is sound, so only the goal, the floor or a missing kernel may stand in the way.
        causes = "cannot be met|min_sqnr_db|cannot compute|would stay float"
        # onert's kernel for blocks rounds its input too, which the simulation leaves out.
        assert re.search(causes + "|On onert the worst" * ("_b32" in overrides), str(error))
        assert not list(tmp_path.glob("run*/model.*"))
        return
    verify(outcome.model.operators, target)
    samples = samples_of(arrays)
    expected = outputs(Session.simulating(model), samples)
    for session in runtimes(outcome.model).values():
        for before, after in zip(expected, outputs(session, samples), strict=True):
            assert decibels(power(before), power(after - before)) > min(outcome.sqnr, 30) - 10
