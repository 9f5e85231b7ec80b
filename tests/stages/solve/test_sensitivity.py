"""Goals, budgets and levels, through both solvers that search."""

import json
import re
from itertools import combinations

import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.graph import DType, Model, Signature
from pipeline.targets.litert import LiteRT
from stages.solve.search import Search
from tests.support.control_flow import branching, two_signatures
from tests.support.in_memory import deployed
from tests.support.nets import RELU, Net, classifier, save

SOLVERS = pytest.mark.parametrize("solver", ["solver=sensitivity", "solver=bisection"])
TARGETS = pytest.mark.parametrize("target", ["target=circle", "target=litert"])
PLAIN = "refine=none"
INTEGERS = "solver.levels=[8,16]"
CALLS = []


@pytest.fixture
def files(tmp_path):
    return *classifier(tmp_path), PLAIN


def spiky(folder, **options):
    """One channel of the cheap layer 'spike' dwarfs the others, and nothing reads it."""
    net = Net()
    x = net.dense(net.dense(net.input(1, 64), 64, name="first"), 64, act=RELU, name="second")
    x = net.dense(x, 8, name="third")
    weights, after = np.eye(8, dtype=np.float32), np.eye(8, dtype=np.float32)
    weights[0, 0], after[0, 0] = 150, 0
    x = net.dense(net.dense(x, 8, weights=weights, name="spike"), 8, weights=after, name="last")
    return *net.save(folder, x, **options), PLAIN


def wide(outcome):
    layers = outcome.result["layers"]
    return {name for name, mode in layers.items() if mode.startswith(("int16", "float"))}


def refused(run, tmp_path, *overrides):
    before = set(tmp_path.glob("run*/model.*"))
    with pytest.raises(UserError) as error:
        run(*overrides)
    assert set(tmp_path.glob("run*/model.*")) == before
    return str(error.value)


@TARGETS
def test_the_default_widens_only_what_is_noisy(run, tmp_path, target):
    outcome = run(*spiky(tmp_path), target, INTEGERS)
    assert wide(outcome) == {"spike", "last"} and outcome.sqnr >= 20
    shares = outcome.result["solver"]["sensitivity"]
    assert shares["spike"]["activation"] > 0.9
    assert sum(sum(share.values()) for share in shares.values()) == pytest.approx(1)


@TARGETS
def test_a_model_that_is_good_at_8_bits_costs_no_search(run, files, target):
    outcome = run(*files, target)
    assert not {"steps", "sensitivity"} & outcome.result["solver"].keys()
    assert outcome.path.read_bytes() == run(*files, target, "solver=none").path.read_bytes()


@SOLVERS
@TARGETS
def test_a_ratio_runs_from_wide_to_narrow(run, files, solver, target):
    outcomes = [run(*files, solver, target, f"solver.qerror_ratio={x}") for x in (0, 0.5, 1)]
    for ratio, outcome in zip((0, 0.5, 1), outcomes, strict=True):
        record = outcome.result["solver"]
        bound = ratio * record["narrow_mae"] + (1 - ratio) * record["wide_mae"]
        assert record["calibration_mae"] <= bound * (1 + 1e-9)
    assert wide(outcomes[0]) and wide(outcomes[1]) and wide(outcomes[2]) <= {"scores"}


@SOLVERS
@TARGETS
def test_an_error_bound_holds_on_the_held_back_samples(run, files, solver, target):
    bound = 0.7 * run(*files, target, "solver=none").result["error"]["mae"]
    error = run(*files, solver, target, f"solver.max_error={bound}").result["error"]
    assert error["mae"] <= bound and error["split"] == "held-back"


@SOLVERS
@TARGETS
@pytest.mark.parametrize("joined", [False, True])
def test_a_quiet_output_or_part_reaches_the_sqnr_too(run, tmp_path, solver, target, joined):
    net = Net()
    x = net.input(1, 16)
    loud = net.dense(x, 8, weights=net.normal(8, 16, std=3), name="loud")
    hidden = net.dense(x, 16, bias=np.eye(16, dtype=np.float32)[0] * 90, name="hidden")
    weights = net.normal(8, 16, std=0.25) * (np.arange(16) > 0)
    quiet = net.dense(hidden, 8, weights=weights, name="quiet")
    both = "CONCATENATION", [loud, quiet], (1, 16), "ConcatenationOptions"
    files = *net.save(tmp_path, *([net.add(*both, axis=1)] if joined else [loud, quiet])), PLAIN
    assert run(*files, target, "solver=none").sqnr < 26
    assert run(*files, solver, target, "solver.min_sqnr_db=28").sqnr >= 28


