"""A goal on the mean error is judged by all the samples."""

import numpy as np
import pytest

from pipeline.errors import UserError
from tests.support.nets import Net

INTEGERS = "target=circle", "refine=none", "solver.levels=[8,16]", "quantize.input_type=uint8"


def test_a_hard_draw_does_not_fail_a_goal_that_all_the_samples_meet(run, tmp_path):
    net = Net()
    y, samples = net.dense(net.input(1, 8), 4), net.normal(60, 1, 8)
    held = run(*net.save(tmp_path, y, x0=samples), *INTEGERS).result["data"]["held_back"]
    samples[held[0]] *= 4  # It is clipped in any mode.
    files = *net.save(tmp_path, y, x0=samples), *INTEGERS
    hard = run(*files, "solver=none", "dump.min_sqnr_db=null").result["error"]["mae"]
    goal = f"solver.max_error={hard / 2}", "dump.min_sqnr_db=null"
    assert any("hard draw" in note for note in run(*files, *goal).result["notes"])

    np.savez(tmp_path / "own.npz", x0=samples[held])
    np.savez(tmp_path / "net.npz", x0=np.delete(samples, held, 0))
    with pytest.raises(UserError, match="cannot be met"):
        run(*files, *goal, f"data.validation_path={tmp_path / 'own.npz'}")
