"""Signatures, branches, loops, state, dynamic shapes and embedding tables."""

import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.graph import DType, Model
from tests.support.control_flow import (
    ROW,
    are_integer,
    branching,
    check_carried_state,
    check_dynamic_shapes,
    check_nested_loops,
    check_signatures,
    loop,
    loop_graphs,
    recur,
    with_resource,
    with_variable_tensor,
)
from tests.support.nets import Net, codes, save

SETTINGS = pytest.mark.parametrize(
    "settings",
    [
        (f"target={target}", "refine=none", f"solver={solver}", "solver.levels=[8,16]")
        for target in ("circle", "litert")
        for solver in ("none", "bisection")
    ],
    ids=" ".join,
)
FAST = "experiment=fast"


@SETTINGS
def test_both_branches_are_quantized(run, tmp_path, settings):
    outcome = run(*save(tmp_path, *branching(0)), *settings, "data.holdout=0")
    assert outcome.sqnr > 20 and "float_operators" not in outcome.result
    for graph in outcome.model.graphs[1:]:
        assert are_integer(graph) == [True]
        assert all(tensor.is_float for tensor in (*graph.inputs, *graph.outputs))


@pytest.mark.parametrize("target", ["circle", "litert"])
def test_a_branch_that_no_sample_took_is_named_and_stays_float(run, tmp_path, target):
    outcome = run(*save(tmp_path, *branching(-1)), FAST, f"target={target}")
    assert [are_integer(graph) for graph in outcome.model.graphs[1:]] == [[True], [False]]
    [note] = [note for note in outcome.result["notes"] if "branch" in note]
    assert "'rarely'" in note and "often" not in note


def test_a_branch_has_float_inputs_and_outputs_which_integer_hardware_forbids(run, tmp_path):
    with pytest.raises(UserError, match=r"allow_float=false.*IF"):
        run(*save(tmp_path, *branching(0)), FAST, "quantize.allow_float=false")


@pytest.mark.parametrize("target", ["circle", "litert"])
def test_a_float_counter_is_not_rounded(run, tmp_path, target):
    """On a grid up to 600, adding 1 changes nothing, and the loop would never end."""
    n = Net()
    main = n.graph(loop(n, n.input(*ROW), DType.float32, 1))
    model = Model((main, *loop_graphs(DType.float32, 600, recur)))
    outcome = run(*save(tmp_path, model, n.samples(1)), FAST, f"target={target}")
    _, cond, body = outcome.model.graphs
    assert codes(cond) == ["LESS"] and body.producer[body.outputs[0]].code == "ADD"
    assert are_integer(body) == [True] and "float_operators" not in outcome.result


def embedding(folder, code, width=64):
    n = Net()
    table = n.const(n.normal(300, width) * n.random.uniform(0.05, 1, (300, 1)))
    ids = n.input(6, dtype=DType.int32)
    if code == "GATHER":
        rows = n.add(code, [table, ids], (6, width), "GatherOptions", name="rows")
    else:
        rows = n.add(code, [ids, table], (6, width), name="rows")
    made = n.map("ADD", rows, n.const(n.normal(6, width, std=0.1)))
    return n.save(folder, made, x0=n.random.integers(0, 300, (40, 6), np.int32))


def table_of(outcome):
    return max(outcome.model.tensors, key=lambda tensor: tensor.size)


@pytest.mark.parametrize("code", ["EMBEDDING_LOOKUP", "GATHER"])
@pytest.mark.parametrize(
    "overrides",
    [
        ["target=circle"],
        ["target=circle", "quantize.layer_params=[{op_type:ADD,dtype:int16}]"],
        ["target=litert"],
        ["quantize.output_model_dtype=int16"],
        ["quantize.output_model_dtype=int16", "quantize.allow_float=false"],
        ["quantize.layer_params=[{name:rows,dtype:int16}]"],
        ["quantize.layer_params=[{op_type:ADD,dtype:float32}]"],
    ],
    ids=" ".join,
)
def test_an_embedding_table_has_8_bits(run, tmp_path, code, overrides):
    outcome = run(*embedding(tmp_path, code), FAST, *overrides)
    table = table_of(outcome)
    assert table.dtype.bits == 8 and outcome.sqnr > 28
    assert len(table.grid.scale) == 1 or "quantize.allow_float=false" not in overrides


def test_a_wide_lookup_has_a_scale_for_each_long_row(run, tmp_path):
    wide = FAST, "quantize.output_model_dtype=int16"
    lookup = run(*embedding(tmp_path, "EMBEDDING_LOOKUP"), *wide)
    gather = run(*embedding(tmp_path, "GATHER"), *wide)
    assert len(table_of(lookup).grid.scale) == 300 and lookup.sqnr > gather.sqnr + 4
    assert len(table_of(run(*embedding(tmp_path, "EMBEDDING_LOOKUP", 8), *wide)).grid.scale) == 1


@SETTINGS
def test_signatures_share_one_copy_of_their_weights(run, tmp_path, settings):
    check_signatures(run, tmp_path, settings)


@SETTINGS
def test_nested_loops_and_branches(run, tmp_path, settings):
    check_nested_loops(run, tmp_path, settings)


@SETTINGS
@pytest.mark.parametrize("build", [with_resource, with_variable_tensor])
def test_state_is_right_when_it_is_carried(run, tmp_path, build, settings):
    check_carried_state(run, tmp_path, build, settings)


@SETTINGS
def test_dynamic_batch_and_image_size(run, tmp_path, settings):
    check_dynamic_shapes(run, tmp_path, settings)
