from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import UserError
from pipeline.formats.flatbuffer import limits
from pipeline.formats.flatbuffer.reader import parse_model, read_model
from pipeline.formats.flatbuffer.writer import serialize, write_model
from pipeline.graph import Format
from pipeline.rewrite.normalize import normalize
from tests.support.nets import Net
from tests.support.raw_files import branching, facts, packed, unpacked
from tests.support.sparse import sparse

# In the main graph of `branching`.
IMAGE, FLAG, WEIGHTS, BIAS, CONV, PADDINGS, PAD, POOL, CHOSEN = range(9)


def edit(path, **fields):
    """Sets fields of the object at a dotted path."""

    def change(raw):
        for step in filter(None, path.split(".")):
            raw = raw[int(step)] if step.isdigit() else getattr(raw, step)
        for name, value in fields.items():
            assert hasattr(raw, name)
            setattr(raw, name, value)

    return change


def op(index, **fields):
    return edit(f"subgraphs.0.operators.{index}", **fields)


def options(index, **fields):
    return edit(f"subgraphs.0.operators.{index}.builtinOptions", **fields)


def tensor(index, **fields):
    return edit(f"subgraphs.0.tensors.{index}", **fields)


def quantized(index, **fields):
    shape = {"shape": [3, 3, 3, 8]} if index == WEIGHTS else {}
    params = fb.QuantizationParametersT(**fields)
    return tensor(index, type=fb.TensorType.INT8, quantization=params, **shape)


def recursive(raw):
    raw.subgraphs[1] = raw.subgraphs[0] = unpacked(branching()).subgraphs[0]
    edit("subgraphs.0.operators.3", inputs=[FLAG, POOL, FLAG])(raw)
    options(3, elseSubgraphIndex=1)(raw)