def labelled(folder):
    files = spiky(folder, count=100)
    samples = np.load(folder / "net.npz")["x0"]
    session = deployed(read_model(folder / "net.tflite"))
    np.savez(folder / "net.npz", x0=samples, labels=[session.run([x])[0].argmax() for x in samples])
    return files


def is_right(outputs, label):
    CALLS.append((tuple(x.shape for x in outputs), np.size(label)))
    return outputs[0].argmax() == label


@SOLVERS
@pytest.mark.parametrize(
    "goal",
    [
        "solver.max_top1_drop=0.06",
        f"solver.metric={__name__}.is_right solver.max_metric_drop=0.06",
    ],
)
def test_a_task_metric_bounds_the_drop(run, tmp_path, solver, goal):
    files = *labelled(tmp_path), "dump.min_sqnr_db=null"
    CALLS.clear()
    assert run(*files, "solver=none").result["error"]["top1"] < 0.94
    assert run(*files, solver, *goal.split()).result["error"]["top1"] >= 0.94
    assert set(CALLS) == ({(((1, 8),), 1)} if "metric" in goal else set())


def raises(outputs, label):
    return outputs[3]


def not_a_number(outputs, label):
    return np.nan


def many(outputs, label):
    return outputs[0]


@pytest.mark.parametrize("name", ["raises", "not_a_number", "many", "absent"])
def test_a_faulty_metric_is_named(run, tmp_path, files, name):
    goal = f"solver.metric={__name__}.{name}", "solver.max_metric_drop=0.1"
    assert re.search(f"solver.metric.*{name}", refused(run, tmp_path, *files, *goal), re.S)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("solver.max_top1_drop=0.1", "label"),
        ("solver.qerror_ratio=1.5", "0 to 1"),
        ("solver.max_bytes=-1", "0 or more"),
        ("solver.max_error=1 solver.min_sqnr_db=3", "both set"),
        ("solver.max_metric_drop=1", "go together"),
        ("solver.levels=[4,8] target=circle", "runs [8, 'w4a16', 16"),
        ("solver.levels=[]", "solver.levels"),
    ],
)
def test_a_wrong_goal_is_refused(run, tmp_path, files, settings, words):
    assert words in refused(run, tmp_path, *files, *settings.split())


def spent(outcome):
    cost = outcome.result["cost"]
    return {
        "max_wide_share": cost["wide_mac_share"],
        "max_bytes": outcome.path.stat().st_size,
        "max_activation_bytes": cost["activation_bytes"],
    }


@SOLVERS
@TARGETS
@pytest.mark.parametrize("key", ["max_wide_share", "max_bytes", "max_activation_bytes"])
def test_a_budget_is_kept_and_spent(run, files, solver, target, key):
    files = *files, "quantize.allow_float=false"
    plain = *files, target, "solver=none"
    narrow, widest = run(*plain), run(*plain, "quantize.output_model_dtype=int16")
    limit = 0.3 * spent(narrow)[key] + 0.7 * spent(widest)[key]
    limit = limit if key == "max_wide_share" else int(limit)
    outcome = run(*files, solver, target, f"solver.{key}={limit}")
    record = outcome.result["solver"]
    assert spent(outcome)[key] <= limit
    assert record["calibration_mae"] <= record["narrow_mae"]
    # LiteRT's wide layers keep their weights, so that budget is less than one conversion.
    if solver == "solver=sensitivity" and (target, key) != ("target=litert", "max_bytes"):
        assert record["calibration_mae"] < 0.9 * record["narrow_mae"]


def test_a_size_budget_takes_4_bit_weights_where_they_hurt_least(run, tmp_path):
    net = Net()
    x = net.input(1, 128)
    faint = net.dense(x, 64, weights=net.normal(64, 128, std=1e-3), name="faint")
    files = (
        *net.save(tmp_path, net.add("ADD", [net.dense(x, 64, name="strong"), faint], (1, 64))),
        PLAIN,
    )
    limit = run(*files, "solver=none").path.stat().st_size - 3000
    for goal in ("null", 25):
        outcome = run(*files, f"solver.max_bytes={limit}", f"solver.min_sqnr_db={goal}")
        assert outcome.path.stat().st_size <= limit and outcome.sqnr > 25
        assert [x for x, mode in outcome.result["layers"].items() if "4" in mode] == ["faint"]


@SOLVERS
@TARGETS
def test_a_goal_within_a_budget(run, tmp_path, solver, target):
    files = *spiky(tmp_path), solver, target, "solver.min_sqnr_db=20"
    outcome = run(*files, "solver.max_wide_share=0.1", "solver.side=back")
    assert outcome.sqnr >= 20 and spent(outcome)["max_wide_share"] <= 0.1
    message = refused(run, tmp_path, *files, "solver.max_wide_share=0")
    assert re.search(r"within the budget.* reached is \d+\.\d dB", message)
    assert "solver.max_wide_share" in message.split("Try next")[1]


