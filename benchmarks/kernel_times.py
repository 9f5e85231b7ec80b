"""Measures XNNPACK on generated operators, and rewrites the rates that `target=litert` ships.

Run it with nothing else running. No operator of a real model is used.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pipeline.graph import DType, Operator, Tensor
from pipeline.graph.ops import OPS
from pipeline.targets.litert import LiteRT
from pipeline.targets.times import OTHER, work_of
from stages.jobs.profile import time_operator
from tests.support.nets import Net

CASES, ROUNDS = 48, 2
UNARY = """ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LEAKY_RELU LOG LOGISTIC LOG_SOFTMAX NEG RELU
    RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SIN SOFTMAX SQRT SQUARE TANH L2_NORMALIZATION"""
BINARY = "ADD DIV MAXIMUM MINIMUM MUL POW PRELU SQUARED_DIFFERENCE SUB"
CHANNELS = 8, 12, 16, 24, 28, 32, 40, 48, 64, 72, 88, 96, 128, 144, 192, 256, 384, 512, 768


class Cases(Net):
    """Each method adds one operator of a random, realistic size."""

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def image(self, most=2**19, channels=CHANNELS, sides=(2, 4, 8, 14, 28, 56, 64, 112, 128)):
        while True:
            side, depth = self.pick(*sides), self.pick(*channels)
            if side * side * depth <= most:
                return self.input(1, side, side, depth)

    def convolution(self):
        k = self.pick(1, 1, 1, 3, 3, 5)
        few = k > 1 and self.pick(True, False)
        x = self.image(2**19 // k**2, (1, 3, 6) if few else CHANNELS, (1, 4, 7, 14, 28, 56, 112))
        outputs = [c for c in CHANNELS if c * x.size * k * k < 6e7 and c * x.shape[1] ** 2 < 2**20]
        self.conv(x, self.pick(*outputs), k, stride=self.pick(1, 2) if k > 1 else 1)

    def depthwise_convolution(self):
        x, stride = self.image(), self.pick(1, 1, 2)
        y = self.depthwise(x, self.pick(1, 3, 3, 3, 5, 5))
        y = Tensor("", y.dtype, (1, x.shape[1] // stride, x.shape[2] // stride, x.shape[3]))
        op = self.operators.pop().with_options(strideH=stride, strideW=stride)
        self.operators.append(replace(op, outputs=(y,)))

    def transposed_convolution(self):
        self.deconv(self.image(2**15), self.pick(1, 8, 16, 32, 64), self.pick(3, 4))

    def fully_connected(self):
        sizes = 32, 64, 128, 192, 256, 384, 640, 768, 1024, 1536
        x = self.input(self.pick(1, 1, 1, 8, 32, 64, 128, 197), self.pick(*sizes))
        self.dense(x, self.pick(10, *sizes))

    def matmul(self):
        rows, inner, columns = (self.pick(16, 32, 64, 128, 197, 256) for _ in range(3))
        batch, transposed = self.pick(1, 3, 8), self.pick(True, False)
        shape = (batch, columns, inner) if transposed else (batch, inner, columns)
        x = self.input(batch, rows, inner)
        y = self.input(*shape) if self.pick(1, 1, 0) else self.const(self.normal(*shape))
        self.add(
            "BATCH_MATMUL", [x, y], (batch, rows, columns), "BatchMatMulOptions", adjY=transposed
        )

    def lstm(self):
        steps, depth, width = self.pick(1, 12, 50), self.pick(16, 64, 256), self.pick(32, 128, 256)
        self.recurrent(self.input(1, steps, depth), width)

    def unary(self, code):
        x = self.pick(self.image, self.image, lambda: self.input(self.pick(1, 64, 197), 197))()
        fields = {"LEAKY_RELU": {"alpha": 0.1}, "SOFTMAX": {"beta": 1.0}}.get(code, {})
        table = OPS[code].options
        self.add(code, [x], x.shape, table and f"{table}Options", **fields)

    def binary(self, code):
        x = self.image()
        by_channel = self.const(self.random.uniform(0.5, 1, x.shape[-1]))
        shapes = x.shape, x.shape, (1, 1, 1, x.shape[3]), (*x.shape[:3], 1)
        others = [by_channel, self.const(0.5), self.input(*self.pick(*shapes))]
        self.map(code, x, by_channel if code == "PRELU" else self.pick(*others, others[2]))

    def reduction(self, code):
        self.reduce(code, self.image(), self.pick([1, 2], [3]), keep=True)

    def pooling(self, code):
        self.pool(self.image(), code)

    def resizing(self, code):
        x = self.image(2**17)
        side, table = 2 * x.shape[1], f"{OPS[code].options}Options"
        self.add(code, [x, self.ints([side, side])], (1, side, side, x.shape[3]), table)

    def padding(self):
        x = self.image()
        amounts = np.array(self.pick([0, 1, 1, 0], [0, 0, 0, 4]))
        self.add("PAD", [x, self.ints(np.c_[amounts, amounts])], (x.shape + 2 * amounts).tolist())

    def transposing(self):
        x, order = self.image(), self.pick([0, 2, 1, 3], [0, 3, 1, 2], [0, 1, 3, 2])
        self.add("TRANSPOSE", [x, self.ints(order)], [x.shape[axis] for axis in order])

    def slicing(self):
        x = self.image()
        shape = list(x.shape)
        shape[self.pick(1, 3)] //= 2
        self.add("SLICE", [x, self.ints([0] * 4), self.ints(shape)], shape)

    def joining(self):
        x = self.image(2**18)
        self.concatenate([x, self.input(*x.shape)], self.pick(1, 3))

    def splitting(self):
        self.split(self.image(), 3, 2)

    def unfolding(self):
        x = self.image(channels=(4, 4, 16, 64, 128, 256))
        shape = 1, 2 * x.shape[1], 2 * x.shape[2], x.shape[3] // 4
        self.add("DEPTH_TO_SPACE", [x], shape, "DepthToSpaceOptions", blockSize=2)

    def lookup(self, code):
        ids = self.input(self.pick(1, 64, 256), dtype=DType.int32)
        table = self.const(self.normal(50, self.pick(32, 128, 768)))
        inputs = (table, ids) if code == "GATHER" else (ids, table)
        self.add(code, inputs, (ids.size, table.shape[1]))

    def conversion(self, code):
        x = self.image()
        self.operators.append(Operator(code, (x,), (x,)))

    def other(self):
        """It stands for the operators without a row, which XNNPACK does not take."""
        x = self.image()
        self.add("REVERSE_V2", [x, self.ints([2])], x.shape)


def operators() -> Iterator[tuple[Cases, Operator]]:
    heavy = Cases.convolution, Cases.depthwise_convolution, Cases.fully_connected, Cases.matmul
    plain = (
        *(Cases.transposed_convolution, Cases.lstm, Cases.padding, Cases.transposing),
        *(Cases.slicing, Cases.joining, Cases.splitting, Cases.unfolding, Cases.other),
    )
    by_code = {
        Cases.unary: UNARY,
        Cases.binary: BINARY,
        Cases.reduction: "MEAN REDUCE_MAX REDUCE_MIN SUM",
        Cases.pooling: "AVERAGE_POOL_2D MAX_POOL_2D",
        Cases.resizing: "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
        Cases.lookup: "EMBEDDING_LOOKUP GATHER",
        Cases.conversion: "DEQUANTIZE QUANTIZE",
    }
    jobs = [(form, (), 3 * CASES) for form in heavy] + [(form, (), CASES // 2) for form in plain]
    jobs += [(form, (c,), CASES // 3) for form, codes in by_code.items() for c in codes.split()]
    for form, arguments, count in jobs:
        for seed in range(count):
            net = Cases(seed)
            form(net, *arguments)
            yield net, net.operators[-1]


def fitted(works: list[dict[str, float]], microseconds: list[float]) -> dict[str, float]:
    """The rates, none negative, with the least squared relative error."""
    kinds, times = list(works[0]), 1e3 * np.array(microseconds)
    weights = 1 / (times + 300)
    while True:
        matrix = np.array([[work[kind] for kind in kinds] for work in works]) * weights[:, None]
        sizes = np.linalg.norm(matrix, axis=0) + 1e-30
        rates = np.linalg.lstsq(matrix / sizes, times * weights, rcond=1e-6)[0]
        if rates.min() >= 0:
            pairs = zip(kinds, rates / sizes, rates, strict=True)
            return {kind: float(f"{rate:.3g}") for kind, rate, share in pairs if share > 1e-3}
        del kinds[rates.argmin()]


def main() -> None:
    target, measured = LiteRT(), defaultdict(list)
    for net, op in operators():
        tensors = (t for t in (*op.operands, *op.outputs) if not t.is_constant)
        values = {t: net.random.uniform(0.5, 1, t.shape).astype(t.dtype.numpy) for t in tensors}
        rounds = [time_operator(op, values, target) for _ in range(ROUNDS)]
        for level in rounds[0]:
            written = target.times.as_written(op, target.levels[level])
            row = OTHER if op.code == "REVERSE_V2" else written.code
            measured[row, str(level)].append((work_of(written), min(x[level] for x in rounds)))
    # Inside XNNPACK's part of a graph, a RESHAPE only renames its input.
    rows = defaultdict(dict, {"RESHAPE": {"32": {}}})
    for (code, level), pairs in sorted(measured.items()):
        rates = rows[code][level] = fitted(*zip(*pairs, strict=True))
        errors = [
            abs(sum(work[kind] * rate for kind, rate in rates.items()) / 1e3 - time) / (time + 0.3)
            for work, time in pairs
        ]
        print(f"{code} {level}: median error {np.median(errors):.0%}")
    lines = (f"{json.dumps(code)}: {json.dumps(row)}" for code, row in sorted(rows.items()))
    target.times.path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
