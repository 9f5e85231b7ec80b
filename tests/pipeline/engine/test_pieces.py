"""Probe and Layerwise run a graph in pieces, and must agree with a run of the whole."""

from dataclasses import replace

import numpy as np
import pytest

from pipeline.config.tuning import TUNING
from pipeline.engine.layerwise import Layerwise
from pipeline.engine.probe import Change, Probe
from pipeline.engine.session import Session
from pipeline.graph import DType, Grid, constant
from tests.support.in_memory import samples_of
from tests.support.nets import Net


@pytest.fixture
def chain():
    """Twelve dense operators, with a skip connection over all of them, and some samples."""
    n = Net()
    x = start = n.input(1, 8)
    for _ in range(12):
        x = n.dense(x, 8)
    return n.model(n.map("ADD", x, start)), samples_of(n.samples(5))


def values_of(model, samples, tensor, rounding=None):
    session = Session.simulating(model, replace(model.main, outputs=(tensor,)), rounding)
    return np.array([session.run(sample)[0] for sample in samples])


def halved(op):
    return {1: constant("halved", op.weights.values / 2)}


@pytest.mark.parametrize("at", [0, 5, 11])
def test_a_probe_measures_what_the_whole_changed_model_gives(chain, at):
    model, samples = chain
    op, [output], probe = model.operators[at], model.main.outputs, Probe(model)
    assert len(probe.cuts) > 2
    rounding = {op.outputs[0]: Grid.of(DType.int8, 0.1)}
    exact = values_of(model, samples, output)
    changed = [
        exact,
        values_of(model, samples, output, rounding),
        values_of(model.replacing({op: [op.with_inputs(halved(op))]}), samples, output),
    ]
    probe.load(samples)
    noises = probe.noises([Change(), Change(rounding), Change(inputs={op: halved(op)})], "probe")
    expected = [[np.square(x - exact).sum() / np.square(exact).sum()] for x in changed]
    np.testing.assert_allclose(noises, expected, rtol=1e-3, atol=1e-12)


def test_a_probe_joins_changes_only_when_work_is_short(chain):
    probe, operators = Probe(chain[0]), chain[0].operators[:5]
    changes = [Change(inputs={op: halved(op)}) for op in operators]
    work = probe.work(changes, 4)
    assert probe.batched(changes, 2 * work, 4)[1].tolist() == [1] * 5
    joined, sizes = probe.batched(changes, 0.6 * work, 4)
    assert sizes.tolist() == [2, 2, 1]
    assert [op for change in joined for op in change.inputs] == operators


@pytest.mark.parametrize("held_bytes", [0, 2**20])
def test_layerwise_gives_each_input_after_earlier_exchanges(chain, monkeypatch, held_bytes):
    monkeypatch.setitem(vars(TUNING), "held_bytes", held_bytes)
    model, samples = chain
    walk, changed = Layerwise(model, samples), model
    for op in model.operators[1:-1]:
        inputs = walk.before(op, op.data_input, lambda _, values: values)
        np.testing.assert_allclose(inputs, values_of(changed, samples, op.data_input), atol=1e-6)
        new = op.with_inputs(halved(op))
        walk.exchange(op, new)
        changed = changed.replacing({op: [new]})