@SOLVERS
@pytest.mark.parametrize("key", ["max_bytes", "max_activation_bytes"])
def test_an_impossible_budget_names_the_least(run, tmp_path, files, solver, key):
    message = refused(run, tmp_path, *files, solver, f"solver.{key}=10")
    least = int(re.search(r"narrowest model takes (\d+)", message)[1])
    outcome = run(*files, solver, f"solver.{key}={least}", "dump.min_sqnr_db=null")
    assert spent(outcome)[key] <= least


@SOLVERS
@TARGETS
def test_an_impossible_goal_names_the_blame_and_what_can_be_reached(run, tmp_path, solver, target):
    files = *spiky(tmp_path), solver, target, "dump.min_sqnr_db=null"
    files += (
        "quantize.layer_params=[{name:spike,dtype:%s}]"
        % ("uint8" if "circle" in target else "int8"),
    )
    message = refused(run, tmp_path, *files, "solver.min_sqnr_db=30")
    assert "cannot be met" in message and "'spike'" in message and "layer_params" in message
    assert run(*files, re.findall(r"solver.min_sqnr_db=-?[\d.]+", message)[-1]).path.exists()


@SOLVERS
@pytest.mark.parametrize(
    "levels", [x for n in (1, 2, 3, 4) for x in combinations((4, 8, 16, 32), n)], ids=str
)
def test_only_the_given_levels_are_used(run, files, solver, levels):
    given = f"solver.levels={list(levels)}", "solver.qerror_ratio=0.5", "dump.min_sqnr_db=null"
    names = {"int8/int4": 4, "int8": 8, "int16/int8": 16, "float32": 32}
    layers = run(*files, solver, *given).result["layers"]
    assert {names[layers[x]] for x in ("stem", "depthwise", "pointwise", "logits")} <= set(levels)


def test_float_reaches_what_16_bits_cannot(run, tmp_path):
    files = spiky(tmp_path)
    assert "float_operators" not in run(*files, INTEGERS, "solver.min_sqnr_db=30").result
    outcome = run(*files, "solver.min_sqnr_db=50")
    assert outcome.sqnr >= 50 and outcome.result["float_operators"]
    for forbidding in ("quantize.allow_float=false", "solver.levels=[8,16]"):
        message = refused(run, tmp_path, *files, "solver.min_sqnr_db=50", forbidding)
        assert "cannot be met" in message and forbidding.split("=")[0] in message


@SOLVERS
@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_a_pinned_layer_stays(run, files, solver, dtype):
    pin = f"quantize.layer_params=[{{name:pointwise,dtype:{dtype}}}]"
    for ratio in (0.1, 1):
        outcome = run(*files, solver, pin, f"solver.qerror_ratio={ratio}")
        assert outcome.result["layers"]["pointwise"].split("/")[0] == dtype


@TARGETS
def test_a_default_of_int16_narrows_only_when_asked(run, files, target):
    files = *files, target, "quantize.output_model_dtype=int16"
    assert run(*files).path.read_bytes() == run(*files, "solver=none").path.read_bytes()
    assert not wide(run(*files, "solver.levels=[8,16]"))
    assert spent(run(*files, "solver.max_wide_share=0.5"))["max_wide_share"] <= 0.5


def test_a_default_of_4_bits_is_left_only_for_the_goal(run, files):
    files = *files, "quantize.weight_bits=4"
    loose, strict = (run(*files, f"solver.min_sqnr_db={db}") for db in (10, 26))
    assert loose.path.read_bytes() == run(*files, "solver=none").path.read_bytes()
    assert strict.sqnr >= 26 > loose.sqnr


@TARGETS
def test_integer_input_and_output_types_stay(run, tmp_path, target):
    io_types = "quantize.input_type=uint8", "quantize.output_type=uint8"
    outcome = run(*spiky(tmp_path), target, *io_types, "quantize.allow_float=false")
    graph = outcome.model.main
    assert {t.dtype for t in (*graph.inputs, *graph.outputs)} == {DType.uint8}
    assert outcome.sqnr >= 20


@TARGETS
@pytest.mark.parametrize("build", [two_signatures, lambda: branching(0)], ids=["signatures", "IF"])
def test_several_graphs_are_searched(run, tmp_path, target, build):
    record = run(*save(tmp_path, *build()), target, PLAIN, "solver.qerror_ratio=0.5").result[
        "solver"
    ]
    assert record["calibration_mae"] <= (record["narrow_mae"] + record["wide_mae"]) / 2
    if build is not two_signatures:
        assert sum(record["sensitivity"]["rarely_dense"].values()) > 0.05


