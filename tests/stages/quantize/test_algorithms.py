"""The algorithms that need no data, their parameters and their chains."""

import json

import numpy as np
import pytest

from pipeline.config import Algorithm
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.graph import DType, Format, Granularity, Grid, Trait
from pipeline.plan.weights import round_weights
from pipeline.targets.litert.kernels import UNSIGNED
from stages.quantize.chain import KEYS
from tests.support.in_memory import deployed
from tests.support.nets import Net, classifier, tensor_named
from tests.support.onert_cases import CASES

IMAGE = [Net().normal(1, 8, 8, 3)]


def force(name, scale, zero=0):
    return (
        f"quantize.tensor_names=[{name}]",
        f"quantize.scales=[{scale}]",
        f"quantize.zero_points=[{zero}]",
    )


def copy(origin, destination):
    return f"quantize.src_tensor_names=[{origin}]", f"quantize.dst_tensor_names=[{destination}]"


def weights_of(model, layer):
    return next(op for op in model.operators if op.name == layer).inputs[1]


def on_both_kernels(model, sample):
    return [Session(model, delegate=delegate).run(sample)[0] for delegate in (True, False)]


@pytest.fixture
def files(tmp_path):
    return classifier(tmp_path)


def test_every_algorithm_is_an_option():
    assert set(KEYS) == set(Algorithm)


def grid(name):
    return lambda model: tensor_named(model, name).grid


@pytest.mark.parametrize(
    ("override", "figure", "expected"),
    [
        ("output_model_dtype=int16", lambda m: weights_of(m, "stem").dtype, DType.int16),
        ("granularity=layer", lambda m: len(weights_of(m, "stem").grid.scale), 1),
        ("layer_params=[{name:sum,dtype:int16}]", lambda m: grid("sum")(m).dtype, DType.int16),
        ("input_type=int16", lambda m: m.main.inputs[0].dtype, DType.int16),
        ("output_type=float32", lambda m: m.main.outputs[0].dtype, DType.float32),
        ("TF_style_maxpool=true", lambda m: grid("pool")(m) == grid("sum")(m), True),
        ("save_min_max=true", lambda m: tensor_named(m, "sum").recorded is not None, True),
    ],
)
def test_each_parameter_takes_effect(run, files, override, figure, expected):
    assert figure(run(*files, "experiment=one").model) != expected
    assert figure(run(*files, "experiment=one", f"quantize.{override}").model) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("quantize.input_model_dtype=int8", "from float32 .* to int8 or int16"),
        ("quantize=QuantizeWeights quantize.input_model_dtype=int8", "from float32"),
        ("quantize=QuantizeWeights quantize.output_model_dtype=uint8", "int8 or int4"),
        ("quantize=QuantizeWeights quantize.output_model_dtype=int16", "target=litert"),
        ("quantize=QuantizeWeights quantize.granularity=layer", "Use channel"),
        ("quantize=QuantizeWeights quantize.save_min_max=true", "no effect.*weight_bits"),
        ("quantize=QuantizeWeights solver=bisection", "solver=none"),
        ("quantize=QuantizeWeights solver.max_error=1", "solver.max_error"),
        ("quantize=Requantize", "int8 activations"),
        ("quantize=Requantize quantize.output_model_dtype=int16", "from int8 .* to uint8"),
        ("quantize=ConvertToFakeQuantizedModel", "needs a quantized model"),
        ("quantize=ForceQuantParam", "lists of one length"),
        (f"quantize=ForceQuantParam {' '.join(force('sum', 1))}", "'sum' is float32"),
        ("quantize.scales=[1]", "no effect.*ForceQuantParam"),
        ("quantize=[QuantizeWithMinMax,CopyQuantParam]", r"then=\[CopyQuantParam\]"),
        ("quantize=[ForceQuantParam,CopyQuantParam]", r"then=\[CopyQuantParam\]"),
        ("quantize.then=[QuantizeWeights]", "only come first"),
        ("quantize=QuantizeDequantizeWeights quantize.then=[Requantize]", "rounded_weights"),
        (f"quantize.then=[ForceQuantParam] {' '.join(force('summ', 1))}", "Did you mean 'sum'"),
        (f"quantize.then=[ForceQuantParam] {' '.join(force('sum', 0))}", "positive"),
    ],
)
def test_invalid_combinations_are_refused_before_calibration(
    run, files, tmp_path, overrides, message
):
    with pytest.raises(UserError, match=message):
        run(*files, *overrides.split())
    records = [json.loads(path.read_text()) for path in tmp_path.glob("run0/result.json")]
    assert not any("calibrate" in record.get("stage_seconds", ()) for record in records)


