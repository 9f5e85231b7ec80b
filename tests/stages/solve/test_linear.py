"""HiGHS keeps state for each thread, and reports failure only by its status."""

from concurrent.futures import ThreadPoolExecutor

import highspy
import pytest

from pipeline.errors import UserError
from stages.solve.linear import ONE, System, minus


def ours(limit=0.5):
    system = System()
    choice = system.choice()
    return system.minimize(choice, [(minus(ONE, choice), limit)])


def callers():
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.setOptionValue("threads", 2)
    highs.addConstr(highs.addBinary() >= 0.5)
    return highs.run() == highspy.HighsStatus.kOk


@pytest.mark.parametrize("order", [(callers, ours), (ours, callers)])
def test_the_callers_own_highs_and_ours_leave_each_other_alone(order):
    with ThreadPoolExecutor(1) as fresh:
        found = {solve: fresh.submit(solve).result() for solve in order}
    assert found[callers] and found[ours].tolist() == [1, 1]


def test_only_a_proof_counts_as_infeasible(monkeypatch):
    assert ours(limit=-1) is None
    monkeypatch.setattr(highspy.Highs, "run", lambda _: highspy.HighsStatus.kError)
    with pytest.raises(UserError, match="HiGHS could not"):
        ours()