def test_a_lookup_is_not_widened_for_the_noise_of_its_8_bit_table(run, tmp_path):
    net = Net()
    table = net.normal(50, 16)
    table[-1] *= 60
    ids = net.input(4, dtype=DType.int32)
    x = net.add("GATHER", [net.const(table), ids], (4, 16), "GatherOptions", "lookup")
    x = net.dense(net.dense(x, 64, name="big"), 8)
    files = net.save(tmp_path, x, x0=net.random.integers(0, 49, (40, 4), np.int32))
    outcome = run(*files, PLAIN, "solver.levels=[8,16,32]")
    assert outcome.sqnr >= 20 and wide(outcome) == {"lookup"}


def test_a_search_that_fails_on_the_kernels_tightens_its_limit(run, tmp_path, monkeypatch):
    files, of = spiky(tmp_path), LiteRT.runtime.load

    def kernels(model):
        """Wrong unless the first layer is wide, which the simulation cannot know."""
        session, first = of(model), next(op for op in model.operators if op.macs)
        if first.outputs[0].dtype is DType.int8:
            honest = session.run
            session.run = lambda inputs: [0.8 * x for x in honest(inputs)]
        return session

    monkeypatch.setattr(LiteRT.runtime, "load", kernels)
    outcome = run(*files, INTEGERS)
    assert "first" in wide(outcome) and outcome.sqnr >= 20


@SOLVERS
def test_a_recorded_model_without_data_needs_no_solver(run, tmp_path, files, solver):
    recorded = run(*files, "target=circle", "dump.recorded=true").directory / "recorded.circle"
    assert "solver=none" in refused(run, tmp_path, f"model.path={recorded}", solver)
    assert run(f"model.path={recorded}", "solver=none").path.exists()


@SOLVERS
def test_too_few_different_samples_confirm_no_goal(run, tmp_path, solver):
    for count, copies in (1, 1), (9, 1), (2, 20):
        files = spiky(tmp_path, x0=np.tile(Net().normal(count, 1, 64), (copies, 1, 1)))
        assert f"on {count} different sample(s). It needs 10" in refused(
            run, tmp_path, *files, solver
        )
    assert run(*files, "solver=none", "dump.min_sqnr_db=null").path.exists()


@SOLVERS
def test_the_goal_is_held_on_the_validation_samples(run, tmp_path, solver):
    files = *spiky(tmp_path), solver, "target=circle", "solver.min_sqnr_db=25", INTEGERS
    for name, gain in (("like", 0.7), ("unlike", 30)):
        np.savez(tmp_path / f"{name}.npz", x0=Net(5).normal(30, 1, 64, std=gain))
    error = run(*files, f"data.validation_path={tmp_path}/like.npz").result["error"]
    assert error["samples"] == 30 and error["worst_output_sqnr_db"] >= 25
    message = refused(run, tmp_path, *files, f"data.validation_path={tmp_path}/unlike.npz")
    assert "cannot be met" in message and "held-back" in message


@pytest.mark.parametrize(
    "settings",
    [
        "target=circle solver.qerror_ratio=0.4",
        "target=litert solver.min_sqnr_db=45",
        "target=litert solver.levels=[4,8,16] solver.max_wide_share=0.3 dump.min_sqnr_db=null",
    ],
)
def test_each_point_of_the_front_is_rebuilt_from_its_config(run, tmp_path, settings):
    files = *classifier(tmp_path), *settings.split()
    outcome = run(*files, "dump.intermediate_models=true")
    folder, steps = outcome.directory / "solver", outcome.result["solver"]["steps"]
    points = json.loads((outcome.directory / "pareto.json").read_text())["points"]
    assert len(points) > 2 and sum(point["chosen"] for point in points) == 1
    labels = [line.split()[0] for line in (folder / "errors.mpq.txt").read_text().splitlines()]
    assert labels == ["Q8", "Q16", *map(str, range(1, len(steps) + 1)), "FINAL"]
    assert len(list(folder.glob("Configuration_*"))) == len(steps)
    models = {path.read_bytes() for path in folder.glob("quantized_*")}
    same = [x for x in files if not x.startswith("solver.") or "levels" in x]

    def rebuilt(name):
        config = f"quantize.quant_config={outcome.directory / name}"
        return run(*same, "solver=none", "dump.min_sqnr_db=null", config)

    assert (
        rebuilt("solver/FinalConfiguration.mpq.json").path.read_bytes() == outcome.path.read_bytes()
    )
    for point in points:
        again = rebuilt(point["quant_config"])
        assert again.path.read_bytes() in models or point is points[0]  # The start is no step.
        assert again.result["cost"].items() <= point.items()


