import io
import mmap
import struct
import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pipeline.errors import UserError
from pipeline.formats.flatbuffer import writer
from pipeline.formats.flatbuffer.reader import parse_model, read_model
from pipeline.formats.flatbuffer.schema import schema_of
from pipeline.formats.flatbuffer.sparsity import densify
from pipeline.formats.flatbuffer.writer import file_size, serialize, write_model
from pipeline.graph import DType, Format, Graph, Grid, Model, Operator, Tensor, constant
from tests.support.in_memory import deployed
from tests.support.nets import Net, codes
from tests.support.raw_files import branching, facts, packed, unpacked
from tests.support.shared import SHARED, needs_shared
from tests.support.sparse import sparse

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
formats = pytest.mark.parametrize("file_format", Format)


def again(model, **changes):
    return parse_model(serialize(replace(model, **changes)))


def holding(*constants, file_format=Format.tflite):
    return Model((Graph((), constants, ()),), file_format)


@st.composite
def constants(draw):
    dtype = draw(st.sampled_from([d for d in DType if d is not DType.other]))
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3))
    integer = dtype.numpy.kind in "iu"
    elements = st.integers(*dtype.limits) if integer else st.integers(-9, 9)
    data = draw(arrays.arrays(object, shape, elements=elements)).astype(dtype.numpy)
    grid = None
    if integer and shape and shape[-1] and draw(st.booleans()):
        grid = Grid.of(dtype, 0.5 + np.arange(shape[-1]), draw(st.integers(0, 7)), len(shape) - 1)
    return Tensor(draw(st.text(max_size=6)), dtype, shape, data, grid)


@seeded
@given(st.lists(constants(), min_size=1, max_size=4), st.sampled_from(Format))
def test_constants_survive(tensors, file_format):
    model = holding(*tensors, file_format=file_format)
    assert facts(again(model)) == facts(model)


@seeded
@given(
    st.lists(st.tuples(st.sampled_from(["ADD", "MUL", "MAXIMUM"]), st.integers(0, 99))), st.data()
)
def test_random_graphs_in_any_order_compute_the_same(steps, data):
    net = Net()
    values = [net.input(2, 3), net.input(3)]
    for code, choice in steps:
        values.append(net.map(code, values[-1], values[choice % len(values)]))
    model = Model((net.graph(net.map("TANH", values[-1]), net.map("ABS", values[0])),))
    order = data.draw(st.permutations(model.operators))
    shuffled = again(model, graphs=(model.main.with_operators(order),))
    inputs = [net.normal(*tensor.shape) for tensor in net.inputs]
    np.testing.assert_equal(deployed(shuffled).run(inputs), deployed(model).run(inputs))


@seeded
@given(arrays.arrays("i1", (4, 3, 4), elements=st.integers(0, 2)), st.booleans())
def test_sparse_constants_survive(values, blocks):
    (found,) = again(holding(sparse(values, (2, 2) if blocks else None))).tensors
    np.testing.assert_array_equal(densify(found), values)


def test_a_model_survives_both_formats_and_passes_the_verifier(tmp_path):
    extras = {"metadata": (("note", b"odd"), ("empty", b"")), "description": "café"}
    model = again(branching(), **extras)
    assert model.metadata == extras["metadata"] and model.signatures == branching().signatures
    back = again(again(model, format=Format.circle), format=Format.tflite)
    assert facts(back) == facts(model)
    files = (("labels.txt", b"cat\ndog"), ("übrig/vocabulary", b""))
    path, model = tmp_path / "net.tflite", replace(model, attachments=files)
    write_model(model, path)
    assert facts(read_model(path)) == facts(model) and path.stat().st_size == file_size(model)
    assert zipfile.ZipFile(path).read("labels.txt") == b"cat\ndog"
    assert sorted(Interpreter(str(path)).get_signature_list()["serve"]["inputs"]) == [
        "flag",
        "image",
    ]


@formats
def test_rare_fields_survive(file_format):
    x = Tensor("x", DType.float32, (1, 2), shape_signature=(-1, 2), extra={"hasRank": True})
    state = Tensor("state", DType.float32, (2,), extra={"isVariable": True})
    text = np.frombuffer(struct.pack("<3i", 1, 12, 14) + b"hi", np.uint8)
    words = Tensor("words", DType.other, (1,), text, extra={"type": "STRING"})
    extra = {
        "customOptions": np.arange(5, dtype=np.uint8),
        "mutatingVariableInputs": np.array([False, True]),
        "intermediates": [Tensor("inner", DType.int16, (1,), grid=Grid.of(DType.int16, 0.25))],
    }
    y = Tensor("y", DType.float32, (1,), recorded=(np.float32([-1]), np.float32([2])))
    inputs = x, state, None, words, constant("none", np.empty((0, 2)))
    op = Operator("CUSTOM", inputs, (y,), None, "y", 3, "Mine", extra)
    model = Model((Graph((x,), (y, x, y), (op,)),), file_format)
    assert facts(again(model)) == facts(model)


