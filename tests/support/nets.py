"""Small float models, written in a few lines."""

import numpy as np

from pipeline.formats.datasets.dataset import samples_of
from pipeline.formats.datasets.inputs import Inputs
from pipeline.formats.datasets.memory import open_memory
from pipeline.formats.flatbuffer.reader import parse_model
from pipeline.formats.flatbuffer.writer import serialize, write_model
from pipeline.graph import DType, Format, Graph, Model, Tensor, constant
from pipeline.graph.builder import Builder

RELU, RELU6 = 1, 3


class Net(Builder):
    def __init__(self, seed=0):
        super().__init__()
        self.random = np.random.default_rng(seed)
        self.inputs = []

    def input(self, *shape, name=None, dtype=DType.float32, signature=None):
        name = name or f"x{len(self.inputs)}"
        self.inputs.append(Tensor(name, dtype, shape, shape_signature=signature))
        return self.inputs[-1]

    def add(self, code, inputs, shape, table=None, name=None, **fields):
        if not isinstance(shape, Tensor):
            name = name or f"{code.lower()}{len(self.operators)}"
            shape = Tensor(name, DType.float32, tuple(shape))
        return super().add(code, inputs, shape, table, **fields)

    def const(self, values, dtype=DType.float32):
        if isinstance(values, Tensor) or values is None:
            return values
        return constant(f"const{self.random.integers(10**6)}", values, dtype)

    def ints(self, values):
        return self.const(values, DType.int32)

    def normal(self, *shape, std=1.0):
        return (std * self.random.standard_normal(shape)).astype(np.float32)

    def _layer(self, code, table, x, weights, bias, shape, act, name, **fields):
        bias = self.normal(shape[-1], std=0.1) if isinstance(bias, str) else bias
        inputs = x, self.const(weights), self.const(bias)
        return self.add(code, inputs, shape, table, name, fusedActivationFunction=act, **fields)

    def conv(self, x, out, k=1, *, stride=1, act=0, weights=None, bias="random", name=None):
        n, h, w, c = x.shape
        weights = self.normal(out, k, k, c, std=(k * k * c) ** -0.5) if weights is None else weights
        shape = n, -(-h // stride), -(-w // stride), out
        fields = {"strideH": stride, "strideW": stride}
        return self._layer("CONV_2D", "Conv2DOptions", x, weights, bias, shape, act, name, **fields)

    def depthwise(self, x, k=3, *, act=0, weights=None, bias="random", name=None):
        weights = self.normal(1, k, k, x.shape[3], std=1 / k) if weights is None else weights
        fields = {"strideH": 1, "strideW": 1, "depthMultiplier": 1}
        kind = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"
        return self._layer(*kind, x, weights, bias, x.shape, act, name, **fields)

    def dense(self, x, out, *, act=0, weights=None, bias="random", name=None):
        depth = x.shape[-1]
        weights = self.normal(out, depth, std=depth**-0.5) if weights is None else weights
        kind, shape = ("FULLY_CONNECTED", "FullyConnectedOptions"), (*x.shape[:-1], out)
        return self._layer(*kind, x, weights, bias, shape, act, name, keepNumDims=True)

    def deconv(self, x, out, k=3, *, stride=2, name=None):
        n, h, w, c = x.shape
        shape = n, h * stride, w * stride, out
        weights, bias = self.normal(out, k, k, c, std=c**-0.5), self.normal(out, std=0.1)
        inputs = self.ints(shape), self.const(weights), x, self.const(bias)
        fields = {"strideH": stride, "strideW": stride}
        return self.add("TRANSPOSE_CONV", inputs, shape, "TransposeConvOptions", name, **fields)

    def recurrent(self, x, width):
        """A fused LSTM over [batch, step, depth]."""
        weights = [
            self.const(self.normal(width, n, std=n**-0.5)) for n in [x.shape[2]] * 4 + [width] * 4
        ]
        biases = [self.const(self.normal(width, std=0.1)) for _ in range(4)]
        states = [Tensor(n, x.dtype, (x.shape[0], width), extra={"isVariable": True}) for n in "hc"]
        inputs = x, *weights, *[None] * 3, *biases, None, None, *states, *[None] * 4
        kind = "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, (*x.shape[:2], width)
        return self.add(*kind, "UnidirectionalSequenceLSTMOptions", fusedActivationFunction=4)

    def pool(self, x, code="MAX_POOL_2D", k=2, name=None):
        n, h, w, c = x.shape
        fields = dict.fromkeys(("strideH", "strideW", "filterHeight", "filterWidth"), k)
        shape = n, h // k, w // k, c
        return self.add(code, [x], shape, "Pool2DOptions", name, padding=1, **fields)

    def softmax(self, x, name=None):
        return self.add("SOFTMAX", [x], x.shape, "SoftmaxOptions", name, beta=1.0)

    def graph(self, *outputs, name=""):
        return Graph(tuple(self.inputs), outputs, tuple(self.operators), name)

    def model(self, *outputs, file_format=Format.tflite):
        """As the reader gives it."""
        return parse_model(serialize(Model((self.graph(*outputs),), file_format)))

    def samples(self, count=40):
        return {t.name: self.normal(count, *t.shape).astype(t.dtype.numpy) for t in self.inputs}

    def save(self, folder, *outputs, file_format=Format.tflite, count=40, **samples):
        """Write the model and normal samples, or those given by name; returns the overrides."""
        model = self.model(*outputs, file_format=file_format)
        return save(folder, model, {**self.samples(count), **samples})


def save(folder, model, samples):
    path = folder / f"net{model.format.value}"
    write_model(model, path)
    np.savez(folder / "net.npz", **samples)
    return f"model.path={path}", f"data.path={folder / 'net.npz'}"


def classifier(folder, **options):
    """A few layers of each common kind; returns the overrides."""
    net = Net()
    x = net.conv(net.input(1, 8, 8, 3), 8, 3, act=RELU, name="stem")
    y = net.conv(net.depthwise(x, act=RELU, name="depthwise"), 8, name="pointwise")
    x = net.pool(net.add("ADD", [x, y], x.shape, name="sum"), name="pool")
    x = net.dense(net.reshape(x, [1, 128]), 10, name="logits")
    return net.save(folder, net.softmax(x, name="scores"), **options)


def from_arrays(arrays, model, labels=None):
    inputs = Inputs(model)
    return samples_of(open_memory(arrays, labels, inputs, "The data"), inputs)


def codes(model):
    return [op.code for op in model.operators]


def tensor_named(model, name):
    return next(tensor for tensor in model.tensors if tensor.name == name)
