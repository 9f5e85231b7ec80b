"""QuantParamHolder."""

import json
from dataclasses import replace

import pytest

from pipeline.formats.one.quant_params import QuantParam, QuantParamHolder, QuantType
from tests.support.nets import classifier

SET = QuantParam(scale=0.5, zero_point=3, inited=True)


def test_a_new_holder_has_unset_slots():
    holder = QuantParamHolder.sized(2, 1)
    assert (holder.inputs, holder.outputs) == ([(QuantParam(),)] * 2, [(QuantParam(),)])
    assert (holder.quant_type, holder.enable_huffman_code) == (QuantType.QUANT_NONE, False)
    assert not holder.is_input_exist_inited()


@pytest.mark.parametrize("index", [1, 2, 4])
def test_setting_grows_the_list(index):
    holder = QuantParamHolder.sized(2, 0)
    holder.set_input_quant_param(index, [SET, SET])
    assert [holder.check_init(i, is_input=True) for i in range(6)] == [i == index for i in range(6)]
    assert len(holder.inputs) == max(2, index + 1)
    assert holder.is_input_exist_inited()
    assert not holder.is_input_quant_params_inited()


def test_a_negative_index_is_refused():
    with pytest.raises(IndexError):
        QuantParamHolder.sized(2, 1).set_output_quant_param(-1, [SET])


def test_empty_lists_are_not_inited():
    holder = QuantParamHolder(inputs=[()])
    assert not holder.is_input_quant_params_inited()
    assert not holder.is_output_quant_params_inited()
    assert not holder.check_init(0, is_input=True)
    holder.set_output_quant_param(0, [SET])
    assert holder.is_output_quant_params_inited()
    assert holder.is_output_exist_inited()


def test_equality_is_by_value_and_includes_the_type():
    holder, other = QuantParamHolder([[SET]], [[SET]]), QuantParamHolder()
    other.set_input_quant_param(0, [SET._replace()])
    other.set_output_quant_param(0, [SET])
    assert holder == other
    assert holder != replace(other, quant_type=QuantType.QUANT_ALL)
    assert holder != replace(other, inputs=[[SET._replace(zero_point=4)]])


def test_clearing_resets_the_type():
    holder = QuantParamHolder([[SET]], [[SET]], QuantType.QUANT_ALL)
    holder.clear_quant_params()
    assert holder == QuantParamHolder()


@pytest.mark.parametrize(
    ("overrides", "kind", "inited"),
    [
        ("experiment=fast", "QUANT_ALL", [True, True, True]),
        ("quantize=QuantizeWeights target=circle", "QUANT_WEIGHT", [False, True, False]),
        ("quantize=QuantizeDequantizeWeights", "QUANT_NONE", [False, False, False]),
    ],
)
def test_a_run_writes_each_operators_holder(run, tmp_path, overrides, kind, inited):
    outcome = run(*classifier(tmp_path), *overrides.split())
    rows = json.loads((outcome.directory / "quant_params.json").read_text())["operators"]
    row = next(row for row in rows if row["name"] == "stem")
    assert (row["quant_type"], [slot["inited"] for slot in row["inputs"]]) == (kind, inited)
    if inited[1]:
        weights = next(op for op in outcome.model.operators if op.name == "stem").inputs[1]
        assert row["inputs"][1]["scale"] == weights.grid.scale.tolist()
        assert row["inputs"][1]["narrow_range"]
