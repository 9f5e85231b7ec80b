"""Models of any size."""

from functools import cache
from pathlib import Path

import numpy as np

from pipeline.formats.flatbuffer.writer import write_model
from pipeline.graph import DType, Graph, Model, Signature, Tensor, constant
from pipeline.graph.builder import Builder
from pipeline.graph.operator import Activation


def _dense(b: Builder, x: Tensor, weights: np.ndarray, activation: Activation) -> Tensor:
    name = f"dense{len(b.operators)}"
    inputs = x, constant(f"{name}/w", weights), constant(f"{name}/b", np.zeros(len(weights)))
    fields = {"fusedActivationFunction": int(activation)}
    return b.add("FULLY_CONNECTED", inputs, x.like(name), "FullyConnectedOptions", **fields)


def _write(path: Path, b: Builder, source: Tensor, result: Tensor) -> Path:
    signature = Signature("main", 0, {"input_0": 0}, {"output_0": 0})
    graph = Graph((source,), (result,), tuple(b.operators))
    write_model(Model((graph,), signatures=(signature,)), path)
    return path


def deep(folder: Path, operators: int) -> list[str]:
    """Residual blocks of four operators, with 100 samples; returns the overrides."""
    random, b = np.random.default_rng(0), Builder()
    x = source = Tensor("input_0", DType.float32, (16, 32))
    for block in range(operators // 4):
        first, second = random.normal(0, 32**-0.5, (2, 32, 32))
        second *= (4 / operators) ** 0.5  # At any depth, the blocks together add as much.
        y = _dense(b, _dense(b, x, first, Activation.RELU), second, Activation.NONE)
        y = b.map("TANH", y, into=x.like(f"branch{block}"))
        x = b.map("ADD", x, y, into=x.like(f"x{block}"))
    samples = folder / f"deep{operators}.npz"
    np.savez(samples, input_0=random.normal(size=(100, *source.shape)).astype(np.float32))
    model = _write(folder / f"deep{operators}.tflite", b, source, x)
    return [f"model.path={model}", f"data.path={samples}"]


@cache
def heavy(folder: Path, size: float) -> Path:
    """Dense layers of 64 MB each, to about `size` bytes."""
    random, b = np.random.default_rng(0), Builder()
    x = source = Tensor("input_0", DType.float32, (1, 4096))
    for _ in range(round(size / 2**26)):
        weights = random.standard_normal((4096, 4096), np.float32) / 64
        x = _dense(b, x, weights, Activation.RELU)
    return _write(folder / "heavy.tflite", b, source, x)
