"""Which array feeds which input."""

import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.graph import Model, Signature
from tests.support.data_sets import taking
from tests.support.nets import from_arrays


def fed(model, keys):
    """The key that feeds each input. `keys` are names, or map names to widths."""
    widths = keys if isinstance(keys, dict) else dict.fromkeys(keys.split(), 4)
    arrays = {key: np.full((2, width), at) for at, (key, width) in enumerate(widths.items())}
    return " ".join(list(widths)[int(values.flat[0])] for values in from_arrays(arrays, model)[0])


def alike(names):
    return taking(**dict.fromkeys(names.split(), (1, 4)))


@pytest.mark.parametrize(
    ("inputs", "keys", "expected"),
    [
        ("a b", "b a", "a b"),
        ("a b", "extra b a", "a b"),
        ("a b", "input_1 input_0", "input_0 input_1"),
        ("a b", "input_1 a", "a input_1"),
        ("a:0 b:0", "b a", "a b"),
        ("a", "anything", "anything"),
        ("input_1", "input_0", "input_0"),
        ("input_1 input_2", "input_0 input_1", "input_0 input_1"),
        ("input_2 input_1", "input_0 input_1", "input_0 input_1"),
        ("input_2 input_1", "input_1 input_2", "input_2 input_1"),
        ("input_1 input_0", "input_0 input_1", "input_1 input_0"),
        ("x labels", "labels x", "x labels"),
    ],
)
def test_names_bind(inputs, keys, expected):
    assert fed(alike(inputs), keys) == expected


@pytest.mark.parametrize(
    ("inputs", "keys"),
    [
        ("a b", "arr_0 arr_1"),
        ("a b", "a"),
        ("a b", "a other"),
        ("a b", "input_1 input_2"),
        ("a", "train test"),
        ("input_1 input_2", "input_1"),
        ("input_1 input_2", "input_0 input_1 input_2"),
    ],
)
def test_a_possible_swap_is_refused(inputs, keys):
    with pytest.raises(UserError, match=r"cannot tell which|as names or as positions"):
        fed(alike(inputs), keys)


def test_shapes_bind_where_no_name_fits():
    assert fed(taking(a=(1, 4), b=(1, 5)), {"arr_0": 5, "arr_1": 4}) == "arr_1 arr_0"
    with pytest.raises(UserError, match="cannot tell which"):
        fed(taking(a=(1, 4), b=(1, -1)), {"arr_0": 4, "arr_1": 5})


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean 'narow'"):
        fed(alike("wide narrow"), "wide narow")


SIGNED = Model(
    (alike("t0 t1").main, alike("t2").main),
    signatures=(Signature("encode", 0, {"y": 1, "x": 0}, {}), Signature("embed", 1, {"x": 0}, {})),
)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("y x", "x y x"),
        ("embed/x y encode/x", "encode/x y embed/x"),
        ("x y embed/x", "x y embed/x"),
        ("t2 t1 t0", "t0 t1 t2"),
        ("input_0 input_1 input_2", "input_0 input_1 input_2"),
        ("input_0 input_1", "input_0 input_1 input_0"),
    ],
)
def test_signatures_bind(keys, expected):
    assert fed(SIGNED, keys) == expected


def test_an_array_for_one_signature_feeds_no_other():
    with pytest.raises(UserError, match="input 't2'"):
        fed(SIGNED, "encode/x encode/y")
