"""The check of one of the shared hard cases."""

import pytest

from pipeline.errors import UserError
from tests.support.shared import SHARED, tool


def check_hard_case(run, name, *settings):
    folder, scorer = SHARED / "cases" / name, tool("score_case")
    expected = scorer.expectation(folder)
    paths = f"model.path={folder / 'model.tflite'}", f"data.path={folder / 'calibration.npz'}"
    if "refuse" in expected:
        with pytest.raises(UserError, match=expected["refuse"]):
            run(*paths, *settings)
    else:
        path = run(*paths, *settings).path
        passed, detail = scorer.measure(folder, path, expected["min_sqnr_db"])
        assert passed, detail