def test_the_thread_count_changes_nothing(run, tmp_path):
    files = *classifier(tmp_path), "cache.enabled=false", "solver.qerror_ratio=0.4"
    one, three = run(*files, "threads=1"), run(*files, "threads=3")
    assert one.path.read_bytes() == three.path.read_bytes()
    assert one.result["solver"] == three.result["solver"]


@SOLVERS
@pytest.mark.parametrize("goal", ["qerror_ratio=0.4", "max_wide_share=0.4", "max_bytes=6000"])
def test_a_repeat_builds_no_candidate(run, files, solver, goal, monkeypatch):
    first = run(*files, solver, f"solver.{goal}")
    monkeypatch.setattr(Search, "build", None)
    assert run(*files, solver, f"solver.{goal}").path.read_bytes() == first.path.read_bytes()


def test_a_cost_table_changes_the_choice(run, tmp_path):
    net = Net()
    x = net.input(1, 4, 4, 8)
    files = net.save(tmp_path, net.conv(x, 8, name="conv"), net.depthwise(x, 1, name="depthwise"))
    table = tmp_path / "costs.yaml"
    for dear, cheap in (("CONV_2D", "depthwise"), ("DEPTHWISE_CONV_2D", "conv")):
        table.write_text(f"default: {{8: 1, 16: 2}}\n{dear}: {{int8: 1, int16: 1e3}}\n")
        goal = "target=circle", "solver.qerror_ratio=0.85", f"solver.cost_table={table}"
        assert wide(run(*files, PLAIN, *goal)) == {cheap}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "must map"),
        ("CONV_2D: 3", "must map"),
        ("CONV_2D: {12: 1}", "12"),
        ("CONV2D: {8: 1}", "CONV_2D"),
        ("default: {8: -1}", "0 or more"),
        ("default: {8: 1,5, 16: 4}", "must map"),
        ("default: {8: 1, 16: 4}\ndefault: {8: 2, 16: 4}", "twice"),
        ("default: {8: 1, int8: 4}", "twice"),
        ("CONV_2D: {8: 1, 16: 2}", "has no cost for"),
    ],
)
def test_a_faulty_cost_table_is_explained(run, tmp_path, files, text, words):
    (tmp_path / "costs.yaml").write_text(text)
    table = f"solver.cost_table={tmp_path}/costs.yaml"
    assert words in refused(run, tmp_path, *files, table, "solver.qerror_ratio=0.5")


@SOLVERS
@pytest.mark.parametrize("goal", ["max_bytes=20000", "max_bytes=23000", "qerror_ratio=0.5"])
@pytest.mark.parametrize("side", ["front", "back"])
def test_layers_that_share_weights_get_one_mode_and_one_copy(run, tmp_path, solver, goal, side):
    """The two signatures read buffers at different depths, so a cut can part their users."""
    buffers, graphs = [Net(seed).normal(64, 64, std=0.12) for seed in range(4)], []
    for key, order in ("encode", (0, 1, 2, 3)), ("decode", (1, 2, 3)):
        net = Net(len(graphs))
        x = net.input(1, 64, name=key)
        for index in order:
            x = net.dense(x, 64, weights=buffers[index], bias=None, name=f"{key}{index}")
        graphs.append(net.graph(x, name=key))
    signatures = tuple(Signature(g.name, i, {"x": 0}, {"y": 0}) for i, g in enumerate(graphs))
    samples = {graph.name: net.normal(40, 1, 64) for graph in graphs}
    files = save(tmp_path, Model(tuple(graphs), signatures=signatures), samples)
    settings = solver, f"solver.{goal}", f"solver.side={side}", "dump.min_sqnr_db=null"
    outcome = run(*files, PLAIN, *settings)
    modes, content = outcome.result["layers"], outcome.path.read_bytes()
    assert all(modes[f"encode{index}"] == modes[f"decode{index}"] for index in (1, 2, 3))
    weights = [t for t in outcome.model.tensors if t.is_constant and t.size == 64 * 64]
    distinct = {tensor.data.tobytes(): tensor for tensor in weights}
    assert len(distinct) == 4
    assert all(content.count(data) == 1 for data, t in distinct.items() if t.dtype is DType.int8)
    stored = sum(tensor.size * tensor.dtype.bits // 8 for tensor in distinct.values())
    assert stored <= outcome.result["cost"]["weight_bytes"] < len(content)
