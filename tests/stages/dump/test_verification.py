"""The model that is written is the one that was verified and loaded, whatever made it."""

from dataclasses import replace

import numpy as np
import pytest
from flatbuffers import flexbuffers

from pipeline.edits.force import ForceQuantParam
from pipeline.errors import UserError
from pipeline.graph import DType, Grid, Operator, Tensor
from pipeline.plan.apply import apply
from pipeline.targets.litert import runtime
from tests.support.nets import Net, classifier, save, tensor_named

THEN_FORCE = (
    "experiment=fast",
    "quantize.then=[ForceQuantParam]",
    "quantize.tensor_names=[stem]",
    "quantize.scales=[0.03]",
    "quantize.zero_points=[0]",
)


@pytest.fixture
def loads(monkeypatch):
    """The content of each file that LiteRT loads, by whether XNNPACK was on."""
    contents, load_file = {}, runtime.load_file

    def recording(path, *, delegate):
        contents[delegate] = path.read_bytes()
        load_file(path, delegate=delegate)

    monkeypatch.setattr(runtime, "load_file", recording)
    return contents


def with_zero_scale(model, tensor):
    return model.rewired({tensor: replace(tensor, grid=Grid.of(tensor.dtype, 0))})


def test_quantize_weights_without_data_is_loaded(run, tmp_path, loads):
    outcome = run(classifier(tmp_path)[0], "quantize=QuantizeWeights", "quantize.hybrid=true")
    assert loads == dict.fromkeys((False, True), outcome.path.read_bytes())


def test_quantize_weights_without_data_is_verified(run, tmp_path, monkeypatch):
    def faulty(plan):
        model = apply(plan)
        return with_zero_scale(model, next(t for t in model.tensors if t.is_quantized))

    monkeypatch.setattr("stages.dump.result.apply", faulty)
    with pytest.raises(UserError, match="scale that is not a positive number"):
        run(classifier(tmp_path)[0], "quantize=QuantizeWeights")
    assert not list(tmp_path.glob("run*/model.*"))


def test_a_file_that_litert_rejects_is_not_written(run, tmp_path, monkeypatch):
    def from_the_future(plan):
        model = apply(plan)
        return model.replacing({op: [replace(op, version=99)] for op in model.operators})

    monkeypatch.setattr("stages.dump.result.apply", from_the_future)
    with pytest.raises(UserError, match="LiteRT cannot run the model"):
        run(classifier(tmp_path)[0], "quantize=QuantizeWeights")
    assert not list(tmp_path.glob("run*/model.*"))


def test_what_an_edit_leaves_is_verified(run, tmp_path, monkeypatch):
    def faulty(self, model, target, note):
        return with_zero_scale(model, tensor_named(model, "stem"))

    monkeypatch.setattr(ForceQuantParam, "apply", faulty)
    with pytest.raises(UserError, match="'stem' has a scale that is not a positive number"):
        run(*classifier(tmp_path), *THEN_FORCE)
    assert not list(tmp_path.glob("run*/model.*"))


def test_an_edit_that_breaks_the_graph_is_named(run, tmp_path, monkeypatch):
    def faulty(self, model, target, note):
        return model.replacing({model.operators[1]: []})

    monkeypatch.setattr(ForceQuantParam, "apply", faulty)
    with pytest.raises(UserError, match="The rewrite ForceQuantParam left a broken graph"):
        run(*classifier(tmp_path), *THEN_FORCE)


@pytest.mark.parametrize(("custom", "tried"), [("Mfcc", {False, True}), ("OwnKernel", {False})])
def test_a_custom_operator_spares_the_trial_only_if_litert_lacks_it(
    run, tmp_path, loads, custom, tried
):
    net, made = Net(), Tensor("custom", DType.float32, (1, 4, 13))
    inputs = net.dense(net.input(1, 4, 8), 65), net.ints([16000])
    options = {
        "upper_frequency_limit": 4000,
        "lower_frequency_limit": 20,
        "filterbank_channel_count": 40,
        "dct_coefficient_count": 13,
    }
    extra = {"customOptions": np.frombuffer(bytes(flexbuffers.Dumps(options)), np.uint8)}
    net.operators.append(Operator("CUSTOM", inputs, (made,), custom_code=custom, extra=extra))
    run(net.save(tmp_path, made)[0], "quantize=QuantizeWeights", "quantize.hybrid=true")
    assert loads.keys() == tried


def test_a_scale_on_a_float_input_leaves_the_bias_float(run, tmp_path):
    net = Net()
    x = Tensor("x", DType.float32, (1, 8), grid=Grid.of(DType.float32, 0.5))
    net.inputs.append(x)
    files = save(tmp_path, net.model(net.dense(x, 4)), net.samples())
    outcome = run(*files, "quantize=QuantizeWeights")
    assert outcome.model.operators[-1].bias.is_float and outcome.sqnr > 30


def test_a_lookup_in_a_table_of_rank_3_passes_at_16_bits(run, tmp_path):
    net = Net()
    inputs = net.input(3, name="ids", dtype=DType.int32), net.const(net.normal(10, 8, 16))
    rows = net.add("EMBEDDING_LOOKUP", inputs, (3, 8, 16))
    files = net.save(tmp_path, rows, ids=net.random.integers(10, size=(40, 3), dtype=np.int32))
    assert run(*files, "experiment=fast", "quantize.output_model_dtype=int16").sqnr > 30
