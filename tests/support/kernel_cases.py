"""For each row of the LiteRT table, the forms of the operator that are run on the real kernels.

A case takes a `Net`, adds one operator and returns its outputs.
"""

from collections import defaultdict

import numpy as np

from pipeline.graph import DType, Operator, Options, Tensor
from tests.support.nets import RELU, RELU6, Net

CASES = defaultdict(dict)
IMAGE = 1, 6, 6, 4


class CaseNet(Net):
    """Inputs can say what their samples look like."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.draws = {}

    def drawn(self, draw, *shape, dtype=DType.float32):
        tensor = self.input(*shape, dtype=dtype)
        self.draws[tensor.name] = draw
        return tensor

    def positive(self, *shape):
        return self.drawn(lambda x: 0.05 + np.abs(x), *shape)

    def index(self, limit, *shape):
        return self.drawn(lambda x: self.random.integers(0, limit, x.shape), *shape, dtype=INT)

    def flags(self, *shape):
        return self.drawn(lambda x: self.random.random(x.shape) < 0.5, *shape, dtype=DType.bool)

    def samples(self, count=4):
        found = super().samples(count)
        for name, draw in self.draws.items():
            found[name] = draw(found[name]).astype(found[name].dtype)
        return found

    def several(self, code, inputs, shapes, table, **fields):
        outputs = tuple(
            shape if isinstance(shape, Tensor) else Tensor(f"{code}{i}", DType.float32, shape)
            for i, shape in enumerate(shapes)
        )
        self.operators.append(Operator(code, tuple(inputs), outputs, Options(table, fields)))
        return outputs


INT = DType.int32


def case(codes, **forms):
    """Each form is a function of a net and the operator's code."""
    for code in codes.split():
        CASES[code] |= {name: lambda n, f=form, c=code: f(n, c) for name, form in forms.items()}


def whole(shape):
    return Tensor("indices", INT, shape)


