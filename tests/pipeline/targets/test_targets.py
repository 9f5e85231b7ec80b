"""Propagation, float fallback, layer settings and I/O types, from the command line's keys."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers

from pipeline.errors import UserError
from pipeline.graph import DType, Operator, Signature, Tensor
from tests.support.nets import Net, classifier, codes, save, tensor_named
from tests.support.shared import SHARED, corpus, needs_shared

FAST = "experiment=fast"
TARGETS = pytest.mark.parametrize("target", ["target=circle", "target=litert"])


FULL_SCHEME = "quantize.portable=false"


def moving(folder):
    """The RESHAPE's input has a second reader, and the CONCATENATION's inputs have none."""
    n = Net()
    x = n.dense(n.input(4, 8), 8, name="first")
    flat = n.add("RESHAPE", [x, n.ints([8, 4])], (8, 4), name="flat")
    turned = n.add("TRANSPOSE", [flat, n.ints([1, 0])], (4, 8), name="turned")
    wider = n.dense(x, 8, weights=n.normal(8, 8), name="wider")
    probable = n.softmax(wider, name="probable")
    moved = n.add("TRANSPOSE", [probable, n.ints([1, 0])], (8, 4), name="moved")
    part = n.dense(turned, 8, name="part")
    both = n.add("CONCATENATION", [part, wider], (8, 8), "ConcatenationOptions", name="both")
    return n.save(folder, n.dense(both, 2), n.dense(moved, 2))


@pytest.mark.parametrize(
    ("mode", "transposed", "joined"),
    [("full", True, True), ("forward", True, False), ("none", False, False)],
)
def test_propagation(run, tmp_path, mode, transposed, joined):
    model = run(*moving(tmp_path), FAST, "target=circle", FULL_SCHEME, f"propagate={mode}").model

    def tied(*names):
        return len({tensor_named(model, name).grid for name in names}) == 1

    assert tied("probable", "moved") is transposed
    assert tied("part", "both") is joined
    assert not tied("wider", "first")


@pytest.mark.parametrize("mode", ["forward", "none"])
def test_a_result_that_needs_full_propagation_is_refused(run, tmp_path, mode):
    with pytest.raises(
        UserError, match=r"(?s)CONCATENATION 'both' does not rescale.*propagate=full"
    ):
        run(*moving(tmp_path), FAST, f"propagate={mode}")
    assert not list(tmp_path.glob("run*/model.*"))


def without_kernel(folder, custom):
    n = Net()
    x = n.dense(n.input(64, 4), 1, name="before")
    if custom:
        y = Tensor("odd", DType.float32, (1, 8, 5))
        options = flexbuffers.Dumps({"window_size": 8, "stride": 8, "magnitude_squared": False})
        extra = {"customOptions": np.frombuffer(bytes(options), np.uint8)}
        n.operators.append(
            Operator("CUSTOM", (x,), (y,), custom_code="AudioSpectrogram", extra=extra)
        )
    else:
        y = n.add("ATAN2", [x, n.const(np.ones((64, 1)))], x.shape, name="odd")
    return n.save(folder, n.dense(y, 4, name="after"))


@TARGETS
@pytest.mark.parametrize("custom", [False, True])
def test_an_operator_without_a_kernel_stays_float(run, tmp_path, target, custom):
    label = "CUSTOM(AudioSpectrogram)" if custom else "ATAN2"
    paths = without_kernel(tmp_path, custom)
    outcome = run(*paths, FAST, target, FULL_SCHEME)
    layer = ["QUANTIZE", "FULLY_CONNECTED", "DEQUANTIZE"]
    assert codes(outcome.model) == [*layer, label.split("(")[0], *layer] and outcome.sqnr > 25
    assert outcome.result["float_operators"] == [f"{label} 'odd'"]
    assert any(label in note for note in outcome.result["notes"])
    with pytest.raises(UserError, match=r"allow_float=false.*'odd'"):
        run(*paths, FAST, target, "quantize.allow_float=false")


@TARGETS
def test_a_model_without_floats(run, tmp_path, target):
    types = "quantize.input_type=uint8", "quantize.output_type=uint8"
    model = run(*classifier(tmp_path), FAST, target, "quantize.allow_float=false", *types).model
    assert not any(tensor.is_float for tensor in model.tensors)


@TARGETS
def test_a_name_overrides_a_pattern_which_overrides_a_type(run, tmp_path, target):
    settings = (
        "{name:pointwise,dtype:float32},{pattern:'wise$',granularity:layer},"
        "{op_type:conv_2d,dtype:int16},{op_type:DEPTHWISE_CONV_2D,dtype:int16}"
    )
    outcome = run(*classifier(tmp_path), FAST, target, f"quantize.layer_params=[{settings}]")
    layers = {op.name: op for op in outcome.model.operators if op.macs}
    bits = {name: op.inputs[0].dtype.bits for name, op in layers.items()}
    assert list(bits.values()) == [16, 8, 32, 8] and outcome.sqnr > 20
    assert len(layers["depthwise"].inputs[1].grid.scale) == 1
    assert len(layers["stem"].inputs[1].grid.scale) == 8


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("{pattern:nowhere,dtype:int16}", "matches no layer"),
        ("{op_type:LSTM,dtype:int16}", "matches no layer"),
        ("{name:stme,dtype:int16}", "Did you mean 'stem'"),
        ("{name:stem,dtype:uint8}", "target=litert has no uint8"),
    ],
)
def test_a_bad_layer_setting_is_refused(run, tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        run(*classifier(tmp_path), FAST, f"quantize.layer_params=[{setting}]")


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("circle", t) for t in ("uint8", "int16")]
    + [("litert", t) for t in ("int8", "uint8", "int16")],
)
def test_a_solver_cannot_change_an_io_type(run, tmp_path, target, dtype):
    types = f"quantize.input_type={dtype}", f"quantize.output_type={dtype}"
    search = "refine=none", "solver=bisection", "solver.qerror_ratio=0.3"
    outcome = run(*classifier(tmp_path), f"target={target}", *search, *types)
    graph = outcome.model.main
    assert [str(t.dtype) for t in (*graph.inputs, *graph.outputs)] == [dtype] * 2
    assert any(op.macs and op.outputs[0].dtype.bits > 8 for op in graph.operators)
    assert outcome.sqnr > 20


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
def test_the_file_drops_in_for_its_source(run, tmp_path, dtype):
    n = Net()
    z, a = n.input(1, 8, name="z"), n.input(1, 4, name="a")
    hidden = n.dense(z, 4, name="hidden")
    model = n.model(n.add("ADD", [hidden, a], a.shape, name="sum"), hidden)
    signature = Signature("serve", 0, {"first": 1, "second": 0}, {"one": 1, "two": 0})
    model = replace(model, signatures=(signature,), metadata=(("author", b"me"),))
    types = f"quantize.input_type={dtype}", f"quantize.output_type={dtype}"
    outcome = run(*save(tmp_path, model, n.samples()), FAST, *types)
    result = outcome.model
    assert [t.name for t in (*result.main.inputs, *result.main.outputs)] == [
        "z",
        "a",
        "sum",
        "hidden",
    ]
    assert result.signatures == model.signatures and result.metadata == model.metadata
    runner = Interpreter(str(outcome.path)).get_signature_runner("serve")
    assert {key: x["name"] for key, x in runner.get_output_details().items()} == {
        "one": "hidden",
        "two": "sum",
    }


@needs_shared
@TARGETS
@pytest.mark.parametrize(
    "name", sorted(p.parent.name for p in SHARED.glob("corpus/*/model.tflite"))
)
def test_a_corpus_model_quantizes_and_runs(run, tmp_path, name, target):
    outcome = run(*corpus(name, tmp_path, limit=2), FAST, target, "dump.min_sqnr_db=null")
    assert outcome.sqnr > -10
    if outcome.path.suffix == ".tflite":
        interpreter = Interpreter(str(outcome.path))
        interpreter.allocate_tensors()
        for entry in interpreter.get_input_details():
            interpreter.set_tensor(entry["index"], np.ones(entry["shape"], entry["dtype"]))
        interpreter.invoke()
    weights = [t for t in outcome.model.tensors if t.is_constant and (t.grid or t.is_float)]
    assert sum(t.size * t.dtype.bits for t in weights) < 0.3 * sum(32 * t.size for t in weights)
