"""A small form of each kind of model whose job a plain SQNR does not measure."""

import numpy as np
import pytest

from pipeline.engine.detections import matched
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.graph import DType, Grid, Operator, Tensor
from tests.support.control_flow import sqnr
from tests.support.in_memory import deployed
from tests.support.nets import RELU, Net, classifier, codes
from tests.support.shared import SHARED, folders, needs_shared, tool

TARGETS = pytest.mark.parametrize("target", ["target=circle", "target=litert"])


def on_new_data(n, outputs, outcome, count=200, **samples):
    """The first output of the float model and of the result."""
    sessions = Session.simulating(n.model(*outputs)), deployed(outcome.model)
    rows = list(zip(*{**n.samples(count), **samples}.values(), strict=True))
    return [np.array([session.run(row)[0] for row in rows]) for session in sessions]


def kinds(outcome):
    return [entry["kind"] for entry in outcome.result["task"]]


def hidden(n):
    return n.dense(n.input(1, 12), 32, act=RELU)


@TARGETS
@pytest.mark.parametrize(
    ("gains", "means", "kind"),
    [
        ([1], [5000], "values"),
        ([300, 1, 0.01], [900, 0, 0], "columns"),
        ([1, 1], [900, 20], "columns"),
    ],
)
def test_each_quantity_keeps_its_variation(run, tmp_path, target, gains, means, kind):
    n = Net()
    weights = n.normal(len(gains), 32, std=0.2) * np.float32(gains)[:, None]
    y = n.dense(hidden(n), len(gains), weights=weights, bias=means)
    outcome = run(*n.save(tmp_path, y, count=100), target)
    expected, actual = on_new_data(n, [y], outcome)
    mean = expected.mean(0)
    assert kinds(outcome) == [kind]
    assert min(map(sqnr, (expected - mean).T, (actual - mean).T)) > 17


@TARGETS
def test_raw_scores_keep_their_sign(run, tmp_path, target):
    n = Net()
    x = n.dense(n.input(1, 200, 8), 16, act=RELU)
    y = n.dense(x, 1, weights=-30 * np.abs(n.normal(1, 16)), bias=[40])
    outcome = run(*n.save(tmp_path, y), target)
    expected, actual = (scores > 0 for scores in on_new_data(n, [y], outcome))
    assert (
        kinds(outcome) == ["scores"] and (expected & actual).sum() > 0.9 * (expected | actual).sum()
    )


def test_sorted_rows_are_matched(run, tmp_path):
    n = Net()
    x = n.dense(n.input(60, 8), 16, act=RELU)
    scores = n.reshape(n.map("LOGISTIC", n.dense(x, 1)), [60])
    best, order = Tensor("best", DType.float32, (20,)), Tensor("order", DType.int32, (20,))
    n.operators.append(Operator("TOPK_V2", (scores, n.ints(20)), (best, order)))
    boxes = n.add("GATHER", [n.dense(x, 4), order], (20, 4), "GatherOptions")
    outcome = run(*n.save(tmp_path, boxes, best), "target=circle")
    assert kinds(outcome) == ["detections"] * 2 and outcome.result["cost"]["wide_mac_share"] == 0
    assert outcome.result["error"]["agreement"] > 0.95


def test_a_lost_detection_counts_but_a_swap_does_not():
    real = np.float64([[1, 2], [5, 1], [2, 7], [9, 9]])
    swapped, lost = real[[1, 0, 3, 2]], np.float64([[1, 2], [40, 40], [2, 7], [9, 9]])
    [(_, error)], found = matched({0: 4}, [(real, swapped - real)])
    assert found == 1 and not error.any()
    assert matched({0: 4}, [(real, lost - real)])[1] == 0.5


