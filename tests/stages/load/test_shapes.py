"""`model.input_shapes` and `model.batch_size`."""

import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.graph import DType, Tensor
from tests.support.nets import Net, codes


def dynamic(name, *signature, dtype=DType.float32):
    return Tensor(name, dtype, tuple(map(abs, signature)), shape_signature=signature)


def flattening(folder, shape, signature=(-1, -1, 4)):
    """It reshapes by shape arithmetic, to [batch, all the rest]."""
    net = Net()
    x = net.input(*map(abs, signature), signature=signature)
    sizes, batch, wanted = (Tensor(n, DType.int32, (k,)) for n, k in (("s", 3), ("b", 1), ("w", 2)))
    net.add("SHAPE", [x], sizes, "ShapeOptions", outType=DType.int32)
    net.slice(sizes, [0], [1], into=batch)
    net.concatenate([batch, net.ints([-1])], 0, into=wanted)
    flat = net.add("RESHAPE", [x, wanted], dynamic("flat", -1, -1))
    y = net.add("TANH", [flat], dynamic("y", -1, -1))
    return *net.save(folder, y, x0=net.normal(40, *shape)), "solver=none"


@pytest.mark.parametrize("target", ["circle", "litert", "onert"])
@pytest.mark.parametrize("given", ["{x0:[2,5,4]}", "[[2,5,4]]", "[2,5,4]"])
def test_sizes_are_fixed_and_their_arithmetic_is_folded(run, tmp_path, target, given):
    files = flattening(tmp_path, (2, 5, 4))
    outcome = run(*files, f"target={target}", f"model.input_shapes={given}")
    assert codes(outcome.model) == ["QUANTIZE", "RESHAPE", "TANH", "DEQUANTIZE"]
    assert not any(tensor.is_dynamic for tensor in outcome.model.tensors)
    assert outcome.model.main.outputs[0].shape == (2, 20) and outcome.sqnr > 30


def test_the_npu_preset_fixes_a_dynamic_batch(run, tmp_path):
    outcome = run(*flattening(tmp_path, (1, 5, 4), (-1, 5, 4)), "experiment=npu")
    assert not any(tensor.is_dynamic for tensor in outcome.model.tensors)
    assert outcome.model.main.outputs[0].shape == (1, 20)


def test_a_size_that_depends_on_values_stays_dynamic(run, tmp_path):
    net = Net()
    x = net.input(1, 6, signature=(-1, 6))
    positive = net.add("GREATER", [x, net.const(0)], dynamic("p", -1, 6, dtype=DType.bool))
    spots = net.add("WHERE", [positive], dynamic("at", -1, 2, dtype=DType.int64))
    y = net.add("GATHER_ND", [x, spots], dynamic("y", -1))
    files = net.save(tmp_path, y, x0=np.abs(net.normal(40, 3, 6)) + 1)
    graph = run(*files, "experiment=fast", "model.batch_size=3").model.main
    assert graph.inputs[0].shape == (3, 6) and graph.outputs[0].is_dynamic


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("input_shapes={image:[1,5,4]}", "no input is named 'image'. There are x0"),
        ("input_shapes=[1,5]", r"whose shape is \[-1, -1, 4\]"),
        ("input_shapes=[1,5,3]", "in place of each -1"),
        ("input_shapes=[1,-1,4]", "a positive number"),
        ("input_shapes=[[1,5,4],[1]]", r"for 1 input\(s\)"),
        ("input_shapes=1x5x4", "Give one shape for each input"),
        ("input_shapes=[100000,100000,4]", "more than 268,435,456 elements"),
        ("batch_size=0", "Give 1 or more"),
    ],
)
def test_bad_shapes_are_named(run, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        run(*flattening(tmp_path, (1, 5, 4)), f"model.{override}")


def test_a_scalar_size_is_folded(run, tmp_path):
    net = Net()
    x, sizes = net.input(1, 2, 4, signature=(-1, 2, 4)), Tensor("s", DType.int32, (3,))
    net.add("SHAPE", [x], sizes, "ShapeOptions", outType=DType.int32)
    inputs, batch = [sizes, *map(net.ints, ([0], [1], [1]))], Tensor("b", DType.int32, ())
    net.add("STRIDED_SLICE", inputs, batch, "StridedSliceOptions", shrinkAxisMask=1)
    wanted = Tensor("w", DType.int32, (2,))
    net.add("PACK", [batch, net.ints(8)], wanted, "PackOptions", valuesCount=2)
    y = net.add("RESHAPE", [x, wanted], dynamic("y", -1, 8))
    assert codes(run(*net.save(tmp_path, y), "experiment=npu").model) == ["RESHAPE"]
