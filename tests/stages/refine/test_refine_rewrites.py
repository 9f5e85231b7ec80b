"""Fusion, gates and equalization leave the float function as it is. No step is rejected here."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from pipeline.config.tuning import TUNING
from pipeline.engine.session import Session
from pipeline.graph import DType, Granularity, Tensor
from pipeline.targets.circle import Circle
from pipeline.targets.litert import LiteRT
from pipeline.targets.verify import verify
from stages.refine import gates
from stages.refine.channels import by_tensor, measure_channels, with_channels
from stages.refine.equalize import equalize
from stages.refine.steps import _fused
from tests.support.in_memory import recipe_of, samples_of
from tests.support.nets import RELU, RELU6, Net, codes

SHAPE = 1, 4, 4, 4


class Blocks(Net):
    """Each method takes two tensors of SHAPE and makes a third."""

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def uneven(self, *shape, axis=0):
        sizes = [size if i == axis else 1 for i, size in enumerate(shape)]
        return self.normal(*shape, std=np.prod(shape) ** -0.25) * np.exp(self.normal(*sizes))

    def convolved(self, x, out=4, k=1, act=None, groups=1, **options):
        act = self.pick(0, 0, RELU, RELU6) if act is None else act
        weights = self.uneven(out, k, k, x.shape[3] // groups)
        return self.conv(
            x, out, act=act, weights=weights, bias=self.pick("random", None), **options
        )

    def scaler(self, x):
        return self.depthwise(x, weights=self.uneven(1, 1, 1, x.shape[3], axis=3))

    def resized(self, x):
        code = self.pick("ResizeBilinear", "ResizeNearestNeighbor")
        name = "RESIZE_BILINEAR" if "Bi" in code else "RESIZE_NEAREST_NEIGHBOR"
        return self.add(name, [x, self.ints([4, 4])], SHAPE, f"{code}Options")

    def b_convolution(self, x, y):
        return self.convolved(x, k=self.pick(1, 3), groups=self.pick(1, 1, 2, 4))

    def b_dilated(self, x, y):
        made = self.convolved(x, k=3)
        self.operators[-1] = self.operators[-1].with_options(dilationHFactor=2, dilationWFactor=2)
        return made

    def b_strided(self, x, y):
        return self.deconv(self.convolved(x, 6, 3, stride=2), 4)

    def b_depth_multiplier(self, x, y):
        inputs = x, self.const(self.uneven(1, 3, 3, 8, axis=3)), self.const(self.normal(8))
        fields = {"strideH": 1, "strideW": 1, "depthMultiplier": 2}
        kind = "DEPTHWISE_CONV_2D", inputs, (1, 4, 4, 8), "DepthwiseConv2DOptions"
        return self.convolved(self.add(*kind, **fields))

    def b_binary(self, x, y):
        return self.map(self.pick("ADD", "SUB", "MUL", "MAXIMUM"), x, y)

    def b_constant(self, x, y):
        shape = self.pick((), (1,), (4,), (4, 1), (4, 4), (1, 1, 1, 4), (1, 4, 1, 1), SHAPE)
        operands = x, self.const(self.random.normal(size=shape))
        return self.map(self.pick("ADD", "SUB", "MUL"), *operands[:: self.pick(1, -1)])

    def b_one_channel(self, x, y):
        other = self.pick(y, self.const(self.normal(4)))
        return self.map(self.pick("ADD", "MUL"), self.convolved(x, 1), other)

    def b_square(self, x, y):
        x = self.scaler(x) if self.pick(0, 1) else x
        return self.map("MUL", x, x)

    def b_scaled_product(self, x, y):
        return self.map("MUL", self.scaler(x), self.scaler(y) if self.pick(0, 1) else y)

    def b_concatenation(self, x, y):
        axis = self.pick(0, 1, 2, 3, -1, -3)
        both = self.concatenate([x, self.pick(y, y, self.const(self.normal(*SHAPE)))], axis)
        return self.convolved(self.reshape(both, [1, 4, 4, 8]))

    def b_pad(self, x, y):
        margins = self.ints([[0, 0], [0, 0], [0, 0], self.pick([0, 2], [1, 1], [2, 0])])
        return self.map("ADD", self.add("PAD", [self.convolved(x, 2), margins], SHAPE), y)

    def b_flatten(self, x, y):
        depth = self.pick(2, 8, 64)
        return self.reshape(self.dense(self.reshape(x, [1, -1, depth]), depth), SHAPE)

    def b_flattening_dense(self, x, y):
        inputs = x, self.const(self.uneven(16, 16)), None
        return self.reshape(
            self.add("FULLY_CONNECTED", inputs, (4, 16), "FullyConnectedOptions"), SHAPE
        )

    def b_unary(self, x, y):
        return self.map(self.pick("RELU", "RELU6", "TANH", "ABS", "NEG"), x)

    def b_prelu(self, x, y):
        return self.map("PRELU", x, self.const(self.normal(*self.pick((1, 1, 4), (4, 4, 1)))))

    def b_pool(self, x, y):
        return self.resized(
            self.pool(x, self.pick("MAX_POOL_2D", "AVERAGE_POOL_2D"), self.pick(2, 4))
        )

    def b_reduction(self, x, y):
        code, axes = self.pick("MEAN", "SUM", "REDUCE_MAX"), self.pick([1], [1, 2], [3], [2, 3])
        return self.map("ADD", self.reduce(code, x, axes, keep=self.pick(True, False)), y)

    def b_layer_norm(self, x, y):
        x = self.map("SUB", x, self.reduce("MEAN", x, [3], keep=True))
        variance = self.reduce("MEAN", self.map("MUL", x, x), [3], keep=True)
        x = self.map("MUL", x, self.map("RSQRT", self.map("ADD", variance, 0.1)))
        x = self.map("MUL", x, self.const(self.uneven(4)))
        return self.dense(self.map("ADD", x, self.const(self.normal(4))), 4)

    def b_hard_swish(self, x, y):
        return self.map(
            "HARD_SWISH", self.scaler(x) if self.pick(0, 1) else self.convolved(x, act=0)
        )

    def b_silu(self, x, y):
        x = self.convolved(x, act=0)
        return self.map("MUL", *(x, self.map("LOGISTIC", x))[:: self.pick(1, -1)])

    def b_excitation(self, x, y):
        factors = self.convolved(self.reduce("MEAN", x, [1, 2], keep=True), act=0)
        factors = self.map(self.pick("LOGISTIC", "HARD_SWISH", "RELU6"), factors)
        return self.map("MUL", *(x, factors)[:: self.pick(1, -1)])

    def b_shared(self, x, y):
        weights, bias = (self.const(self.uneven(*shape)) for shape in ((4, 1, 1, 4), (4,)))
        x = self.conv(x, 4, weights=self.pick(weights, None), bias=bias)
        return self.conv(x, 4, weights=weights, bias=bias)

    def b_transpose(self, x, y):
        return self.add("TRANSPOSE", [x, self.ints(self.pick([0, 3, 1, 2], [0, 2, 1, 3]))], SHAPE)

    def b_integers(self, x, y):
        made = self.add("SHAPE", [x], Tensor("", DType.int32, (4,)), "ShapeOptions", outType=2)
        square = self.add("MUL", [made, made], made.like("", DType.int32))
        return self.map("MUL", y, self.map("MUL", self.add("CAST", [square], (4,)), 0.1))


BLOCKS = [name for name in vars(Blocks) if name.startswith("b_")]


def random_net(seed):
    n = Blocks(seed)
    made = [n.convolved(n.input(*SHAPE))]
    for _ in range(6):
        made.append(getattr(n, n.pick(*BLOCKS))(made[-1], n.pick(*made)))
    also = [n.pick(*made)] if seed % 3 == 0 else []
    return n, (n.convolved(made[-1]), *also)


def rewritten(recipe, samples):
    recipe = _fused(recipe)
    tensors = with_channels(recipe.model.main)
    channels = by_tensor(tensors, measure_channels(recipe.model, samples, tensors))
    return equalize(*gates.with_gates(recipe, channels, gates.wanting_gates(recipe, channels)))


def assert_same(before, after, samples, label=""):
    sessions = Session.simulating(before), Session.simulating(after)
    for sample in samples:
        for old, new in zip(*(session.run(sample) for session in sessions), strict=True):
            assert np.abs(new - old).max() <= 1e-3 * np.abs(old).max() + 1e-5, label


@pytest.fixture(autouse=True)
def every_gate(monkeypatch):
    monkeypatch.setitem(vars(TUNING), "crowded_share", 2)


@pytest.mark.parametrize("target", [Circle(), LiteRT()], ids=lambda t: t.name)
def test_random_graphs_keep_their_function(target):
    seen, count = Counter(), 100
    for seed in range(target is LiteRT(), 2 * count, 2):
        n, outputs = random_net(seed)
        model, samples = n.model(*outputs), samples_of(n.samples(4))
        plain = recipe_of(model, samples, target)
        recipe = rewritten(plain, samples)
        assert_same(model, recipe.model, samples_of({"x": n.normal(3, *SHAPE, std=2)}), seed)
        verify(recipe.build({}).operators, recipe.scheme.target)
        constants = {t for t in model.tensors if t.is_constant}
        seen["scaled"] += any(t.is_constant and t not in constants for t in recipe.model.tensors)
        seen["gated"] += any(op.name.endswith("/gate") for op in recipe.model.operators)
        seen["fused"] += _fused(plain) is not plain
    assert seen["scaled"] > count * 0.8 and seen["gated"] > count * 0.2 and seen["fused"] > 2


def test_a_gate_shaped_operator_that_is_squared():
    n = Blocks()
    x = n.scaler(n.input(*SHAPE))
    model, samples = n.model(n.convolved(n.map("MUL", x, x), act=0)), samples_of(n.samples(8))
    assert_same(model, rewritten(recipe_of(model, samples, LiteRT()), samples).model, samples)


def test_dynamic_shapes_survive_gates():
    n = Blocks()
    x = n.b_excitation(n.b_silu(n.b_hard_swish(n.input(*SHAPE), None), None), None)
    model, samples = n.model(n.convolved(x)), samples_of(n.samples(8))
    loose = [t for t in model.activations if t.shape == SHAPE]
    model = model.rewired({t: replace(t, shape_signature=(1, -1, -1, 4)) for t in loose})
    result = rewritten(recipe_of(model, samples, LiteRT()), samples).model
    assert sum(op.name.endswith("/gate") for op in result.operators) >= 3
    assert_same(model, result, [[n.normal(1, 7, 3, 4)]])


@pytest.mark.parametrize("granularity", [Granularity.layer, Granularity.channel])
def test_relu6_is_scaled_through_only_for_weights_with_one_scale(granularity):
    n, sizes = Net(), np.float32([5, 1e-2, 1e-1, 1e-3])
    weights = n.normal(4, 1, 1, 4) * sizes.reshape(4, 1, 1, 1)
    x = n.conv(n.input(*SHAPE), 4, weights=weights, bias=None, act=RELU6)
    model = n.model(n.depthwise(x, weights=n.normal(1, 3, 3, 4) / sizes))
    samples = samples_of(n.samples(16))
    result = rewritten(recipe_of(model, samples, Circle(), granularity=granularity), samples).model
    assert_same(model, result, samples)
    factors = (result.operators[0].inputs[1].values / weights)[:, 0, 0, 0]
    assert factors[0] == 1, "this channel reaches the 6"
    assert all(factors[1:] > 2 if granularity is Granularity.layer else factors == 1)


def test_what_is_fused():
    n = Net()
    seen = n.conv(n.map("RELU6", n.conv(n.input(*SHAPE), 4)), 4)
    model = n.model(n.pool(n.map("RELU", seen), "AVERAGE_POOL_2D", 4), seen)
    result = _fused(recipe_of(model, samples_of(n.samples(4)), LiteRT(), allow_float=False)).model
    assert codes(result) == ["CONV_2D", "CONV_2D", "RELU", "MEAN"]
    assert result.operators[0].activation == RELU6
