"""What ONE's tools get wrong, and this one must not: under experiment=one too."""

import json
from dataclasses import replace

import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.formats.one.listing import list_operators
from pipeline.graph import DType, Format, Grid, Model, Operator, Tensor
from pipeline.targets.circle import Circle
from pipeline.targets.verify import verify
from stages.calibrate.reductions import moving_average, percentile
from tests.support.nets import Net, classifier, save, tensor_named


@pytest.fixture(params=["experiment=one", "experiment=fast"])
def quantize(request, run, tmp_path):
    def quantize(net, output, *overrides, **samples):
        files = net.save(tmp_path, output, file_format=Format.circle, **samples)
        return run(*files, request.param, "data.holdout=0", "quantize.portable=false", *overrides)

    return quantize


def operator(model, code):
    return next(op for op in model.operators if op.code == code)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_a_bias_over_tiny_weights_does_not_overflow(quantize, dtype):
    net = Net()
    weights, bias = net.normal(2, 4) * [[1], [1e-12]], np.array([1, 3e9], np.float32)
    y = net.dense(net.input(1, 4), 2, weights=weights, bias=bias)
    model = quantize(net, y, f"quantize.output_model_dtype={dtype}", "dump.min_sqnr_db=null").model
    np.testing.assert_allclose(operator(model, "FULLY_CONNECTED").inputs[2].values, bias, rtol=1e-3)


def test_the_verifier_sees_a_wrong_tiny_bias_scale(quantize):
    net = Net()
    model = quantize(net, net.dense(net.input(1, 4), 2), "quantize.output_model_dtype=int16").model
    bias = operator(model, "FULLY_CONNECTED").inputs[2]
    assert bias.grid.scale.max() < 5e-8
    wrong = replace(bias, grid=Grid.of(bias.dtype, 2 * bias.grid.scale))
    with pytest.raises(UserError, match="bias scale"):
        verify(model.rewired({bias: wrong}).operators, Circle())


def test_the_verifier_sees_a_float_input_of_any_operator(quantize):
    net = Net()
    model = quantize(net, net.map("SQUARE", net.input(1, 4))).model
    operand = operator(model, "SQUARE").inputs[0]
    with pytest.raises(UserError, match="mixes the types"):
        verify(model.rewired({operand: operand.like("x")}).operators, Circle())


@pytest.mark.parametrize("code", ["MUL", "HARD_SWISH"])
def test_a_wide_layer_is_converted_back(quantize, code):
    net = Net()
    x = net.input(1, 8)
    y = net.map("ABS", net.add(code, [x, x] if code == "MUL" else [x], x.shape, name="wide"))
    model = quantize(net, y, "quantize.layer_params=[{name:wide,dtype:int16}]").model
    assert tensor_named(model, "wide").dtype is DType.int16
    assert operator(model, "ABS").inputs[0].dtype is DType.uint8


def test_a_tf_style_pool_passes_its_scale_on(quantize):
    net = Net()
    y = net.reshape(net.pool(net.pool(net.input(1, 8, 8, 2))), [1, 8])
    model = quantize(net, y, "quantize.TF_style_maxpool=true").model
    assert len({t.grid for t in model.activations if t.grid}) == 1


def test_a_whole_scale_covers_its_range(quantize):
    net = Net()
    x = np.linspace(-100, 270, 8, dtype=np.float32).reshape(1, 1, 8).repeat(4, 0)
    grid = (
        operator(quantize(net, net.map("FLOOR", net.input(1, 8)), x0=x).model, "FLOOR")
        .outputs[0]
        .grid
    )
    assert grid.scale[0] == 2
    assert grid.span[0] <= -100 < 270 <= grid.span[1]


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("algorithm", ["WithMinMax", "Weights", "DequantizeWeights"])
def test_weights_must_be_finite(quantize, value, algorithm):
    net = Net()
    y = net.dense(net.input(1, 2), 2, weights=[[1, value], [2, 3]])
    with pytest.raises(UserError, match=r"(?i)nan|inf"):
        quantize(net, y, f"quantize=Quantize{algorithm}")


def test_a_zero_gamma_has_a_scale(quantize):
    net = Net()
    inputs = net.input(1, 2, 3), net.const([0, -2, 1])
    y = net.add("RMS_NORM", inputs, (1, 2, 3), "RmsNormOptions", epsilon=1e-3)
    gamma = operator(quantize(net, y).model, "RMS_NORM").inputs[1]
    assert gamma.grid.scale.min() > 0
    assert gamma.values.tolist() == [0, -2, 1]


