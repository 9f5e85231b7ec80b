"""What a run computes once, or for many parts in one go, equals the plain computation."""

import numpy as np
import pytest

from pipeline.engine.measures import Meter
from pipeline.engine.reference import Reference
from pipeline.engine.session import Session
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.formats.samples import Samples
from pipeline.formats.task import Part
from pipeline.graph import DType, Tensor
from stages.solve.linear import System, combined, value_of
from tests.support.nets import classifier


def test_selections_of_one_data_set_share_the_float_outputs(tmp_path, monkeypatch):
    classifier(tmp_path)
    model, images = read_model(tmp_path / "net.tflite"), np.load(tmp_path / "net.npz")["x0"]
    samples = Samples(lambda index: [images[index].reshape(1, 8, 8, 3)], range(12))
    whole = Reference(model, samples).all_outputs()
    monkeypatch.setattr(Session, "run", None)
    assert Reference(model, samples.picked([7, 2])).all_outputs() == [whole[7], whole[2]]


@pytest.mark.parametrize("shape", [(1, 6), (3, 6), (1, 7)])
def test_parts_are_summed_together_as_they_are_alone(shape):
    real, error = np.random.default_rng(0).normal(size=(2, *shape))
    tensor, places = Tensor("y", DType.float32, (1, 6)), np.arange(6)
    masks = places % 2 == 0, places > 2, None, places == 5
    parts = [Part("", 0, tensor, mask, offset=at) for at, mask in enumerate(masks)]
    meter, pairs = Meter(parts), [(real, error)]
    assert meter.noise(pairs) == pytest.approx([np.square(x.of(error)).sum() for x in parts])
    centred = [np.square(x.of(real) - x.offset).sum() for x in parts]
    assert meter.signal(pairs) == pytest.approx(centred)


@pytest.mark.parametrize("seed", range(4))
def test_a_large_program_ends_near_its_optimum(seed):
    random, system = np.random.default_rng(seed), System()
    choices = [system.choice() for _ in range(60)]
    gains, sizes = random.integers(1, 30, (2, 60))
    loss, size = (combined(zip(x, choices, strict=True)) for x in (-gains, sizes))
    best = np.zeros(201)  # The knapsack's optimum for each room, by dynamic programming.
    for gain, own in zip(gains, sizes, strict=True):
        best[own:] = np.maximum(best[own:], best[:-own] + gain)
    found = system.minimize(loss, [(size, 200)])
    assert value_of(size, found) <= 200 and -value_of(loss, found) >= 0.97 * best[-1]
    assert system.minimize(loss, [(size, -1)]) is None
