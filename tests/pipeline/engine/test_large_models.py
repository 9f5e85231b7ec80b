"""What keeps a large model out of memory gives the results that a small one gets."""

import numpy as np
import pytest

from pipeline.engine import piecewise, session
from pipeline.engine.session import Session
from pipeline.graph import Graph, Model, Signature, constant
from pipeline.util.workers import each
from tests.support.language import TINY
from tests.support.nets import Net, classifier, save


@pytest.fixture
def as_large(monkeypatch):
    def as_large():
        for module, name in ((piecewise, "WHOLE_BYTES"), (session, "SHARED_BYTES")):
            monkeypatch.setattr(module, name, 100)
        for module in (piecewise, session):
            monkeypatch.setattr(module, "HELD_BYTES", 500)

    return as_large


def test_pieces_and_a_shared_interpreter_give_the_outputs(as_large):
    model = TINY.with_cache()
    inputs = [np.ones(t.shape, t.dtype.numpy) for t in model.main.inputs]
    expected = Session(model).run(inputs)
    as_large()
    assert isinstance(Session.simulating(model), piecewise.PiecewiseSession)
    for large in (Session.simulating(model), Session(model)):
        for outputs in each(large.run, [inputs] * 4):
            for ours, theirs in zip(outputs, expected, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_whole_run_in_pieces(run, tmp_path, as_large):
    keys = *classifier(tmp_path), "solver.min_sqnr_db=45", "dump.report=true"
    whole = run(*keys, "cache.enabled=false")
    as_large()
    divided = run(*keys)
    assert divided.sqnr == pytest.approx(whole.sqnr, abs=1.5)
    assert divided.result["latency"]["float_ms"] > 0


def test_weights_that_signatures_share_get_one_calibrated_rounding(run, tmp_path):
    random = Net()
    weights, mixes = random.normal(16, 64), random.normal(2, 6, 64)
    graphs, samples = [], {}
    for name, mix in zip("ab", mixes, strict=True):
        net = Net()
        x = net.input(4, 64, name=name)
        made = net.dense(x, 16, weights=constant(f"w{name}", weights), name=f"dense_{name}")
        graphs.append(Graph((x,), (made,), tuple(net.operators)))
        samples[name] = random.normal(60, 4, 6) @ mix  # Each use has inputs of its own kind.
    signatures = tuple(Signature(x, at, {x: 0}, {f"y{x}": 0}) for at, x in enumerate("ab"))
    keys = *save(tmp_path, Model(tuple(graphs), signatures=signatures), samples), "solver=none"
    nearest, made = (run(*keys, "solver.levels=[dynamic4]", *x) for x in (["refine=none"], []))
    assert made.sqnr > nearest.sqnr + 6
    assert len({id(op.weights.data) for op in made.model.operators}) == 1