@pytest.mark.parametrize(
    "overrides",
    [
        "quantize.output_model_dtype=int16",
        "quantize=QuantizeWeights quantize.output_model_dtype=int16",
    ],
)
def test_weight_scales_of_another_type_are_not_trusted(run, tmp_path, overrides):
    path, data = classifier(tmp_path)
    first = run(
        path, "experiment=one", "quantize=QuantizeDequantizeWeights", "quantize.granularity=layer"
    )
    model = run(f"model.path={first.path}", data, "experiment=one", *overrides.split()).model
    before, after = (operator(m, "CONV_2D").inputs[1] for m in (first.model, model))
    assert (after.dtype, len(after.grid.scale)) == (DType.int16, 8)
    np.testing.assert_allclose(after.values, before.values, atol=1e-4)


def test_shape_arithmetic_and_a_convolution_without_bias_pass(quantize):
    net = Net()
    x = net.conv(net.input(1, 4, 4, 2), 3, bias=None)
    shape = net.add(
        "SHAPE", [x], Tensor("shape", DType.int32, (4,)), "ShapeOptions", outType=DType.int32
    )
    inputs = shape, net.ints([1]), net.ints([3])
    inner = net.add("SLICE", inputs, Tensor("inner", DType.int32, (3,)))
    outcome = quantize(net, net.add("RESHAPE", [x, inner], (4, 4, 3)))
    assert tensor_named(outcome.model, "inner").dtype is DType.int32
    assert operator(outcome.model, "CONV_2D").outputs[0].dtype is DType.uint8
    assert outcome.sqnr > 25


def test_any_operator_takes_a_constant(quantize):
    net = Net()
    outcome = quantize(net, net.map("SQUARED_DIFFERENCE", net.input(1, 4), net.const([1, 2, 3, 4])))
    assert operator(outcome.model, "SQUARED_DIFFERENCE").inputs[1].dtype is DType.uint8
    assert outcome.sqnr > 25


def test_requantize_takes_the_lowest_value(run, tmp_path):
    net = Net()
    y = net.map("ADD", net.input(1, 3), net.const([-1, 0, 2]))
    signed = run(*net.save(tmp_path, y), "experiment=fast")
    assert operator(signed.model, "ADD").inputs[1].data.min() == -128
    model = run(f"model.path={signed.path}", "experiment=one", "quantize=Requantize").model
    assert operator(model, "ADD").inputs[1].data.min() == 0


def test_float_inputs_keep_no_scale(quantize):
    net = Net()
    y = net.map("ABS", net.input(1, 4))
    assert quantize(net, y, "quantize.input_type=float32").model.main.inputs[0].grid is None


def test_force_reaches_a_graph_output(quantize):
    net = Net()
    y = net.add("ABS", [net.input(1, 4)], (1, 4), name="y")
    keys = "tensor_names=[y]", "scales=[0.125]", "zero_points=[7]", "then=[ForceQuantParam]"
    model = quantize(net, y, *(f"quantize.{key}" for key in keys)).model
    assert operator(model, "ABS").outputs[0].grid == Grid.of(DType.uint8, 0.125, 7)


def test_false_is_off_the_last_value_wins_and_int16_needs_no_granularity(run, tmp_path):
    keys = "output_model_dtype=uint8", "output_model_dtype=int16", "save_min_max=False"
    model = run(*classifier(tmp_path), "experiment=one", *(f"quantize.{k}" for k in keys)).model
    assert {(t.dtype, t.recorded) for t in model.activations} == {(DType.int16, None)}


class TestCalibration:
    @pytest.mark.parametrize("percent", [0, 1, 37.5, 99, 100])
    @pytest.mark.parametrize("count", [1, 2, 101])
    def test_the_percentile_interpolates(self, percent, count):
        values = Net().normal(count)
        assert percentile(values, percent) == pytest.approx(
            np.percentile(values, percent), abs=1e-5
        )

    @pytest.mark.parametrize("batch", [256, 300, 600])
    def test_a_batch_can_exceed_8_bits(self, batch):
        maxima = np.arange(600, dtype=np.float32)
        ends = [min(end, 600) - 1 for end in range(batch, 600 + batch, batch)]
        expected = ends[0]
        for end in ends[1:]:
            expected = 0.9 * expected + 0.1 * end
        assert moving_average(maxima, np.maximum, batch, 0.1) == pytest.approx(expected)

    def test_the_constant_is_checked(self, run, tmp_path):
        with pytest.raises(UserError, match="moving_avg_const"):
            run(*classifier(tmp_path), "experiment=one", "calibrate.moving_avg_const=1.5")

    def test_infinities_are_not_recorded(self, quantize):
        net = Net()
        y = net.map("LOGISTIC", net.map("LOG", net.input(1, 4)))
        x = np.tile(np.float32([0, 1, 2, 3]), (4, 1, 1))
        outcome = quantize(net, y, "dump.min_sqnr_db=null", x0=x)
        assert operator(outcome.model, "LOG").outputs[0].grid.scale[0] < 0.1

    def test_a_recorded_model_can_be_recorded_again(self, run, tmp_path):
        path, data = classifier(tmp_path)
        keys = "experiment=one", "dump.recorded=true"
        first = run(path, data, *keys, "calibrate.max_percentile=50").directory / "recorded.circle"
        again, direct = run(f"model.path={first}", data, *keys), run(path, data, *keys)
        assert again.path.read_bytes() == direct.path.read_bytes()

    def test_missing_data_is_not_replaced_by_noise(self, run, tmp_path):
        with pytest.raises(UserError, match=r"data\.path"):
            run(classifier(tmp_path)[0], "experiment=one")

    def test_no_profile_data_is_added(self, run, tmp_path):
        metadata = dict(run(*classifier(tmp_path), "experiment=one").model.metadata)
        assert not metadata.keys() & {"ONE_op_table", "ONE_source_table"}