@pytest.mark.parametrize("target", ["circle", "litert"])
def test_quantize_then_force_then_copy(run, files, target):
    chain = "quantize.then=[ForceQuantParam,CopyQuantParam]", *force("stem", 0.03125, 7)
    outcome = run(*files, "experiment=fast", f"target={target}", *chain, *copy("stem", "depthwise"))
    for name in ("stem", "depthwise"):
        forced = grid(name)(outcome.model)
        assert (forced.scale.tolist(), forced.zero_point.tolist()) == ([0.03125], [7])
    assert outcome.sqnr > 20


class TestForce:
    @pytest.fixture
    def forced(self, run, files):
        def forced(target, *overrides, algorithm="ForceQuantParam"):
            before = run(*files, "experiment=fast", f"target={target}", "solver.levels=[8]")
            after = run(f"model.path={before.path}", f"quantize={algorithm}", *overrides)
            return before.model, after.model

        return forced

    @pytest.mark.parametrize("target", ["circle", "litert"])
    def test_ties_and_biases_follow(self, forced, target):
        before, after = forced(target, *force("sum", 0.0625, 20))
        dense = next(op for op in after.operators if op.layout and op.weights.shape[0] == 10)
        data, weights, bias = dense.inputs
        assert data.grid == grid("sum")(after) == Grid.of(data.dtype, 0.0625, 20)
        np.testing.assert_allclose(bias.grid.scale, 0.0625 * weights.grid.scale)
        np.testing.assert_allclose(bias.values, tensor_named(before, bias.name).values, atol=1e-3)
        expected, actual = (deployed(model).run(IMAGE)[0] for model in (before, after))
        np.testing.assert_allclose(actual, expected, atol=0.03)

    def test_weights_are_rounded_again(self, run, files, forced):
        name = weights_of(run(*files, "experiment=fast").model, "stem").name
        before, after = forced("litert", *force(name, 0.01))
        old, new = (weights_of(model, "stem") for model in (before, after))
        assert new.grid == Grid.of(DType.int8, 0.01)
        np.testing.assert_allclose(new.values, old.values, atol=0.0051)
        for actual in on_both_kernels(after, IMAGE):
            np.testing.assert_allclose(actual, deployed(before).run(IMAGE)[0], atol=0.03)
        with pytest.raises(UserError, match="zero point 0"):
            forced("litert", *force(name, 0.01, 3))

    def test_a_tiny_input_scale_does_not_overflow_the_bias(self, forced):
        before, after = forced("circle", *force("x0", 1e-9, 128))
        old, new = (model.operators[1].inputs[2] for model in (before, after))
        np.testing.assert_allclose(new.values, old.values, atol=1e-6)

    def test_a_float_input_stands_for_its_integer_form(self, forced):
        _, after = forced("litert", *force("x0", 0.05, -3))
        assert after.operators[0].outputs[0].grid == Grid.of(DType.int8, 0.05, -3)

    @pytest.mark.parametrize(
        ("overrides", "message"),
        [
            (force("scores", 0.5), "must give"),
            (force("sum", 0.5, 200), "-128 to 127"),
            (force("sum,pool", "0.5,0.25", "0,0"), "must have one scale"),
            (force("stem", 1e-12), "cannot reach"),
        ],
    )
    def test_what_litert_would_get_wrong_is_refused(self, forced, overrides, message):
        with pytest.raises(UserError, match=message):
            forced("litert", *overrides)

    def test_copies_go_pair_by_pair(self, forced):
        pairs = copy("sum,stem", "stem,depthwise")
        before, after = forced("circle", *pairs, algorithm="CopyQuantParam")
        assert grid("depthwise")(after) == grid("sum")(before) != grid("depthwise")(before)

    def test_channel_scales_cannot_go_to_an_activation(self, run, files, forced):
        name = weights_of(run(*files, "experiment=fast").model, "stem").name
        with pytest.raises(UserError, match="8 scales"):
            forced("circle", *copy(name, "sum"), algorithm="CopyQuantParam")


