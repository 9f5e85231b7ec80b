"""The experiments that are there to be copied give the types that they promise."""

import pytest

from pipeline.graph import DType


@pytest.mark.parametrize(
    ("name", "suffix", "io_type", "activations", "weights"),
    [
        ("npu", ".circle", DType.uint8, {DType.uint8, DType.int16}, {DType.uint8, DType.int16}),
        ("microcontroller", ".tflite", DType.int8, {DType.int8}, {DType.int8}),
        ("transformer", ".tflite", DType.float32, {DType.float32}, {DType.int8, DType.float32}),
    ],
)
def test_an_experiment_gives_its_types(run, name, suffix, io_type, activations, weights):
    outcome = run(f"experiment={name}")
    graph = outcome.model.main
    weighted = [op for op in graph.operators if op.layout]
    assert outcome.path.suffix == suffix and weighted
    assert {tensor.dtype for tensor in graph.inputs + graph.outputs} == {io_type}
    assert {tensor.dtype for tensor in graph.activations} <= {io_type, *activations}
    assert {t.dtype for op in weighted for t in (op.data_input, *op.outputs)} <= activations
    assert {op.weights.dtype for op in weighted} <= weights
    assert outcome.sqnr > 20