def test_a_kind_can_be_declared(run, tmp_path):
    n = Net()
    files = n.save(tmp_path, n.dense(hidden(n), 1, bias=[5000], name="y"))
    outcome = run(*files, "model.outputs={y:plain}")
    assert kinds(outcome) == ["plain"] and outcome.result["cost"]["wide_mac_share"] == 0
    for setting, message in [
        ("model.outputs={z:plain}", "names 'z'"),
        ("model.outputs={0:boxes}", "not one of plain"),
        ("model.outputs=plain", "Give a mapping"),
        ("model.state={y:x0}", "they differ"),
    ]:
        with pytest.raises(UserError, match=message):
            run(*files, setting)


def test_agreement_is_a_goal_without_labels(run, tmp_path):
    n = Net()
    y = n.dense(n.dense(n.input(50, 12), 32, act=RELU), 30)
    files = *n.save(tmp_path, y), "target=circle", "refine=none"
    outcomes = run(*files), run(*files, "solver.min_agreement=0.995")
    plain, strict = (outcome.result["error"]["agreement"] for outcome in outcomes)
    assert plain < 0.99 and strict >= 0.995
    n = Net()
    with pytest.raises(UserError, match="scores classes"):
        run(*n.save(tmp_path, n.dense(hidden(n), 1)), "solver.min_agreement=0.9")


def slow_memory(n, name):
    """The state moves by less than an 8-bit step a frame."""
    frame, state = n.input(1, 6), n.input(1, 12, name=name)
    wanted = n.map("TANH", n.dense(n.concatenate([frame, state], 1), 12, bias=n.normal(12)))
    new = n.map("ADD", state, n.map("MUL", n.map("SUB", wanted, state), 0.004))
    return n.dense(new, 3), new


@TARGETS
def test_zero_states_are_enough_for_a_stream(run, tmp_path, target):
    n = Net()
    outputs = slow_memory(n, "x1")
    outcome = run(*n.save(tmp_path, *outputs, x1=np.zeros((40, 1, 12), "f4")), target)
    assert outcome.result["task"][1]["fed_to"] == "x1"
    frames, streams = n.normal(1500, 1, 6), []
    for session in Session.simulating(n.model(*outputs)), deployed(outcome.model):
        state, stream = np.zeros((1, 12), "f4"), []
        for frame in frames:
            value, state = session.run([frame, state])
            stream.append(value)
        streams.append(np.array(stream))
    assert sqnr(*streams) > 20


def test_a_residual_connection_is_no_state_and_the_key_has_the_last_word(run, tmp_path):
    def fed(files, *settings):
        record = run(*files, "experiment=fast", "dump.min_sqnr_db=null", *settings).result
        return [entry.get("fed_to") for entry in record["task"]]

    n = Net()
    inner = n.dense(n.input(1, 8), 4)
    files = n.save(tmp_path, inner, n.map("ADD", inner, n.input(1, 4)))
    assert fed(files) == [None, None] and fed(files, "model.state={1:x1}") == [None, "x1"]
    n = Net()
    files = n.save(tmp_path, *slow_memory(n, "x1"))
    assert fed(files) == [None, "x1"] and fed(files, "model.state={}") == [None, None]


def cast(n, x, dtype):
    return n.add("CAST", [x], x.like(f"cast{len(n.operators)}", dtype))


@TARGETS
def test_ids_that_are_computed_in_float_stay_whole(run, tmp_path, target):
    n = Net()
    ids = cast(n, n.map("ADD", n.map("MUL", n.input(6), 2.0), 1.0), DType.int32)
    y = n.dense(n.add("GATHER", [n.const(n.normal(2000, 16)), ids], (6, 16), "GatherOptions"), 4)
    seen, new = n.random.integers(0, 1000, (2, 40, 6)).astype("f4")
    files = n.save(tmp_path, y, x0=seen)
    assert sqnr(*on_new_data(n, [y], run(*files, target), 40, x0=new)) > 25
    with pytest.raises(UserError, match="would stay float32"):
        run(*files, target, "quantize.allow_float=false")


