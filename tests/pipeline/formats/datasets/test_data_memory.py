"""Samples from memory, from a function and from noise."""

import numpy as np
import pytest

from pipeline.config.data import DataFormat
from pipeline.errors import UserError
from pipeline.formats.datasets import memory
from pipeline.formats.datasets.inputs import Inputs
from pipeline.formats.datasets.memory import open_memory
from pipeline.graph import DType
from tests.support.data_sets import column, labels, load, loading, ramp, taking
from tests.support.nets import classifier, from_arrays

ONE, PAIR = taking(a=(1, 4)), taking(a=(1, 4), b=(1, 4))
A, B = ramp(3, 1, 4), -ramp(3, 1, 4)


@pytest.mark.parametrize(
    "given", [A, A[:, 0], [A], {"a": A}, list(A), A[:, 0].tolist(), [[x] for x in A]]
)
def test_arrays_for_one_input(given):
    samples = from_arrays(given, ONE, [2, 0, 1])
    np.testing.assert_array_equal(column(samples), A, strict=True)
    assert labels(samples) == [2, 0, 1]


@pytest.mark.parametrize(
    "given",
    [
        [A, B],
        {"b": B, "a": A},
        list(zip(A, B, strict=True)),
        [{"b": b, "a": a} for a, b in zip(A, B, strict=True)],
    ],
)
def test_arrays_for_two_inputs(given):
    samples = from_arrays(given, PAIR)
    np.testing.assert_array_equal([column(samples, 0), column(samples, 1)], [A, B])


def test_the_digest_follows_values_and_labels():
    def digest(arrays, labels=None):
        return open_memory(arrays, labels, Inputs(ONE), "The data").digest

    assert len({digest(A), digest(B), digest(A, [0, 1, 2])}) == 3
    assert digest(A.copy()) == digest(A)


@pytest.mark.parametrize(
    ("given", "given_labels", "message"),
    [
        ([A, B], [1], "1 labels for 3 samples"),
        ([], None, "holds no samples"),
        (None, None, "gave a NoneType"),
        (list(A), None, "sample 0 does not have an array for each"),
        ([[A[0], None]], None, "sample 0 holds a NoneType"),
    ],
)
def test_unfit_objects_are_refused(given, given_labels, message):
    with pytest.raises(UserError, match=message):
        from_arrays(given, PAIR, given_labels)


SCRIPT = """
import itertools, os
import numpy as np

def reusing():
    buffer = np.zeros(4)
    for index in range(3):
        buffer[:] = index + float(os.environ.get("SHIFT", 0))
        yield buffer, 2 - index

def endless():
    return ([np.full(4, index)] for index in itertools.count())

def failing():
    yield np.zeros(4)
    raise KeyError("gone")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_samples.py").write_text(SCRIPT)


@pytest.mark.parametrize("module", ["my_samples", "my_samples.py"])
def test_a_function_is_keyed_by_what_it_gives(script, monkeypatch, module):
    samples, run = loading(ONE, f"{module}:reusing")
    assert column(samples)[:, 0, 0].tolist() == [0, 1, 2]
    assert labels(samples) == [2, 1, 0]
    assert str(loading(ONE, f"{module}:reusing")[1].stage_key) == str(run.stage_key)
    monkeypatch.setenv("SHIFT", "1")
    assert str(loading(ONE, f"{module}:reusing")[1].stage_key) != str(run.stage_key)


def test_an_endless_function_needs_a_count(script, monkeypatch):
    monkeypatch.setattr(memory, "MOST_SAMPLES", 50)
    assert len(load(ONE, "my_samples.py:endless", count=60)) == 60
    with pytest.raises(UserError, match=r"not ended after 50 samples.*data\.count"):
        load(ONE, "my_samples.py:endless")


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("my_samples.py:failing", r"KeyError: 'gone' \(.*my_samples.py, line 16\)"),
        ("my_samples.py:absent", "has no function 'absent'"),
        ("no_such_module:samples", "No module named 'no_such_module'"),
    ],
)
def test_a_failing_function_is_a_message(script, reference, message):
    with pytest.raises(UserError, match=message):
        load(ONE, reference)


def test_noise_is_seeded_and_valid_for_each_type():
    model = taking(x=(-1, 50), ids=((1, 50), DType.int32), keep=((1, 50), DType.bool))
    first, second = (load(model, None, format=DataFormat.random, count=5) for _ in range(2))
    np.testing.assert_array_equal(column(first), column(second))
    assert len(np.unique(column(first))) == 250
    assert [np.unique(column(first, at)).tolist() for at in (1, 2)] == [[0, 1], [False, True]]


def test_noise_is_asked_for_by_name_and_noted(tmp_path, run):
    model, data = classifier(tmp_path)
    first, other = (run("data=random", "experiment=fast", f"seed={seed}") for seed in (0, 1))
    assert "random noise" in first.result["notes"][0]
    assert first.path.read_bytes() != other.path.read_bytes()
    with pytest.raises(UserError, match="data=random"):
        run(model)
    with pytest.raises(UserError, match=r"Noise takes no data\.path"):
        run(model, data, "data=random")
