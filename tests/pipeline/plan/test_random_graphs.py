"""Seeded random graphs at random modes: what verifies runs, and agrees with the simulation."""

import numpy as np
import pytest

from pipeline.engine.score import decibels
from pipeline.engine.session import Session
from pipeline.formats.flatbuffer.reader import parse_model
from pipeline.formats.flatbuffer.writer import serialize
from pipeline.graph import FLOAT, DType
from pipeline.targets.circle import Circle
from pipeline.targets.litert import LiteRT
from pipeline.targets.verify import verify
from tests.support.in_memory import recipe_of, runtimes, samples_of
from tests.support.nets import RELU, RELU6, Net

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


def grow(n, x, y):
    def pick(options):
        return options[n.random.integers(len(options))]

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


def random_model(n):
    tensors = [n.input(*SHAPE), n.input(*SHAPE)]
    for _ in range(n.random.integers(2, 9)):
        recent, other = tensors[-n.random.integers(1, 3)], tensors[n.random.integers(len(tensors))]
        tensors.append(grow(n, recent, other))
    return n.model(tensors[-1], tensors[n.random.integers(len(tensors))])


def modes_of(target):
    bits = (8, 4) if 4 in target.levels else (8,)
    return [
        FLOAT,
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
