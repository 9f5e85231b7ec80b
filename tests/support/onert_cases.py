"""One small float model for each operator, in the forms that onert is tried on."""

import numpy as np

from pipeline.graph import DType, Operator, Options, Tensor
from tests.support.nets import RELU, RELU6

IMAGE = 1, 4, 6, 4


def positive(net):
    return net.map("ADD", net.map("ABS", net.input(*IMAGE)), 0.5)


def unary(code, table=None, source=None, **fields):
    def build(net):
        x = source(net) if source else net.input(*IMAGE)
        return net.add(code, [x], x.shape, table, **fields)

    return build


def binary(code, table=None, other=IMAGE, second=None, **fields):
    def build(net):
        x = net.input(*IMAGE)
        y = second(net) if second else net.map("MUL", net.input(*other), 3.0)
        return net.add(code, [x, y], IMAGE, table, **fields)

    return build


def moving(code, arguments, shape, table=None, source=IMAGE, **fields):
    def build(net):
        return net.add(
            code, [net.input(*source), *map(net.ints, arguments)], shape, table, **fields
        )

    return build


def several(code, arguments, shapes, table, **fields):
    def build(net):
        x = net.input(*IMAGE)
        parts = tuple(Tensor(f"part{i}", DType.float32, shape) for i, shape in enumerate(shapes))
        inputs = tuple(x if a is None else net.ints(a) for a in arguments)
        net.operators.append(Operator(code, inputs, parts, Options(table, fields)))
        return parts

    return build


def typed(net, code, inputs, shape, dtype, table=None, **fields):
    return net.add(
        code, inputs, Tensor(f"{code}{len(net.operators)}", dtype, shape), table, **fields
    )


def as_float(net, x):
    return net.add("CAST", [x], x.shape)


def compare(code):
    def build(net):
        return as_float(net, mask(net, code))

    return build


def mask(net, code="GREATER"):
    return typed(net, code, [net.input(*IMAGE), net.input(*IMAGE)], IMAGE, DType.bool)


def logical(code, count):
    return lambda n: as_float(n, typed(n, code, [mask(n) for _ in range(count)], IMAGE, DType.bool))


def any_all(code):
    def build(net):
        inputs = mask(net), net.ints([3])
        return as_float(net, typed(net, code, inputs, IMAGE[:3], DType.bool, "ReducerOptions"))

    return build


def index(net, code="ARG_MAX"):
    table, inputs = f"Arg{code[4:].title()}Options", (net.input(5, 3), net.ints(1))
    return typed(net, code, inputs, (5,), DType.int32, table, outputType=2)


def reduce(code, axes, keep=False, source=IMAGE):
    return lambda net: net.reduce(code, net.input(*source), axes, keep=keep)


def pair(net):
    return [net.input(*IMAGE), net.map("MUL", net.input(*IMAGE), 3.0)]


def optioned(build, **fields):
    def changed(net):
        made = build(net)
        net.operators[-1] = net.operators[-1].with_options(**fields)
        return made

    return changed


def conv(**options):
    return lambda net: net.conv(net.input(1, 7, 7, 4), 6, 3, **options)


def depthwise(**options):
    return lambda net: net.depthwise(net.input(1, 7, 7, 8), **options)


def multiplied(net):
    inputs = net.input(*IMAGE), net.const(net.normal(1, 3, 3, 8)), net.const(net.normal(8))
    fields = {"strideH": 1, "strideW": 1, "depthMultiplier": 2}
    return net.add("DEPTHWISE_CONV_2D", inputs, (1, 4, 6, 8), "DepthwiseConv2DOptions", **fields)


def pool(code, **fields):
    return optioned(lambda net: net.pool(net.input(*IMAGE), code), **fields)


def resize(code, **fields):
    return moving(code, [[7, 9]], (1, 7, 9, 4), code.title().replace("_", "") + "Options", **fields)


def matmul(right, **fields):
    def build(net):
        inputs = net.input(2, 4, 4), right(net)
        return net.add("BATCH_MATMUL", inputs, (2, 4, 4), "BatchMatMulOptions", **fields)

    return build