class TestQuantizeWeights:
    @pytest.mark.parametrize(("bits", "least_db"), [(8, 30), (4, 10)])
    @pytest.mark.parametrize("hybrid", [False, True])
    def test_litert_runs_the_result(self, run, files, bits, least_db, hybrid):
        keys = f"quantize.weight_bits={bits}", f"quantize.hybrid={hybrid}"
        outcome = run(*files, "quantize=QuantizeWeights", *keys)
        model = outcome.model
        dynamic = hybrid or bits == 4
        assert weights_of(model, "logits").is_quantized == dynamic
        assert weights_of(model, "stem").is_quantized == hybrid
        assert not weights_of(model, "depthwise").is_quantized
        stored = [t for t in model.tensors if t.is_quantized]
        assert [t.dtype.bits for t in stored] == [8, 8, bits, bits]
        assert Session(model).undelegated() == []
        assert all(t.is_constant for t in stored)
        assert outcome.sqnr > least_db
        for actual in on_both_kernels(model, IMAGE):
            expected = Session.simulating(model).run(IMAGE)[0]
            np.testing.assert_allclose(actual, expected, atol=0.02 if dynamic else 1e-5)

    @pytest.mark.parametrize("code", ["EMBEDDING_LOOKUP", "GATHER"])
    @pytest.mark.parametrize(("bits", "width"), [(8, 7), (4, 8), (4, 7)])
    def test_embedding_tables(self, run, tmp_path, code, bits, width):
        net = Net()
        inputs = net.input(3, dtype=DType.int32), net.const(net.normal(10, width))
        rows = net.add(code, inputs[:: -1 if code == "GATHER" else 1], (3, width))
        path, _ = net.save(tmp_path, rows)
        model = run(path, "quantize=QuantizeWeights", f"quantize.weight_bits={bits}").model
        table = tensor_named(model, inputs[1].name)
        packs = code == "GATHER" or width % 2 == 0  # The lookup kernel starts rows on a byte.
        assert (table.dtype.bits, len(table.grid.scale)) == (bits if packs else 8, 10)
        for actual in on_both_kernels(model, [np.array([9, 0, 3], np.int32)]):
            np.testing.assert_allclose(actual, table.values[[9, 0, 3]], atol=1e-6)

    @pytest.mark.parametrize("axis", [0, 3])
    def test_blocks_give_what_the_whole_tensor_does(self, monkeypatch, axis):
        tensor, encoding = Net().const(Net().normal(7, 3, 3, 9)), (DType.int8, Granularity.channel)
        whole = round_weights(tensor, encoding, axis)
        monkeypatch.setattr("pipeline.plan.weights.SLICE", 200)
        made = round_weights(tensor, encoding, axis)
        assert made.grid == whole.grid
        assert np.array_equal(made.data, whole.data)


@pytest.mark.parametrize(
    "overrides",
    [
        "quantize=QuantizeDequantizeWeights",
        "quantize.then=[ConvertToFakeQuantizedModel]",
        "quantize.then=[ConvertToFakeQuantizedModel] quantize.output_model_dtype=int16",
    ],
)
def test_float_results_run_on_litert(run, files, overrides):
    outcome = run(*files, "experiment=fast", *overrides.split())
    model = outcome.model
    working = (op for op in model.operators if not op.has(Trait.CONVERTS))
    assert not any(t.is_quantized for op in working for t in (*op.operands, *op.outputs))
    assert 20 < outcome.sqnr < 80
    for actual in on_both_kernels(model, IMAGE):
        np.testing.assert_allclose(actual, Session.simulating(model).run(IMAGE)[0], atol=0.01)


def test_a_fake_model_computes_what_the_integer_one_does(run, files):
    integer = run(*files, "experiment=one", "quantize.layer_params=[{name:sum,dtype:int16}]")
    fake = run(f"model.path={integer.path}", "quantize=ConvertToFakeQuantizedModel").model
    assert fake.main.inputs[0].is_float
    assert fake.main.outputs[0].name == "scores_FQ_Quantize_FQ_Dequantize"
    expected, actual = (Session.simulating(m).run(IMAGE)[0] for m in (integer.model, fake))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


class TestRequantize:
    def test_per_channel_weights_go_to_circle_only(self, run, files):
        signed = run(*files, "experiment=fast")
        with pytest.raises(UserError, match="use target=circle"):
            run(f"model.path={signed.path}", "quantize=Requantize")
        model = run(f"model.path={signed.path}", "quantize=Requantize", "target=circle").model
        assert model.format is Format.circle
        assert {t.dtype for t in model.tensors if t.grid} == {DType.uint8, DType.int32}
        expected, actual = (Session.simulating(m).run(IMAGE)[0] for m in (signed.model, model))
        assert np.array_equal(actual, expected)

    @pytest.mark.parametrize("code", UNSIGNED.split())
    def test_litert_runs_each_operator(self, run, tmp_path, code):
        net = Net()
        made = CASES[code](net)
        files = net.save(tmp_path, *(made if isinstance(made, tuple) else [made]), count=4)
        keys = "quantize.granularity=layer", "quantize.then=[Requantize]", "dump.min_sqnr_db=null"
        model = run(*files, "experiment=fast", *keys).model
        op = [op for op in model.operators if op.code == code][-1]
        assert op.operands[-1 if code == "SPLIT" else 0].dtype is DType.uint8
        sample = [values[0] for values in net.samples(1).values()]
        step = max(t.grid.scale[0] for t in model.activations if t.grid)
        for actual in on_both_kernels(model, sample):
            expected = Session.simulating(model).run(sample)[0]
            np.testing.assert_allclose(actual, expected, atol=2.01 * step)
