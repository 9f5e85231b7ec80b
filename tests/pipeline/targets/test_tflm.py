"""target=tflm as users run it: the arena, the firmware file, and life without the extra."""

import sys
from itertools import combinations

import numpy as np
import pytest

from pipeline.analysis.liveness import Liveness
from pipeline.errors import UserError
from pipeline.formats.flatbuffer.writer import write_model
from pipeline.targets.tflm import arena, interpreter
from pipeline.util.child import ChildFailure, in_child
from tests.support.embedded import needs_tflm
from tests.support.kernel_cases import CASES, CaseNet
from tests.support.nets import RELU, Net, classifier

PRESET = "experiment=microcontroller", "refine=none", "dump.layer_errors=false"


def branching(seed):
    """Layers of any width, each of which reads an earlier one; some are joined."""
    n = Net(seed)
    made = [n.input(1, 7)]
    for _ in range(25):
        picks = [made[i] for i in n.random.integers(max(len(made) - 5, 0), len(made), 2)]
        joins = n.random.random() < 0.3
        made.append(
            n.concatenate(picks, 1) if joins else n.dense(picks[0], n.random.integers(1, 90))
        )
    return n.model(made[-1], made[12])


@pytest.mark.parametrize("seed", range(8))
def test_tensors_that_are_alive_together_never_overlap(seed):
    graph = branching(seed).main
    places, live = arena.offsets(graph), Liveness(graph)
    assert places.keys() == set(graph.activations)
    for a, b in combinations(places, 2):
        ends = [max(live.last.get(t, 0), live.made[t]) for t in (a, b)]
        if max(live.made[a], live.made[b]) <= min(ends):
            assert places[a] + a.bytes <= places[b] or places[b] + b.bytes <= places[a]
    assert not any(start % arena.ALIGNMENT for start in places.values())


def hourglass(folder):
    """Largest first leaves a gap here, as it does in MobileNets."""
    n = Net()
    x = n.input(1, 16, 16, 12)
    for channels in (8, 8, 16, 4):
        x = n.conv(x, channels, act=RELU)
    return n.save(folder, x)


def loads(content, size):
    try:
        in_child(_load, content, size)
    except ChildFailure:
        return False
    return True


def _load(content, size):
    interpreter.Interpreter(content, outputs=0, arena_bytes=size, stateful=False).run([], True)


@needs_tflm
def test_the_arena_is_the_smallest_that_loads_and_the_plan_shrinks_it(run, tmp_path):
    outcome = run(*hourglass(tmp_path), *PRESET)
    firmware, size = (
        (outcome.directory / "firmware.tflite").read_bytes(),
        outcome.result["cost"]["arena_bytes"],
    )
    assert outcome.result["firmware"]["arena_bytes"] == size
    assert not outcome.result["firmware"]["arena_is_estimate"]
    assert loads(firmware, size) and loads(outcome.path.read_bytes(), size)
    assert not loads(firmware, size - 16)
    write_model(
        outcome.model, unplanned := tmp_path / "unplanned.tflite"
    )  # The reader drops a plan.
    assert not loads(unplanned.read_bytes(), size + 1024)
    assert len(firmware) < 0.85 * outcome.result["model"]["bytes"]
    assert b"conv_2d" not in firmware


@needs_tflm
def test_the_arena_is_a_budget(run, tmp_path):
    keys = *hourglass(tmp_path), *PRESET, "solver.levels=[8,16]"
    narrow = run(*keys).result["cost"]["arena_bytes"]
    with pytest.raises(UserError, match=f"takes {narrow} bytes for solver.max_arena_bytes=1000"):
        run(*keys, "solver.max_arena_bytes=1000")
    with pytest.raises(UserError, match="over its budget"):
        run(*keys, "solver=none", f"solver.max_arena_bytes={narrow - 1}")
    assert not list(tmp_path.glob("run2/*.tflite"))
    tight, roomy = (run(*keys, f"solver.max_arena_bytes={narrow + x}") for x in (5500, 20000))
    assert narrow < tight.result["cost"]["arena_bytes"] <= narrow + 5500
    assert tight.result["error"]["mae"] > roomy.result["error"]["mae"]


@pytest.mark.parametrize("key", ["max_arena_bytes", "max_cycles", "max_sram_bytes"])
def test_a_budget_that_the_target_cannot_measure_is_refused(run, tmp_path, key):
    with pytest.raises(UserError, match=f"solver.{key} is a budget of target="):
        run(*classifier(tmp_path), f"solver.{key}=100000")


@needs_tflm
def test_without_the_extra_the_arena_is_an_estimate(run, tmp_path, monkeypatch):
    keys = *classifier(tmp_path), *PRESET
    measured = run(*keys)
    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    estimated = run(*keys)
    assert estimated.path.read_bytes() == measured.path.read_bytes()
    assert estimated.sqnr == pytest.approx(measured.sqnr, abs=1)
    assert estimated.result["firmware"]["arena_is_estimate"]
    assert any("arena is an estimate" in note for note in estimated.result["notes"])
    sizes = [outcome.result["cost"]["arena_bytes"] for outcome in (measured, estimated)]
    assert sizes[0] <= sizes[1] < sizes[0] + 8000


@needs_tflm
def test_a_recurrent_model_starts_afresh_on_each_sample(run, tmp_path):
    n = Net()
    files = n.save(tmp_path, n.dense(n.recurrent(n.input(1, 4, 6), 8), 3), count=300)
    assert run(*files, "target=tflm", "experiment=fast").sqnr > 30


def test_an_operator_that_stays_float_is_refused_by_the_preset(run, tmp_path):
    n = Net()
    files = n.save(tmp_path, n.map("EXP", n.dense(n.input(1, 8), 4)))
    with pytest.raises(UserError, match="would stay float32 on target=tflm: EXP"):
        run(*files, *PRESET)
    assert np.isfinite(run(*files, "target=tflm", "experiment=fast").sqnr)


def test_a_dynamic_size_must_be_given(run, tmp_path):
    n = Net()
    x = n.map("TANH", n.input(1, 1, 4, signature=(-1, -1, 4)))
    files = n.save(tmp_path, x, x0=n.normal(40, 1, 6, 4))
    with pytest.raises(UserError, match=r"model\.input_shapes"):
        run(*files, *PRESET)
    outcome = run(*files, *PRESET, "model.input_shapes=[1,6,4]")
    assert outcome.model.main.outputs[0].shape == (1, 6, 4) and outcome.sqnr > 30


def test_without_the_rewrites_a_form_that_tflm_gets_wrong_is_refused(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite_micro", None)  # No score shows the fault then.
    n = CaseNet()
    files = n.save(tmp_path, CASES["SPACE_TO_BATCH_ND"]["padded"](n))
    with pytest.raises(UserError, match=r"SPACE_TO_BATCH_ND .* with padding"):
        run(*files, *PRESET, "rewrite=none")
    assert run(*files, *PRESET).sqnr > 35
