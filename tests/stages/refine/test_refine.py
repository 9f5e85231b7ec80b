"""The refine stage as users run it: its switches, its record, and models that give it no hold."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from pipeline.config.tuning import TUNING
from pipeline.errors import UserError
from pipeline.graph import DType, Model, Tensor
from pipeline.plan.groups import groups_of
from pipeline.targets.litert import LiteRT
from stages.refine import steps
from stages.refine.histograms import histograms
from tests.support import control_flow as flow
from tests.support.hard_cases import check_hard_case
from tests.support.in_memory import recipe_of, samples_of
from tests.support.nets import RELU, Net, classifier, codes, save, tensor_named
from tests.support.shared import SHARED, folders, needs_shared

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
PLAIN = "solver=none", "dump.min_sqnr_db=null"
TARGETS = pytest.mark.parametrize("target", ["target=circle", "target=litert"])
SIZES = np.float32([30, *[1] * 15])


def uneven(folder):
    """A model in which each step has something to gain."""
    n = Net()
    x = n.conv(n.input(1, 8, 8, 4), 16, weights=n.normal(16, 1, 1, 4) * SIZES[:, None, None, None])
    x = n.add("HARD_SWISH", [x], x.shape, name="swish")
    x = n.conv(x, 16, weights=n.normal(16, 3, 3, 16, std=0.05) / SIZES, name="middle")
    x = n.conv(n.add("RELU", [x], x.shape, name="relu"), 32, 3, act=RELU)
    x = n.dense(n.reduce("MEAN", x, [1, 2]), 10, weights=n.normal(10, 32))
    images = n.normal(80, 1, 1, 1, 4) + n.normal(80, 1, 8, 8, 4, std=0.2)
    return *n.save(folder, n.softmax(x, name="scores"), x0=images), *PLAIN


def verdicts(outcome):
    return {step["name"]: step for step in outcome.result["refine"]["steps"]}


def layer_types(outcome):
    return {
        t.dtype.name
        for op in outcome.model.operators
        if op.code not in ("QUANTIZE", "DEQUANTIZE")
        for t in op.outputs
    }


@TARGETS
def test_the_record_shows_what_each_step_gained(run, tmp_path, target):
    files = *uneven(tmp_path), target, "solver.levels=[8,16]"
    outcome, plain = run(*files), run(*files, "refine=none")
    recorded = verdicts(outcome)
    for name in ("equalize", "bias_correction", "rounding", "all"):
        assert recorded[name]["kept"] and recorded[name]["mae_after"] < recorded[name]["mae_before"]
    assert outcome.result["refine"]["added_operators"] == 1
    assert outcome.result["refine"]["wide_layers"] == ["scores"]
    assert outcome.sqnr > plain.sqnr + 6 and "refine" not in plain.result


@pytest.mark.parametrize(
    ("switch", "gone"),
    [
        ("fuse=false", {"fuse"}),
        ("equalize=false", {"equalize"}),
        ("gates=false", set()),
        ("ranges=calibrated", {"ranges"}),
        ("rounding=false", {"rounding"}),
        ("bias_correction=false", {"bias_correction"}),
        ("wide_tensors=false", {"wide_outputs"}),
    ],
)
def test_a_switch_takes_its_step_away(run, tmp_path, switch, gone):
    files = *uneven(tmp_path), "rewrite=none", "solver.levels=[8,16]"
    full, less = run(*files), run(*files, f"refine.{switch}")
    assert verdicts(full).keys() - verdicts(less).keys() == gone
    if not gone or any(x["mae_after"] < x["mae_before"] for x in map(verdicts(full).get, gone)):
        assert full.path.read_bytes() != less.path.read_bytes()
    assert ("HARD_SWISH" in codes(less.model)) == (switch in ("gates=false", "equalize=false"))


def test_levels_of_8_forbid_wide_tensors_but_not_the_8_bit_gates(run, tmp_path):
    outcome = run(*uneven(tmp_path), "solver.levels=[8]")
    assert layer_types(outcome) == {"int8"}
    assert outcome.result["refine"]["wide_layers"] == []
    assert outcome.result["refine"]["added_operators"] == 1


def test_a_harmful_step_is_dropped(run, tmp_path, monkeypatch):
    def cramped(_run, _samples, _config, recipe):
        clipped = dict.fromkeys(recipe.ranges.observed, (-0.1, 0.1))
        return replace(recipe, ranges=replace(recipe.ranges, clipped=clipped))

    files = *uneven(tmp_path), "cache.enabled=false"
    monkeypatch.setattr(steps, "with_ranges", cramped)
    outcome, without = run(*files, "refine.ranges=mse"), run(*files, "refine.ranges=calibrated")
    step = verdicts(outcome)["ranges"]
    assert not step["kept"] and step["mae_after"] > step["mae_before"]
    assert outcome.path.read_bytes() == without.path.read_bytes()


def spiky(n):
    """Normal values, and one far outlier."""
    values = n.normal(96, 1, 4096)
    values[:, 0, 0] = np.linspace(0, 1, 96) ** 400 * 30
    return values


@pytest.mark.parametrize("rule", ["output", "percentile", "mse", "kl"])
def test_each_rule_clips_an_outlier(run, tmp_path, rule):
    n = Net()
    files = n.save(tmp_path, n.dense(n.input(1, 4096), 4), x0=spiky(n))
    np.savez(tmp_path / "unseen.npz", **n.samples(40))
    held = f"data.validation_path={tmp_path / 'unseen.npz'}"
    outcome = run(*files, *PLAIN, held, f"refine.ranges={rule}", "refine.rounding=false")
    assert verdicts(outcome)["ranges"]["kept"]
    assert 3 < outcome.model.operators[0].outputs[0].grid.span[1] < 29


def test_a_histogram_gives_numpys_percentiles():
    n = Net()
    model, values = n.model(n.dense(n.input(1, 4096), 2)), spiky(n)
    samples = samples_of({"x": values})
    recipe = recipe_of(model, samples, LiteRT())
    histogram = histograms(model, groups_of(recipe, recipe.scheme.default), samples)[0][0]
    np.testing.assert_allclose(histogram.percentile(99), np.percentile(values, [1, 99]), atol=0.05)


def test_a_percentile_out_of_range_is_refused(run):
    with pytest.raises(UserError, match=r"refine\.percentile is 0\.99"):
        run("refine.percentile=0.99")


@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize("name", ["relu", "middle", "swish"])
def test_a_setting_reaches_a_fused_or_gated_layer(run, tmp_path, name, dtype):
    outcome = run(*uneven(tmp_path), f"quantize.layer_params=[{{name:{name},dtype:{dtype}}}]")
    assert not {"RELU", "HARD_SWISH"} & set(codes(outcome.model))
    made = "swish" if name == "swish" else "relu"
    layers = [op for op in outcome.model.operators if op.code in ("MUL", "CONV_2D")]
    [changed] = [op for op in layers if op.outputs[0].dtype.name == dtype]
    assert changed.name.startswith(made)


@pytest.mark.parametrize(
    "setting",
    [
        "target=litert quantize.weight_bits=4",
        "target=circle quantize.granularity=layer",
        "solver=sensitivity",
    ],
)
def test_neither_threads_nor_the_cache_change_a_byte(run, tmp_path, setting):
    files = *uneven(tmp_path), *setting.split()
    outcomes = [run(*files, f"threads={count}", "cache.enabled=false") for count in (1, 2, 5)]
    outcomes += run(*files), run(*files)
    assert outcomes[-1].result["cache"]["misses"] == 0
    assert len({outcome.path.read_bytes() for outcome in outcomes}) == 1
    assert all(x.result["refine"] == outcomes[0].result["refine"] for x in outcomes)


def test_a_solvers_result_fed_back_gives_its_model(run, tmp_path):
    files = *uneven(tmp_path), "target=circle"
    solved = run(*files, "solver=sensitivity", "solver.qerror_ratio=0.3")
    config = solved.directory / "solver" / "FinalConfiguration.mpq.json"
    assert solved.path.read_bytes() != run(*files).path.read_bytes()
    assert (
        solved.path.read_bytes() == run(*files, f"quantize.quant_config={config}").path.read_bytes()
    )


def around(n, change=lambda x: x, out=4, **options):
    return n.dense(change(n.dense(n.input(1, 8), 8, **options)), out)


DEGENERATE = {
    "zero weights": lambda n: around(n, weights=np.zeros((8, 8)), bias=None),
    "constant tensor": lambda n: around(n, weights=np.zeros((8, 8))),
    "dead channels": lambda n: around(n, act=RELU, bias=np.float32([-99, 0] * 4)),
    "dead layer": lambda n: around(n, act=RELU, bias=np.full(8, -99)),
    "tiny values": lambda n: around(n, weights=n.normal(8, 8, std=1e-25), bias=None),
    "huge values": lambda n: around(n, weights=n.normal(8, 8, std=1e22)),
    "infinity inside": lambda n: around(
        n, lambda x: n.map("MAXIMUM", n.map("LOG", n.map("RELU", x)), -3.0)
    ),
    "infinity into a layer": lambda n: around(n, lambda x: n.map("LOG", n.map("RELU", x))),
    "NaN into a layer": lambda n: around(n, lambda x: n.map("SQRT", x)),
    "one class": lambda n: n.softmax(around(n, out=1)),
    "no layers": lambda n: n.softmax(n.map("TANH", n.input(1, 8))),
    "no operators": lambda n: n.input(1, 8),
    "scalars": lambda n: n.map("RELU", n.map("ADD", n.input(), 1.0)),
    "integers only": lambda n: n.add(
        "ADD", [n.input(4, dtype=DType.int32)] * 2, Tensor("y", DType.int32, (4,))
    ),
    "integer output": lambda n: n.add(
        "ARG_MAX",
        [around(n), n.ints(1)],
        Tensor("y", DType.int32, (1,)),
        "ArgMaxOptions",
        outputType=2,
    ),
    "computed weights": lambda n: around(n, weights=n.input(8, 8)),
    "computed bias": lambda n: around(n, bias=n.input(8)),
    "constant input": lambda n: n.map("ADD", n.dense(n.const(n.normal(1, 8)), 4), around(n)),
    "unused layer": lambda n: (around(n), around(n))[0],
    "empty tensor": lambda n: n.concatenate([n.dense(n.input(0, 8), 4), around(n)], 0),
}


@pytest.mark.parametrize("setting", ["target=litert", "target=circle quantize.granularity=layer"])
@pytest.mark.parametrize("name", DEGENERATE)
def test_a_degenerate_model_does_no_worse_than_without(run, tmp_path, name, setting):
    n = Net()
    files = *n.save(tmp_path, DEGENERATE[name](n), count=24), *PLAIN, *setting.split()
    try:
        plain = run(*files, "refine=none")
    except UserError as error:
        with pytest.raises(UserError) as refused:
            run(*files)
        assert str(refused.value) == str(error)
    else:
        assert run(*files).sqnr > min(plain.sqnr, 60) - 3


@pytest.mark.parametrize("rule", ["output", "percentile", "mse", "kl"])
@pytest.mark.parametrize(("count", "gain"), [(1, 1), (2, 1), (12, 0)])
def test_few_or_blank_samples(run, tmp_path, count, gain, rule):
    files = classifier(tmp_path, x0=gain * Net().normal(count, 1, 8, 8, 3))
    assert verdicts(run(*files, *PLAIN, f"refine.ranges={rule}"))["rounding"]["mae_after"] < 0.1


def test_weights_that_no_scale_holds_can_be_kept_float(run, tmp_path):
    n = Net()
    weights = n.normal(8, 8)
    weights[0, 0] = np.finfo(np.float32).max
    x = n.dense(n.map("MUL", n.input(1, 8), n.const([0, *[1] * 7])), 8, weights=weights, name="odd")
    files = n.save(tmp_path, n.dense(x, 4))
    outcome = run(*files, *PLAIN, "quantize.layer_params=[{name:odd,dtype:float32}]")
    assert outcome.sqnr > 25
    assert any("Refinement was left out" in note for note in outcome.result["notes"])


@pytest.mark.parametrize("far", [-1e9, -np.inf])
@pytest.mark.parametrize("fed", [False, True])
def test_masked_logits_do_not_hide_the_error_of_a_step(run, tmp_path, far, fed):
    n, mask = Net(), np.float32([[0, 0, 0, far]])
    logits = n.map("ADD", around(n), n.input(1, 4, name="mask") if fed else n.const(mask))
    masks = {"mask": np.tile(np.maximum(mask, -1e9), (40, 1, 1))} if fed else {}
    outcome = run(*n.save(tmp_path, n.softmax(logits), **masks), *PLAIN)
    assert 0 < verdicts(outcome)["all"]["mae_after"] < 0.05


def test_gates_go_to_the_noisiest_places_within_their_budget(run, tmp_path, monkeypatch):
    n = Net()
    x, parts = n.input(1, 4, 4, 4), []
    for name, gain in (("quiet", 0.01), ("loud", 1)):
        y = n.conv(x, 16, weights=n.normal(16, 1, 1, 4) * SIZES[:, None, None, None])
        y = n.add("HARD_SWISH", [y], y.shape, name=name)
        parts.append(n.conv(y, 4, weights=n.normal(4, 1, 1, 16, std=gain) / SIZES))
    monkeypatch.setitem(vars(TUNING), "min_gate_bytes", 1500)
    model = run(*n.save(tmp_path, n.map("ADD", *parts)), *PLAIN).model
    assert tensor_named(model, "loud/gate") and codes(model).count("HARD_SWISH") == 1


@TARGETS
def test_a_variance_runs_wide(run, tmp_path, target):
    n = Net()
    x = n.dense(n.input(1, 16, 8), 8)
    variance = n.reduce("MEAN", n.add("MUL", [x, x], x.shape, name="square"), [2], keep=True)
    x = n.map("MUL", x, n.map("RSQRT", n.map("ADD", variance, 1e-5)))
    rows = n.normal(40, 1, 16, 8) * np.geomspace(0.2, 4, 16, dtype="f4")[:, None]
    outcome = run(*n.save(tmp_path, n.dense(n.dense(x, 128), 8), x0=rows), *PLAIN, target)
    assert verdicts(outcome)["wide_variances"]["kept"]
    assert "square" in outcome.result["refine"]["wide_layers"]


@TARGETS
def test_squares_beyond_16_bits_are_float_unless_that_is_ruled_out(run, tmp_path, target):
    n = Net()
    x = n.input(1, 16, 256)
    variance = n.reduce("MEAN", n.add("MUL", [x, x], x.shape, name="square"), [2], keep=True)
    scale = n.map("RSQRT", n.map("ADD", variance, 1e-5))
    rows = n.normal(40, 1, 16, 256, std=0.3)
    rows[:, :, 0, 7] = 200
    files = n.save(tmp_path, scale, n.dense(n.dense(x, 4096), 8), x0=rows)
    settings = *files, *PLAIN, target, "dump.min_sqnr_db=null"
    assert run(*settings).result["layers"]["square"] == "float32"
    assert run(*settings, "solver.levels=[8,16]").result["layers"]["square"] != "float32"


def test_operators_of_branches_do_not_count_as_added(run, tmp_path):
    n = Net()
    x = n.dense(n.input(*flow.ROW), 8)
    condition = flow.compare(n, "LESS", n.reduce("MEAN", x, [1]), 0.0)
    [y] = flow.call(n, "IF", [condition, x], [x], then=1, **{"else": 2})
    model = Model((n.graph(n.dense(y, 4)), flow.branch("a", 1, 1), flow.branch("b", 2, 2)))
    outcome = run(*save(tmp_path, model, n.samples()), *PLAIN)
    assert outcome.result["refine"]["added_operators"] == 0
    assert verdicts(outcome)["rounding"]["mae_after"] > 0


@TARGETS
@pytest.mark.parametrize(
    "check",
    [
        flow.check_signatures,
        flow.check_nested_loops,
        flow.check_dynamic_shapes,
        partial(flow.check_carried_state, build=flow.with_resource),
        partial(flow.check_carried_state, build=flow.with_variable_tensor),
    ],
    ids=["signatures", "loops", "dynamic", "resource", "variable"],
)
def test_control_flow_and_state_with_every_default(run, tmp_path, check, target):
    check(run, tmp_path, settings=[target])


@needs_shared
def test_an_output_that_is_always_zero_stays_so(run):
    folder = SHARED / "goldens" / "Net_TConv_BN_005"
    paths = f"model.path={folder / 'model.circle'}", f"data.path={folder / 'data.h5'}"
    assert run(*paths, "solver=none").result["error"]["mae"] == 0


@needs_shared
@pytest.mark.parametrize("target", ["circle", "litert"])
@pytest.mark.parametrize("name", folders("cases"))
def test_hard_case_with_the_default_solver(run, name, target):
    check_hard_case(run, name, f"target={target}", "solver=sensitivity")
