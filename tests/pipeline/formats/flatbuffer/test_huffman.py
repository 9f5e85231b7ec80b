import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import UserError
from pipeline.formats.flatbuffer.huffman import compressible, decode, encode, with_streams
from pipeline.formats.flatbuffer.reader import parse_model, read_model
from pipeline.formats.flatbuffer.writer import serialize
from pipeline.graph import DType, Format, Graph, Grid, Model, Tensor
from tests.support.nets import Net, classifier
from tests.support.raw_files import facts


def as_array(content):
    return np.frombuffer(content, np.uint8)


def weights(dtype, std, count=4001):
    data = np.clip(Net().normal(count, std=std).round(), *dtype.limits).astype(dtype.numpy)
    tensor = Tensor("weights", dtype, data.shape, data, Grid.of(dtype, 0.1))
    return Model((Graph((), (tensor,), ()),), Format.circle)


@settings(derandomize=True, database=None, deadline=None)
@given(st.binary(min_size=1), st.sampled_from([1, 2, 4]))
def test_any_bytes_come_back(content, planes):
    plain = content * planes
    assert bytes(decode(as_array(encode(as_array(plain), planes)))) == plain


def test_the_documented_example():
    plain = bytes([5, 5, 7, 5, 9, 5])
    header = struct.pack("<BBQI", 1, 1, 6, zlib.crc32(plain))
    stream = header + struct.pack("<BQ2H", 2, 8, 1, 2) + bytes([5, 7, 9, 0b0_0_10_0_11_0])
    assert encode(as_array(plain)) == stream and bytes(decode(as_array(stream))) == plain


def test_the_most_skewed_counts_stay_decodable():
    counts = [1, 1]
    while len(counts) < 34:
        counts.append(counts[-1] + counts[-2])
    plain = np.repeat(np.arange(34, dtype=np.uint8), counts)
    assert np.array_equal(decode(as_array(encode(plain))), plain)


@pytest.mark.parametrize(("dtype", "std"), [(DType.int4, 1), (DType.int8, 20), (DType.int16, 300)])
def test_weights_come_back_and_approach_their_entropy(dtype, std):
    model = weights(dtype, std, 100_001)
    coded = serialize(with_streams(model, compressible(model)))
    assert serialize(parse_model(coded)) == serialize(model)
    counts = np.unique(model.tensors[0].data, return_counts=True)[1]
    assert len(coded) < 1.04 * -(counts * np.log2(counts / counts.sum())).sum() / 8


def test_the_file_never_grows():
    for count in range(20, 600, 7):
        model = weights(DType.int8, 10, count)
        assert len(serialize(with_streams(model, compressible(model)))) <= len(serialize(model))


def test_damaged_streams_are_refused():
    model = weights(DType.int8, 2, count=200)
    ((tensor, stream),) = compressible(model).items()
    flipped = (stream ^ (np.arange(len(stream)) == at) * np.uint8(128) for at in range(len(stream)))
    for damaged in (*flipped, stream[:-1], stream[:9], np.append(stream, stream[:1])):
        with pytest.raises(UserError, match="Huffman stream of tensor 'weights'"):
            parse_model(serialize(with_streams(model, {tensor: damaged})))


def test_a_run_writes_the_coded_model_beside_the_plain_one(run, tmp_path):
    net = Net()
    inputs = net.save(tmp_path, net.dense(net.input(1, 256), 64), file_format=Format.circle)
    outcome = run(*inputs, "experiment=fast", "dump.enable_huffman_code=true")
    record = outcome.result["huffman"]
    path = outcome.directory / record["file"]
    assert list(outcome.directory.glob("model.*")) == [outcome.path]
    assert record["bytes"] == path.stat().st_size < outcome.path.stat().st_size
    assert record["coded_tensor_bytes"] < record["plain_tensor_bytes"] == 256 * 64
    assert facts(read_model(path)) == facts(outcome.model)


def test_a_litert_target_is_refused(run, tmp_path):
    with pytest.raises(UserError, match="needs a Circle file"):
        run(*classifier(tmp_path), "experiment=fast", "dump.enable_huffman_code=true")