def conv(out=6, k=3, *, shape=IMAGE, groups=1, dilation=1, stride=1, bias=True, act=0):
    def build(n, code):
        x, depthwise = n.input(*shape), code == "DEPTHWISE_CONV_2D"
        weights = n.normal(*((1, k, k, out) if depthwise else (out, k, k, shape[3] // groups)))
        inputs = [x, n.const(weights), n.const(n.normal(out)) if bias else None]
        fields = {"strideH": stride, "strideW": stride, "fusedActivationFunction": act}
        fields |= {"dilationHFactor": dilation, "dilationWFactor": dilation}
        fields |= {"depthMultiplier": out // shape[3]} if depthwise else {}
        table = "DepthwiseConv2DOptions" if depthwise else "Conv2DOptions"
        size = -(-shape[1] // stride)
        return n.add(code, inputs, (shape[0], size, size, out), table, **fields)

    return build


case(
    "CONV_2D",
    plain=conv(),
    pointwise=conv(k=1, act=RELU6),
    strided=conv(stride=2, act=RELU),
    dilated=conv(dilation=2),
    grouped=conv(groups=2),
    a_group_for_each_channel=conv(8, groups=4),
    without_bias=conv(bias=False),
    odd=conv(5, shape=(2, 5, 5, 3)),
    one_channel=conv(1, shape=(1, 5, 5, 1)),
)
case(
    "DEPTHWISE_CONV_2D",
    plain=conv(4),
    many_channels=conv(32, shape=(1, 6, 6, 32), act=RELU6),
    strided=conv(4, 5, stride=2),
    dilated=conv(4, dilation=2),
    multiplier=conv(12),
    without_bias=conv(4, bias=False),
    odd=conv(3, shape=(2, 5, 5, 3)),
)


def level_dense(n, bias):
    """Every product has one sign, so the sum is as large as it can be."""
    x = n.drawn(lambda x: 1 + 0.01 * x, 1, 70_000)
    return n.dense(x, 2, weights=np.ones((2, 70_000)), bias=bias)


def flat_dense(n, code):
    inputs = n.input(2, 3, 8), n.const(n.normal(4, 8))
    return n.add(code, inputs, (6, 4), "FullyConnectedOptions")


case(
    "FULLY_CONNECTED",
    plain=lambda n, _: n.dense(n.input(2, 16), 8, act=RELU),
    rank_3=lambda n, _: n.dense(n.input(2, 3, 16), 4),
    two_inputs=flat_dense,
    without_bias=lambda n, _: n.dense(n.input(2, 16), 8, bias=None),
    odd=lambda n, _: n.dense(n.input(3, 7), 5),
    odd_depth=lambda n, _: n.dense(n.input(1, 33), 8),
    odd_width=lambda n, _: n.dense(n.input(1, 32), 7),
    one_channel=lambda n, _: n.dense(n.input(1, 8), 1),
    long=lambda n, _: level_dense(n, "random"),
    long_without_bias=lambda n, _: level_dense(n, None),
)


def deconv(*, bias, act=0):
    def build(n, code):
        shape = 1, 12, 12, 3
        inputs = [n.ints(shape), n.const(n.normal(3, 3, 3, 4)), n.input(*IMAGE)]
        inputs += [n.const(n.normal(3))] * bias
        fields = {"strideH": 2, "strideW": 2, "fusedActivationFunction": act}
        return n.add(code, inputs, shape, "TransposeConvOptions", **fields)

    return build


case(
    "TRANSPOSE_CONV",
    plain=deconv(bias=True),
    relu=deconv(bias=True, act=RELU),
    without_bias=deconv(bias=False),
)


def matmul(left, right, shape, *, stored=None, **fields):
    def build(n, code):
        inputs = [
            n.const(n.normal(*side) + 1) if i == stored else n.input(*side)
            for i, side in enumerate((left, right))
        ]
        return n.add(code, inputs, shape, "BatchMatMulOptions", **fields)

    return build


case(
    "BATCH_MATMUL",
    plain=matmul((2, 3, 8), (2, 8, 5), (2, 3, 5)),
    adjoint_x=matmul((2, 8, 3), (2, 8, 5), (2, 3, 5), adjX=True),
    adjoint_y=matmul((2, 3, 8), (2, 5, 8), (2, 3, 5), adjY=True),
    broadcast=matmul((2, 2, 3, 8), (8, 5), (2, 2, 3, 5)),
    constant_right=matmul((2, 3, 8), (8, 5), (2, 3, 5), stored=1),
    constant_adjoint=matmul((2, 3, 8), (2, 5, 8), (2, 3, 5), stored=1, adjY=True),
    constant_left=matmul((2, 3, 8), (2, 8, 5), (2, 3, 5), stored=0),
    long=lambda n, c: n.add(
        c,
        [n.drawn(lambda x: 1 + 0.01 * x, *side) for side in ((1, 30_000), (30_000, 1))],
        (1, 1),
        "BatchMatMulOptions",
    ),
)

case(
    "ADD SUB MUL MAXIMUM MINIMUM SQUARED_DIFFERENCE",
    plain=lambda n, c: n.map(c, n.input(*IMAGE), n.input(*IMAGE)),
    broadcast=lambda n, c: n.map(c, n.input(2, 1, 4), n.input(3, 1)),
    rank_5=lambda n, c: n.map(c, n.input(2, 1, 3, 1, 4), n.input(2, 1, 3, 1)),
    rank_6=lambda n, c: n.map(c, n.input(2, 2, 1, 3, 1, 4), n.input(2, 1, 2, 1, 3, 1)),
    constant=lambda n, c: n.map(c, n.input(*IMAGE), n.const(n.normal(4))),
    scalar_first=lambda n, c: n.map(c, 0.5, n.input(*IMAGE)),
    itself=lambda n, c: n.map(c, *[n.input(*IMAGE)] * 2),
)
case(
    "ADD SUB MUL",
    relu6=lambda n, c: n.add(c, [n.input(32), n.input(32)], [32], fusedActivationFunction=RELU6),
    without_options=lambda n, c: bare(n, n.map(c, n.input(32), n.input(32))),
)


def bare(n, made):
    op = n.operators.pop()
    n.operators.append(Operator(op.code, op.inputs, op.outputs))
    return made


case(
    "DIV",
    scalar=lambda n, c: n.add(c, [n.input(*IMAGE), n.const(8.0)], IMAGE, "DivOptions"),
    negative=lambda n, c: n.add(c, [n.input(*IMAGE), n.const([-0.3])], IMAGE, "DivOptions"),
)
case(
    """ABS ELU EXP HARD_SWISH LOGISTIC RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 TANH GELU
    LOG_SOFTMAX""",
    plain=lambda n, c: n.map(c, n.drawn(lambda x: 2 * x, 8, 16)),
)
case("LOG RSQRT SQRT", plain=lambda n, c: n.map(c, n.positive(8, 16)))
case("GELU", tanh=lambda n, c: n.add(c, [n.input(64)], [64], "GeluOptions", approximate=True))
case(
    "LEAKY_RELU",
    plain=lambda n, c: n.add(c, [n.input(64)], [64], "LeakyReluOptions", alpha=0.2),
    slight=lambda n, c: n.add(c, [n.input(64)], [64], "LeakyReluOptions", alpha=0.01),
    negative=lambda n, c: n.add(c, [n.input(64)], [64], "LeakyReluOptions", alpha=-0.5),
)
case(
    "PRELU",
    by_channel=lambda n, c: n.map(c, n.input(*IMAGE), n.const(n.normal(1, 1, 4, std=0.3))),
    by_element=lambda n, c: n.map(c, n.input(2, 8), n.const(n.normal(2, 8, std=0.3))),
)
case(
    "SOFTMAX",
    plain=lambda n, _: n.softmax(n.drawn(lambda x: 3 * x, 2, 4, 10)),
    beta=lambda n, c: n.add(c, [n.input(4, 10)], (4, 10), "SoftmaxOptions", beta=2.5),
    long=lambda n, _: n.softmax(n.drawn(lambda x: 8 * x, 2, 64)),
)
case("L2_NORMALIZATION", plain=lambda n, c: n.add(c, [n.input(4, 16)], (4, 16), "L2NormOptions"))

case(
    "MEAN SUM REDUCE_MAX REDUCE_MIN",
    spatial=lambda n, c: n.reduce(c, n.input(*IMAGE), [1, 2], keep=True),
    dropped=lambda n, c: n.reduce(c, n.input(*IMAGE), [1, 2]),
    last=lambda n, c: n.reduce(c, n.input(2, 5, 16), [2], keep=True),
    first=lambda n, c: n.reduce(c, n.positive(5, 3, 4), [0]),
    long=lambda n, c: n.reduce(c, n.drawn(lambda x: 1 + 0.01 * x, 1, 256, 256, 1), [1, 2]),
    long_kept=lambda n, c: n.reduce(c, n.positive(1, 128, 128, 2), [1, 2], keep=True),
)
case(
    "ARG_MAX ARG_MIN",
    plain=lambda n, c: n.add(
        c,
        [n.input(4, 5), n.ints(1)],
        whole((4,)),
        f"{c.title().replace('_', '')}Options",
        outputType=2,
    ),
)
case(
    "TOPK_V2",
    plain=lambda n, c: n.several(
        c, [n.input(2, 9), n.ints(3)], [(2, 3), whole((2, 3))], "TopKV2Options"
    )[:1],
)
case(
    "SHAPE", plain=lambda n, c: n.add(c, [n.input(2, 3)], whole((2,)), "ShapeOptions", outType=INT)
)
case("RANK", plain=lambda n, c: n.add(c, [n.input(2, 3)], whole(())))


def padded_pool(n, code):
    fields = {"strideH": 1, "strideW": 1, "filterHeight": 3, "filterWidth": 3}
    return n.add(
        code, [n.input(*IMAGE)], IMAGE, "Pool2DOptions", fusedActivationFunction=RELU, **fields
    )


case(
    "AVERAGE_POOL_2D MAX_POOL_2D",
    plain=lambda n, c: n.pool(n.input(*IMAGE), c),
    padded=padded_pool,
    long=lambda n, c: n.pool(n.drawn(lambda x: 1 + 0.01 * x, 1, 256, 256, 1), c, 256),
)


def resize(size, **fields):
    def build(n, code):
        table = f"{code.title().replace('_', '')}Options"
        inputs = n.input(*IMAGE), n.ints([size, size])
        return n.add(code, inputs, (1, size, size, 4), table, **fields)

    return build


case(
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
    plain=resize(12),
    half_pixel=resize(12, halfPixelCenters=True),
    corners=resize(11, alignCorners=True),
    smaller=resize(4),
    uneven=resize(8, halfPixelCenters=True),
)


def moves(source, shape, *arguments, table=None, **fields):
    """An operator of one tensor and some lists of integers."""
    return lambda n, code: n.add(
        code, [n.input(*source), *map(n.ints, arguments)], shape, table, **fields
    )


EDGES = [[0, 0], [1, 2], [2, 1], [0, 0]]
case("RESHAPE", plain=moves(IMAGE, (6, 24), [6, 24]))
case("SQUEEZE", plain=moves(IMAGE, IMAGE[1:], table="SqueezeOptions", squeezeDims=[0]))
case("EXPAND_DIMS", plain=moves((3, 4), (3, 1, 4), 1))
case(
    "TRANSPOSE",
    plain=moves(IMAGE, (1, 4, 6, 6), [0, 3, 1, 2]),
    rank_6=moves((2, 1, 3, 2, 2, 4), (4, 2, 2, 3, 1, 2), [5, 4, 3, 2, 1, 0]),
)
case(
    "SLICE",
    plain=moves(IMAGE, (1, 3, 6, 2), [0, 1, 0, 2], [1, 3, 6, 2]),
    rank_5=moves((2, *IMAGE), (1, *IMAGE), [1, 0, 0, 0, 0], [1, *IMAGE]),
)
case(
    "STRIDED_SLICE",
    plain=moves((6, 8), (3, 4), [0, 1], [6, 8], [2, 2], table="StridedSliceOptions"),
)
case(
    "PAD",
    plain=moves(IMAGE, (1, 9, 9, 4), EDGES),
    rank_5=moves((2, *IMAGE), (3, 1, 9, 9, 4), [[1, 0], *EDGES]),
)
case(
    "PADV2",
    plain=lambda n, c: n.add(c, [n.input(*IMAGE), n.ints(EDGES), n.const(5.0)], (1, 9, 9, 4)),
    computed=lambda n, c: n.add(c, [n.input(*IMAGE), n.ints(EDGES), n.input(1)], (1, 9, 9, 4)),
)
case(
    "MIRROR_PAD",
    reflect=moves(IMAGE, (1, 9, 9, 4), EDGES, table="MirrorPadOptions", mode=0),
    symmetric=moves(IMAGE, (1, 9, 9, 4), EDGES, table="MirrorPadOptions", mode=1),
)
case("TILE", plain=moves((2, 3), (4, 9), [2, 3]))
case("BROADCAST_TO", plain=moves((2, 1), (3, 2, 4), [3, 2, 4]))
case("REVERSE_V2", plain=moves((3, 4), (3, 4), [1]))
case("SPACE_TO_DEPTH", plain=moves(IMAGE, (1, 3, 3, 16), table="SpaceToDepthOptions", blockSize=2))
case("DEPTH_TO_SPACE", plain=moves(IMAGE, (1, 12, 12, 1), table="DepthToSpaceOptions", blockSize=2))
case("SPACE_TO_BATCH_ND", padded=moves(IMAGE, (4, 4, 4, 4), [2, 2], [[1, 1], [0, 2]]))
case("BATCH_TO_SPACE_ND", plain=moves((4, 3, 3, 2), (1, 5, 6, 2), [2, 2], [[1, 0], [0, 0]]))
case("FILL", plain=lambda n, c: n.add(c, [n.ints([2, 3]), n.input()], (2, 3)))
case(
    "CONCATENATION",
    plain=lambda n, _: n.concatenate([n.input(2, 3), n.positive(2, 5)], 1),
    constant=lambda n, _: n.concatenate([n.const(n.normal(1, 4)), n.input(3, 4)], 0),
)
case(
    "PACK",
    plain=lambda n, c: n.add(
        c, [n.input(8), n.positive(8)], (8, 2), "PackOptions", valuesCount=2, axis=1
    ),
)
case(
    "UNPACK",
    plain=lambda n, c: n.several(c, [n.input(2, 8)], [(8,)] * 2, "UnpackOptions", num=2),
)
case(
    "SPLIT",
    plain=lambda n, c: n.several(
        c, [n.ints(1), n.input(2, 8)], [(2, 4)] * 2, "SplitOptions", numSplits=2
    ),
)
case(
    "SPLIT_V",
    plain=lambda n, c: n.several(
        c, [n.input(8), n.ints([3, 5]), n.ints(0)], [(3,), (5,)], "SplitVOptions", numSplits=2
    ),
)
case(
    "SELECT SELECT_V2",
    plain=lambda n, c: n.add(c, [n.flags(4, 8), n.input(4, 8), n.positive(4, 8)], (4, 8)),
)
case("SELECT_V2", scalar=lambda n, c: n.add(c, [n.flags(8), n.input(4, 8), n.const(2.0)], (4, 8)))
case(
    "DYNAMIC_UPDATE_SLICE",
    plain=lambda n, c: n.add(c, [n.input(6, 4), n.positive(2, 4), n.ints([3, 0])], (6, 4)),
)
case(
    "GATHER",
    plain=lambda n, c: n.add(c, [n.input(4, 6), n.index(6, 3)], (4, 3), "GatherOptions", axis=1),
    table=lambda n, c: n.add(c, [n.const(n.normal(9, 8)), n.index(9, 3)], (3, 8), "GatherOptions"),
)
case("GATHER_ND", plain=lambda n, c: n.add(c, [n.input(4, 4, 3), n.index(4, 5, 2)], (5, 3)))
case(
    "EMBEDDING_LOOKUP",
    short_rows=lambda n, c: n.add(c, [n.index(9, 3), n.const(n.normal(9, 8))], (3, 8)),
    long_rows=lambda n, c: n.add(c, [n.index(9, 3), n.const(n.normal(9, 65))], (3, 65)),
    computed=lambda n, c: n.add(c, [n.index(9, 3), n.input(9, 8)], (3, 8)),
)