FAULTS = {
    "tensor 99 is out of range": op(0, inputs=[99, WEIGHTS, BIAS]),
    "tensor -2 is out of range": edit("subgraphs.0", outputs=[-2]),
    "buffer 99 is out of range": tensor(WEIGHTS, buffer=99),
    "operator code 99 is out of range": op(0, opcodeIndex=99),
    "subgraph 9 is out of range": options(3, thenSubgraphIndex=9),
    "code 9999 is not": edit("operatorCodes.0", deprecatedBuiltinCode=127, builtinCode=9999),
    "has the type 99": tensor(CONV, type=99),
    "has no graph": edit("", subgraphs=[]),
    "signature 'serve' names outputs": edit("signatureDefs.0.outputs.0", tensorIndex=CONV),
    "the graph has a cycle": op(0, inputs=[POOL, WEIGHTS, BIAS]),
    "calls the main graph": options(3, thenSubgraphIndex=0),
    "call one another in a cycle": recursive,
    "passes 2 tensors": op(3, inputs=[FLAG, POOL, POOL]),
    "'conv' has two producers": op(1, outputs=[CONV]),
    "no data and no producer": tensor(WEIGHTS, buffer=0),
    "wrong number of inputs, 1": op(0, inputs=[IMAGE]),
    "wrong number of inputs, 2": op(0, inputs=[IMAGE, -1, BIAS]),
    "wrong number of outputs": op(0, outputs=[]),
    "no options where it needs Conv2D": op(0, builtinOptions=None, builtinOptionsType=0),
    "AddOptions where it needs Pool2D": op(
        2, builtinOptions=fb.AddOptionsT(), builtinOptionsType=fb.BuiltinOptions.AddOptions
    ),
    "turns float32 into int32": tensor(PAD, type=fb.TensorType.INT32),
    "strideW = 0": options(0, strideW=0),
    "filterHeight = -1": options(2, filterHeight=-1),
    "fusedActivationFunction = 9": options(0, fusedActivationFunction=9),
    "has the shape .1, -4": tensor(CONV, shape=[1, -4, 4, 3]),
    "but the signature": tensor(IMAGE, shapeSignature=[-1]),
    "the rank of tensor 'conv' is 70": tensor(CONV, shape=[1] * 70),
    "the size of Tensor.'image'": tensor(IMAGE, shape=[1, 2**20, 2**20, 2]),
    "takes 288 bytes, but its buffer has 216": tensor(WEIGHTS, shape=[4, 3, 3, 2]),
    "has weights of shape .54.": tensor(WEIGHTS, shape=[54]),
    "but 3 biases": tensor(WEIGHTS, shape=[2, 3, 3, 3]),
    "PAD 'pad' asks for": edit("buffers.3", data=np.full(8, 999, "<i4").view("u1")),
    "truncated or corrupt": edit("buffers.1", data=None, offset=10**6, size=216),
    "does not hold 3 strings": tensor(BIAS, type=fb.TensorType.STRING),
    "lies in another file": tensor(WEIGHTS, externalBuffer=1),
    "2 scales along axis 0": quantized(WEIGHTS, scale=[1, 1]),
    "3 scales along axis 7": quantized(WEIGHTS, scale=[1, 1, 1], quantizedDimension=7),
    "but 2 zero points": quantized(WEIGHTS, scale=[1, 1, 1], zeroPoint=[0, 0]),
    "the scale nan": quantized(WEIGHTS, scale=[np.nan]),
    "the scale 0.0": quantized(CONV, scale=[0]),
    "the zero point 300": quantized(CONV, scale=[1], zeroPoint=[300]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_is_named(message):
    raw = unpacked(branching())
    FAULTS[message](raw)
    with pytest.raises(UserError, match=message):
        parse_model(packed(raw))


def test_a_negative_radius_would_abort_litert():
    net = Net()
    x, kind = net.input(1, 2, 2, 4), "LocalResponseNormalizationOptions"
    with pytest.raises(UserError, match="radius = -1"):
        net.model(net.add("LOCAL_RESPONSE_NORMALIZATION", [x], x.shape, kind, radius=-1))


@pytest.mark.parametrize(
    "damage",
    [
        edit("", traversalOrder=[0, 0]),
        edit("dimMetadata.0", denseSize=2**30),
        edit("dimMetadata.1.arraySegments", values=[0, 3, 2, 3]),
        edit("dimMetadata.1.arrayIndices", values=[0, 1, 3]),
        edit("dimMetadata.1", format=0, denseSize=3),
    ],
)
def test_damaged_sparse_layouts(damage):
    net, weights = Net(), sparse(np.eye(3, dtype=np.float32))
    damage(weights.extra["sparsity"])
    with pytest.raises(UserError, match="sparse tensor 'sparse' has"):
        net.model(net.dense(net.input(1, 3), 3, weights=weights))


@pytest.mark.parametrize(
    "limit",
    ["MAX_OPERATORS", "MAX_TENSORS", "MAX_GRAPHS", "MAX_ACTIVATION_BYTES", "MAX_FILE_BYTES"],
)
def test_limits(limit, monkeypatch, tmp_path):
    write_model(branching(), tmp_path / "net")
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(UserError, match="the limit is 2"):
        read_model(tmp_path / "net")


@pytest.mark.parametrize("own", [True, False])
def test_a_cut_file_is_refused_unless_only_padding_is_lost(own):
    content = serialize(branching()) if own else packed(unpacked(branching()))
    whole = facts(parse_model(content))
    for size in [*range(0, len(content), 7), *range(len(content) - 64, len(content))]:
        with suppress(UserError):
            assert facts(parse_model(content[:size])) == whole
            assert not any(content[size:])


def test_damaged_attachments(tmp_path):
    files, path = (("labels.txt", b"cat dog"),), tmp_path / "net"
    write_model(
        replace(branching(), metadata=(("TFLITE_METADATA", b"1"),), attachments=files), path
    )
    for content in (path.read_bytes()[:-30], path.read_bytes().replace(b"dog", b"dig")):
        with pytest.raises(UserError, match="files appended"):
            parse_model(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "0 bytes"),
        (b"version https://git-lfs.github", "LFS"),
        (b"\x08\x07onnx..", "not a Circle"),
    ],
)
def test_files_that_are_no_model(content, message, tmp_path):
    (tmp_path / "net.tflite").write_bytes(content)
    with pytest.raises(UserError, match=f"net.tflite: .*{message}"):
        read_model(tmp_path / "net.tflite")


FILES = [serialize(branching(file_format)) for file_format in Format]


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.sampled_from(FILES), st.randoms(use_true_random=True))
def test_a_changed_file_is_refused_or_whole(content, random):
    changed = bytearray(content)
    for _ in range(random.randint(1, 3)):
        changed[random.randrange(len(changed))] = random.choice([0, 1, 255, random.randrange(256)])
    try:
        written = serialize(normalize(parse_model(bytes(changed))))
    except UserError:
        return
    assert serialize(parse_model(written)) == written