def weighted(code, count, table=None, shape=(4,), **fields):
    def build(net):
        inputs = net.input(*IMAGE), *(net.const(net.normal(*shape)) for _ in range(count))
        return net.add(code, inputs, IMAGE, table, **fields)

    return build


def shared_maximum(net):
    x, y = pair(net)
    return net.map("ADD", net.map("MAXIMUM", x, y), x)


def shape_of(net):
    x = net.input(*IMAGE)
    return typed(net, "SHAPE", [x], (4,), DType.int32, "ShapeOptions", outType=DType.int32)


PADS, PADDED = [[0, 0], [1, 2], [0, 1], [0, 0]], (1, 7, 7, 4)
DILATED = {"dilationHFactor": 2, "dilationWFactor": 2}
PLAIN = """ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOG_SOFTMAX LOGISTIC NEG RELU RELU6 RELU_0_TO_1
RELU_N1_TO_1 ROUND SIGN SIN SQUARE TANH ZEROS_LIKE"""
CASES = {
    **{code: unary(code) for code in PLAIN.split()},
    **{code: unary(code, source=positive) for code in ("LOG", "RSQRT", "SQRT")},
    **{code: binary(code) for code in ("ADD", "MUL", "SUB", "MAXIMUM", "MINIMUM", "ADD_N")},
    **{f"{code} broadcast": binary(code, other=(4,)) for code in ("ADD", "MUL", "SUB", "MAXIMUM")},
    **{f"{c} fused": binary(c, fusedActivationFunction=RELU6) for c in ("ADD", "MUL", "SUB")},
    **{f"{c} constant": binary(c, second=lambda n: n.const(0.7)) for c in ("ADD", "MUL", "SUB")},
    **{c: compare(c) for c in ("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS")},
    "LESS_EQUAL": compare("LESS_EQUAL"),
    **{code: reduce(code, [1, 2]) for code in ("SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")},
    **{code: binary(code, second=positive) for code in ("FLOOR_DIV", "FLOOR_MOD")},
    **{code: any_all(code) for code in ("REDUCE_ANY", "REDUCE_ALL")},
    "ADD tanh": binary("ADD", fusedActivationFunction=4),
    "DIV": binary("DIV", "DivOptions", second=positive),
    "POW": lambda n: n.map("POW", positive(n), 1.5),
    "SQUARED_DIFFERENCE": binary("SQUARED_DIFFERENCE"),
    "LOGICAL_AND": logical("LOGICAL_AND", 2),
    "LOGICAL_OR": logical("LOGICAL_OR", 2),
    "LOGICAL_NOT": logical("LOGICAL_NOT", 1),
    "SELECT": lambda n: n.add("SELECT", [mask(n), *pair(n)], IMAGE),
    "SELECT_V2": lambda n: n.add("SELECT_V2", [mask(n), *pair(n)], IMAGE),
    "ARG_MAX": lambda n: as_float(n, index(n)),
    "ARG_MIN": lambda n: as_float(n, index(n, "ARG_MIN")),
    "CAST": lambda n: as_float(n, index(n)),
    "SHAPE": lambda n: as_float(n, shape_of(n)),
    "RANK": lambda n: as_float(n, typed(n, "RANK", [n.input(*IMAGE)], (), DType.int32)),
    "RANGE": lambda n: n.map("ADD", n.input(4), n.add("RANGE", map(n.const, (0, 4, 1)), (4,))),
    "FILL": lambda n: n.map("ADD", n.input(4), n.add("FILL", [n.ints([4]), n.const(2)], (4,))),
    "ONE_HOT": lambda n: n.add(
        "ONE_HOT", [index(n), n.ints(3), n.const(2), n.const(-1)], (5, 3), "OneHotOptions", axis=-1
    ),
    "EMBEDDING_LOOKUP": lambda n: n.add(
        "EMBEDDING_LOOKUP", [index(n), n.const(n.normal(3, 4))], (5, 4)
    ),
    "GELU": unary("GELU", "GeluOptions"),
    "LEAKY_RELU": unary("LEAKY_RELU", "LeakyReluOptions", alpha=0.2),
    "L2_NORMALIZATION": unary("L2_NORMALIZATION", "L2NormOptions"),
    "SOFTMAX": unary("SOFTMAX", "SoftmaxOptions", beta=1.0),
    "SOFTMAX rows": unary("SOFTMAX", "SoftmaxOptions", lambda n: n.input(3, 10), beta=0.5),
    "SOFTMAX rank 3": unary("SOFTMAX", "SoftmaxOptions", lambda n: n.input(2, 3, 10), beta=1.0),
    "PRELU": weighted("PRELU", 1),
    "INSTANCE_NORM": weighted("INSTANCE_NORM", 2, "InstanceNormOptions", epsilon=1e-3),
    "RMS_NORM": weighted("RMS_NORM", 1, "RmsNormOptions", epsilon=1e-3),
    "ROPE": weighted("ROPE", 2, "RoPEOptions", (1, 1, 1, 4)),
    "ROPE by position": weighted("ROPE", 2, "RoPEOptions", (1, 1, 6, 4)),
    "CONV_2D": conv(),
    "CONV_2D strided": conv(stride=2, act=RELU),
    "CONV_2D dilated": optioned(conv(), **DILATED),
    "CONV_2D without bias": conv(bias=None),
    "CONV_2D grouped": conv(weights=np.random.default_rng(0).normal(size=(6, 3, 3, 2))),
    "DEPTHWISE_CONV_2D": depthwise(act=RELU6),
    "DEPTHWISE_CONV_2D dilated": optioned(depthwise(), **DILATED),
    "DEPTHWISE_CONV_2D without bias": depthwise(bias=None),
    "DEPTHWISE_CONV_2D multiplied": multiplied,
    "FULLY_CONNECTED": lambda n: n.dense(n.input(3, 16), 5, act=RELU),
    "FULLY_CONNECTED without bias": lambda n: n.dense(n.input(3, 16), 5, bias=None),
    "FULLY_CONNECTED rank 3": lambda n: n.dense(n.input(2, 3, 16), 5),
    "FULLY_CONNECTED into a sum": lambda n: n.map(
        "ADD", n.dense(n.input(4, 4, 8), 4), n.input(4, 1, 4)
    ),
    "GELU without options": unary("GELU"),
    "MAXIMUM of a shared input": shared_maximum,
    "TRANSPOSE_CONV": lambda n: n.deconv(n.input(*IMAGE), 3),
    "BATCH_MATMUL": matmul(lambda n: n.input(2, 4, 4)),
    "BATCH_MATMUL adjoint": matmul(lambda n: n.input(2, 4, 4), adjX=True, adjY=True),
    "BATCH_MATMUL constant": matmul(lambda n: n.const(n.normal(4, 4))),
    **{code: pool(code) for code in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")},
    **{
        f"{code} padded": pool(code, padding=0, filterHeight=3, fusedActivationFunction=RELU)
        for code in ("AVERAGE_POOL_2D", "MAX_POOL_2D")
    },
    "MEAN": reduce("MEAN", [1, 2], keep=True),
    "MEAN flat": reduce("MEAN", [1, 2]),
    "MEAN last": reduce("MEAN", [3], keep=True),
    "MEAN rank 3": reduce("MEAN", [0, 2], source=(1, 5, 8)),
    "SUM last": reduce("SUM", [3], keep=True),
    "CONCATENATION": lambda n: n.concatenate(pair(n), 3),
    "CONCATENATION fused": optioned(
        lambda n: n.concatenate(pair(n), 3), fusedActivationFunction=RELU
    ),
    "PACK": lambda n: n.add("PACK", pair(n), (2, *IMAGE), "PackOptions", valuesCount=2),
    "RESHAPE": lambda n: n.reshape(n.input(*IMAGE), [4, 24]),
    "SQUEEZE": moving("SQUEEZE", [], IMAGE[1:], "SqueezeOptions", squeezeDims=[0]),
    "EXPAND_DIMS": moving("EXPAND_DIMS", [0], (1, 3, 4), source=(3, 4)),
    "TRANSPOSE": moving("TRANSPOSE", [[0, 2, 3, 1]], (1, 6, 4, 4)),
    "TRANSPOSE rank 5": moving(
        "TRANSPOSE", [[2, 0, 3, 1, 4]], (3, 1, 4, 2, 5), None, (1, 2, 3, 4, 5)
    ),
    "PAD": moving("PAD", [PADS], PADDED),
    "PAD rank 2": moving("PAD", [PADS[1:3]], (6, 5), source=(3, 4)),
    "PAD channels": moving("PAD", [[[0, 0], [0, 0], [0, 0], [1, 2]]], (1, 4, 6, 7)),
    "PADV2": lambda n: n.add("PADV2", [n.input(*IMAGE), n.ints(PADS), n.const([1.5])], PADDED),
    "MIRROR_PAD": moving("MIRROR_PAD", [PADS], PADDED, "MirrorPadOptions"),
    "SLICE": moving("SLICE", [[0, 1, 2, 0], [1, 2, 3, 4]], (1, 2, 3, 4)),
    "STRIDED_SLICE": moving(
        "STRIDED_SLICE", [[0, 1, 0, 0], IMAGE, [1, 1, 2, 1]], (1, 3, 3, 4), "StridedSliceOptions"
    ),
    "GATHER": moving("GATHER", [[2, 0]], (1, 2, 6, 4), "GatherOptions", axis=1),
    "GATHER_ND": moving("GATHER_ND", [[[0, 1]]], (1, 6, 4)),
    "TILE": moving("TILE", [[1, 2, 1, 1]], (1, 8, 6, 4)),
    "BROADCAST_TO": moving("BROADCAST_TO", [[3, 4, 6, 4]], (3, 4, 6, 4)),
    "REVERSE_V2": moving("REVERSE_V2", [[2]], IMAGE),
    "DEPTH_TO_SPACE": moving(
        "DEPTH_TO_SPACE", [], (1, 8, 12, 1), "DepthToSpaceOptions", blockSize=2
    ),
    "SPACE_TO_DEPTH": moving(
        "SPACE_TO_DEPTH", [], (1, 2, 3, 16), "SpaceToDepthOptions", blockSize=2
    ),
    "SPACE_TO_BATCH_ND": moving("SPACE_TO_BATCH_ND", [[2, 2], [[1, 1], [0, 0]]], (4, 3, 3, 4)),
    "BATCH_TO_SPACE_ND": moving(
        "BATCH_TO_SPACE_ND", [[2, 2], [[0, 0], [1, 1]]], (1, 4, 4, 4), source=(4, 2, 3, 4)
    ),
    "RESIZE_BILINEAR": resize("RESIZE_BILINEAR"),
    "RESIZE_BILINEAR corners": resize("RESIZE_BILINEAR", alignCorners=True),
    "RESIZE_BILINEAR centres": resize("RESIZE_BILINEAR", halfPixelCenters=True),
    "RESIZE_NEAREST_NEIGHBOR": resize("RESIZE_NEAREST_NEIGHBOR"),
    "SPLIT": lambda n: n.split(n.input(*IMAGE), 3, 2),
    "SPLIT_V": several(
        "SPLIT_V", [None, [1, 3], 3], [(1, 4, 6, 1), (1, 4, 6, 3)], "SplitVOptions", numSplits=2
    ),
    "UNPACK": several("UNPACK", [None], [(1, 6, 4)] * 4, "UnpackOptions", num=4, axis=1),
    "MUL both sides": lambda n: n.map("MUL", n.input(1, 4, 1, 4), n.input(1, 1, 6, 4)),
    "SUB from a constant": lambda n: n.map("SUB", 1.0, n.input(*IMAGE)),
    "MEAN of rows": reduce("MEAN", [1]),
    "SUM rank 3": reduce("SUM", [1], source=(2, 5, 3)),
    "SLICE rank 5": moving(
        "SLICE", [[0, 0, 1, 0, 0], [1, 1, 3, 6, 4]], (1, 1, 3, 6, 4), None, (1, *IMAGE)
    ),
    "PAD rank 5": moving("PAD", [[[0, 0], *PADS]], (1, *PADDED), None, (1, *IMAGE)),
    "RESHAPE by option": moving("RESHAPE", [], (4, 24), "ReshapeOptions", newShape=[4, 24]),
}