class TestSolver:
    @pytest.fixture
    def bisect(self, run, tmp_path):
        return lambda *keys: run(*classifier(tmp_path), "experiment=one", "solver=bisection", *keys)

    def test_a_goal_out_of_reach_fails(self, bisect, tmp_path):
        with pytest.raises(UserError, match="cannot be met"):
            bisect("solver.max_error=1e-12")
        assert not (tmp_path / "run0" / "model.circle").exists()

    def test_without_a_passing_cut_all_is_wide(self, bisect):
        result = bisect("solver.qerror_ratio=0").result
        assert result["error"]["mae"] <= result["solver"]["wide_mae"] * 1.0001
        assert result["cost"]["wide_mac_share"] == 1

    def test_layer_settings_hold(self, bisect):
        outcome = bisect("solver.side=front", "quantize.layer_params=[{name:stem,dtype:uint8}]")
        assert tensor_named(outcome.model, "stem").dtype is DType.uint8
        assert outcome.result["cost"]["wide_mac_share"] > 0

    def test_an_int16_result_is_dumped_in_order_and_per_channel(self, bisect):
        outcome = bisect("solver.qerror_ratio=0", "quantize.granularity=layer")
        path = outcome.directory / "solver" / "FinalConfiguration.mpq.json"
        layers = json.loads(path.read_text())["layers"]
        assert [layer["name"] for layer in layers] == list(outcome.result["layers"])
        assert {layer["granularity"] for layer in layers} == {"channel"}

    def test_a_failed_dump_fails_the_run(self, bisect, monkeypatch):
        def full(path, text):
            if path.parent.name == "solver":
                raise OSError(28, "No space left on device")

        monkeypatch.setattr("pipeline.run.context.write_text", full)
        with pytest.raises(UserError, match="No space"):
            bisect()

    def test_any_operator_can_be_searched(self, quantize):
        net = Net()
        y = net.map("SIN", net.map("HARD_SWISH", net.dense(net.input(1, 8), 8)))
        assert quantize(net, y, "solver=bisection").result["cost"]["wide_activation_share"] > 0

    def test_metrics_are_of_real_values_and_finite(self, quantize):
        net = Net()
        [errors] = quantize(net, net.map("RELU", net.input(3, 8))).result["error"]["outputs"]
        assert errors["mae"] < 0.02
        assert errors["mape"] < 100


class TestListing:
    def test_codes_names_or_both(self, cli, run, tmp_path):
        net = Net()
        path, _ = net.save(tmp_path, net.add("ABS", [net.input(1)], (1,), name="a,b"))
        done = cli("job=operators", path, "hydra.run.dir=out")
        assert done.stdout == (tmp_path / "out" / "operators.txt").read_text() == 'ABS,"a,b"\n'
        for key, line in ("names", "ABS\n"), ("codes", '"a,b"\n'):
            outcome = run("job=operators", path, f"job.{key}=false")
            assert (outcome.directory / "operators.txt").read_text() == line
        with pytest.raises(UserError, match="both false"):
            run("job=operators", path, "job.codes=false", "job.names=false")

    def test_the_prefix_is_the_subgraph(self, run, tmp_path):
        nets = Net(), Net()
        model = Model(tuple(n.graph(n.map("NEG", n.map("ABS", n.input(1)))) for n in nets))
        path, _ = save(tmp_path, model, {})
        outcome = run("job=operators", path, "job.all_graphs=true", "job.names=false")
        assert (outcome.directory / "operators.txt").read_text().split() == [
            "0$ABS",
            "0$NEG",
            "1$ABS",
            "1$NEG",
        ]

    def test_custom_and_nameless_operators(self):
        net = Net()
        x = net.input(1)
        net.operators.append(Operator("CUSTOM", (x,), (x.like(""),), custom_code="Mine"))
        assert list_operators(Model((net.graph(x),))) == "CUSTOM(Mine),(noname)\n"

    def test_a_truncated_file_is_refused(self, run, tmp_path):
        path, _ = classifier(tmp_path)
        (tmp_path / "net.tflite").write_bytes((tmp_path / "net.tflite").read_bytes()[:900])
        with pytest.raises(UserError, match=r"net\.tflite"):
            run("job=operators", path)