def test_options_that_the_schemas_spell_differently():
    net = Net()
    x = net.input(1, 2, 2)
    y = net.add("BATCH_MATMUL", [x, x], x.shape, "BatchMatMulOptions", adjY=True)
    model = net.model(y, file_format=Format.circle)
    assert unpacked(model).subgraphs[0].operators[0].builtinOptions.adjointRhs
    assert again(model, format=Format.tflite).operators[0].option("adjY")


def test_metadata_that_numbers_operators_is_dropped():
    entries = ("OfflineMemoryAllocation", b"1234"), ("debug_metadata", b"1"), ("mine", b"2")
    raw = unpacked(replace(branching(), metadata=entries))
    raw.subgraphs[0].debugMetadataIndex = raw.subgraphs[0].operators[0].debugMetadataIndex = 0
    model = parse_model(packed(raw))
    assert model.metadata == entries[2:]
    assert unpacked(model).subgraphs[0].operators[0].debugMetadataIndex == -1


def test_old_circle_operator_codes():
    net = Net()
    x, ones = net.input(1, 2, 2, 1), net.const([1.0])
    y = net.add("INSTANCE_NORM", [x, ones, ones], x.shape, "InstanceNormOptions", epsilon=1e-3)
    model = net.model(net.map("TANH", y), file_format=Format.circle)
    raw = unpacked(model)
    for code in raw.operatorCodes:
        code.builtinCode = 0
    assert codes(parse_model(packed(raw, Format.circle))) == ["INSTANCE_NORM", "TANH"]
    with pytest.raises(UserError, match="cannot hold the operator INSTANCE_NORM"):
        again(model, format=Format.tflite)


def test_layer_names_are_unique():
    net = Net()
    x = net.input(2)
    for name in ("a", "a", "a#1", "b"):
        x = net.add("ABS", [x], (2,), name=name)
    assert [op.layer for op in net.model(x).operators] == ["a#2", "a#3", "a#1", "b"]


@formats
@pytest.mark.parametrize("inline", [True, False])
def test_buffers_are_aligned_shared_and_mapped(file_format, inline, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "INLINE_LIMIT", 2**30 if inline else 0)
    big = np.zeros(2**21, np.float32)
    other = np.concatenate([big[:5], [1], big[6:]], dtype=np.float32)
    values = [np.ones(3, np.int8), big, big.copy(), other, np.ones(1, np.int16)]
    model = holding(
        *(constant("", v, DType[v.dtype.name]) for v in values), file_format=file_format
    )
    path = tmp_path / "net"
    schema_of(file_format)
    tracemalloc.start()
    write_model(replace(model, attachments=(("labels", b"x"),)), path)
    found = read_model(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < big.nbytes / 2 and 2 < path.stat().st_size / big.nbytes < 2.01
    assert bool(unpacked(model).buffers[1].offset) is not inline
    for tensor, expected in zip(found.tensors, values, strict=True):
        np.testing.assert_array_equal(tensor.data, expected)
        assert tensor.data.ctypes.data % 16 == 0
        assert isinstance(tensor.data.base.base.obj, mmap.mmap)


def test_litert_runs_buffers_stored_by_offset(monkeypatch):
    inputs = [Net().normal(1, 4, 4, 2), np.array([True])]
    expected = deployed(branching()).run(inputs)
    monkeypatch.setattr(writer, "INLINE_LIMIT", 0)
    np.testing.assert_equal(deployed(again(branching())).run(inputs), expected)


def test_deflated_attachments_are_read():
    file = io.BytesIO(serialize(branching()))
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.txt", "cat\n" * 50)
    assert parse_model(file.getvalue()).attachments == (("labels.txt", b"cat\n" * 50),)


@needs_shared
@pytest.mark.parametrize("name", ["face_detection/model", "kws_ds_cnn/model_int8"])
def test_real_files_survive(name, tmp_path):
    model = read_model(SHARED / "corpus" / f"{name}.tflite")
    write_model(model, tmp_path / "copy")
    copy = read_model(tmp_path / "copy")
    assert (copy.metadata, copy.attachments) == (model.metadata, model.attachments)
    inputs = [Net().normal(*tensor.shape) for tensor in model.main.inputs]
    np.testing.assert_equal(deployed(copy).run(inputs), deployed(model).run(inputs))