@TARGETS
def test_a_class_in_a_float_output_stays_whole(run, tmp_path, target):
    n = Net()
    picked = Tensor("class", DType.int32, (1,))
    n.add("ARG_MAX", [hidden(n), n.ints(1)], picked, "ArgMaxOptions", outputType=2)
    y = n.reshape(n.map("ADD", cast(n, picked, DType.float32), 1.0), [1, 1])
    expected, actual = on_new_data(n, [y], run(*n.save(tmp_path, y), target))
    assert not (actual % 1).any() and np.mean(actual == expected) > 0.9


def fake_quant(n, x, low, high):
    return n.add("FAKE_QUANT", [x], x.shape, "FakeQuantOptions", min=low, max=high, numBits=8)


def pair(n, x, low, high):
    scale = (high - low) / 255
    grid = Grid.of(DType.int8, scale, round(-low / scale) - 128)
    integers = n.add("QUANTIZE", [x], x.like(f"q{len(n.operators)}", DType.int8, grid))
    return n.add("DEQUANTIZE", [integers], x.shape)


@TARGETS
@pytest.mark.parametrize("rounded", [fake_quant, pair])
def test_training_chooses_the_grids(run, tmp_path, target, rounded):
    n = Net()
    weights = rounded(n, n.const(n.normal(16, 32, std=0.2).clip(-1, 1)), -1.28, 1.27)
    y = rounded(n, n.dense(rounded(n, n.input(1, 32), -2.0, 3.1), 16, weights=weights), -1.0, 1.55)
    outcome = run(*n.save(tmp_path, y), target, "quantize.portable=false")
    assert codes(outcome.model) == ["QUANTIZE", "FULLY_CONNECTED", "DEQUANTIZE"]
    layer = outcome.model.operators[1]
    scales = [t.grid.scale.max() for t in (*layer.operands[:2], *layer.outputs)]
    assert scales == pytest.approx([0.02, 0.01, 0.01], rel=1e-3)
    assert sqnr(*on_new_data(n, [y], outcome)) > 45


def test_copies_count_once_and_none_is_held_back(run, tmp_path):
    images = Net().normal(20, 1, 8, 8, 3)
    record = run(*classifier(tmp_path, x0=np.repeat(images, 3, 0))).result
    assert record["data"]["calibration_samples"] + record["data"]["validation_samples"] == 20
    assert any("40 of the samples are copies" in note for note in record["notes"])


def test_fewer_samples_leave_more_room(run, tmp_path):
    def room(count):
        n = Net()
        record = run(*n.save(tmp_path, n.dense(n.input(200, 16), 64), count=count)).result
        return record["error"]["worst_output_sqnr_db"] - record["solver"]["expected_sqnr_db"]

    assert room(10) > 2 and 0 < room(100) < 1


def test_float_is_the_last_resort_on_circle(run, tmp_path):
    files = *classifier(tmp_path), "target=circle", "refine=none"
    assert "float_operators" not in run(*files, "solver.min_sqnr_db=50").result
    assert run(*files, "solver.min_sqnr_db=110").result["float_operators"]
    with pytest.raises(UserError, match="cannot be met"):
        run(*files, "solver.min_sqnr_db=110", "quantize.allow_float=false")


@needs_shared
@pytest.mark.parametrize("name", folders("field-cases"))
def test_field_case(run, name):
    folder = SHARED / "field-cases" / name
    expected = tool("score_case").expectation(folder)
    if expected["check"] in ("photos", "speed"):
        pytest.skip("it takes minutes, or reads a clock")
    for target in expected["targets"]:
        paths = f"model.path={folder / 'model.tflite'}", f"data.path={folder / 'calibration.npz'}"
        outcome = run(*paths, f"target={target}")
        passed, detail = tool("score_field_case").Case(folder, outcome.directory).score()
        assert passed, f"{target}: {detail}"


def test_labels_that_the_float_model_never_gets_confirm_no_drop(run, tmp_path):
    n = Net()
    y = n.dense(hidden(n), 10, bias=100 * np.eye(10)[0])
    with pytest.raises(UserError, match="would pass any model"):
        run(*n.save(tmp_path, y, labels=np.ones(40, int)), "solver.max_top1_drop=0.01")
