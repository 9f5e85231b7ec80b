"""Which samples are held back."""

import numpy as np
import pytest

from pipeline.formats.flatbuffer.reader import read_model
from tests.support.in_memory import deployed
from tests.support.nets import Net


@pytest.mark.parametrize("seed", range(3))
def test_one_sample_of_each_stretch_of_confidence_is_held_back(run, tmp_path, seed):
    net = Net()
    files = net.save(tmp_path, net.softmax(net.dense(net.input(1, 8), 4)), count=50)
    held = run(*files, "refine=none", f"seed={seed}").result["data"]["held_back"]
    session = deployed(read_model(tmp_path / "net.tflite"))
    confidence = [session.run([x])[0].max() for x in np.load(tmp_path / "net.npz")["x0"]]
    ranks = np.argsort(np.argsort(confidence))[held]
    assert sorted(ranks // 5) == list(range(10))
