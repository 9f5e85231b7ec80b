"""4-bit weights under int16 activations on target=circle, in the form that TICO writes."""

import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.graph import DType, Format
from tests.support.nets import classifier
from tests.support.shared import SHARED, needs_shared

W4A16 = "quantize.weight_bits=4", "quantize.output_model_dtype=int16"


@pytest.fixture
def files(tmp_path):
    return classifier(tmp_path, file_format=Format.circle)


def weight_types(outcome):
    return [op.weights.dtype for op in outcome.model.operators if op.layout]


def test_refinement_beats_the_nearest_rounding(run, files):
    plain, refined = (run(*files, *W4A16, x) for x in ("experiment=fast", "solver=none"))
    assert weight_types(plain) == weight_types(refined) == [DType.uint4] * 4
    assert refined.sqnr > plain.sqnr


def test_the_solver_mixes_it_with_16_bits_and_its_file_repeats_that(run, files):
    goal = run(*files, *W4A16, "solver=none").sqnr + 3
    mixed = run(*files, *W4A16, f"solver.min_sqnr_db={goal}")
    assert set(weight_types(mixed)) == {DType.uint4, DType.int16}
    config = mixed.directory / "solver/FinalConfiguration.mpq.json"
    again = run(*files, *W4A16, "solver=none", f"quantize.quant_config={config}")
    assert again.path.read_bytes() == mixed.path.read_bytes()


def test_it_is_a_level(run, files):
    outcome = run(*files, "solver.levels=[w4a16,16]", "solver.min_sqnr_db=10")
    assert weight_types(outcome) == [DType.uint4] * 4


def test_8_bit_activations_are_refused_with_the_type_that_works(run, files):
    with pytest.raises(UserError, match=r"quantize\.output_model_dtype=int16"):
        run(*files, "quantize.weight_bits=4")


@needs_shared
def test_nearest_rounding_gives_the_weights_of_tico(run):
    cases = SHARED / "one-cases"
    files = f"model.path={cases / 'mlp4.circle'}", f"data.path={cases / 'mlp4.npz'}"
    ours = [op for op in run(*files, *W4A16, "experiment=fast").model.operators if op.layout]
    for op, theirs in zip(ours, read_model(cases / "mlp4_w4a16.circle").operators, strict=True):
        assert [t.dtype for t in op.operands] == [t.dtype for t in theirs.operands]
        np.testing.assert_array_equal(op.weights.data, theirs.weights.data)
        np.testing.assert_allclose(op.weights.values, theirs.weights.values, rtol=1e-5)
