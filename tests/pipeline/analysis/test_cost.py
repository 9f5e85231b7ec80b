"""The work and the memory of small models, counted on paper."""

from pipeline.analysis.cost import cost_of
from pipeline.formats.flatbuffer.reader import parse_model
from pipeline.formats.flatbuffer.writer import serialize
from pipeline.graph import DType, Model, Signature
from pipeline.targets.litert import LiteRT
from tests.support.in_memory import quantized, samples_of
from tests.support.nets import Net


def test_multiply_accumulates():
    n = Net()
    x = n.depthwise(n.conv(n.input(1, 8, 8, 3), 4, 3, stride=2))
    x = n.dense(n.reshape(n.deconv(x, 2), [1, 128]), 10)
    conv, depthwise, deconv, dense = 16 * 4 * 27, 16 * 4 * 9, 16 * 4 * 2 * 9, 128 * 10
    assert cost_of(n.model(x)).macs == conv + depthwise + deconv + dense


def test_two_signatures_count_their_shared_weights_once():
    weights, graphs, arrays = Net().normal(64, 64), [], {}
    for rows in 1, 8:
        n = Net(rows)
        graphs.append(
            n.graph(n.dense(n.input(rows, 64, name=f"x{rows}"), 64, weights=weights, bias=None))
        )
        arrays |= n.samples(4)
    signatures = tuple(Signature(f"s{i}", i, {"x": 0}, {"y": 0}) for i in range(2))
    model = parse_model(serialize(Model(tuple(graphs), signatures=signatures)))
    result = quantized(model, samples_of(arrays), LiteRT())
    assert cost_of(model).weight_bytes == 4 * 64 * 64
    assert cost_of(result).weight_bytes == 64 * 64 < len(serialize(result)) < 2 * 64 * 64


def test_4_bit_weights_take_half_a_byte():
    n = Net()
    model = n.model(n.dense(n.input(1, 16), 8))
    result = quantized(model, samples_of(n.samples()), LiteRT(), weight_bits=4)
    assert cost_of(result).weight_bytes == 16 * 8 // 2 + 8 * 4


def test_the_peak_of_a_chain_is_its_largest_input_and_output_together():
    n = Net()
    x = n.dense(n.dense(n.dense(n.input(1, 10), 100), 20), 5)
    assert cost_of(n.model(x)).activation_bytes == 4 * (100 + 20)


def test_a_skip_connection_and_an_early_output_stay_alive():
    n = Net()
    x = n.input(1, 10)
    early = n.dense(x, 3)
    last = n.map("ADD", n.dense(n.dense(n.dense(x, 100), 20), 10), x)
    assert cost_of(n.model(last, early)).activation_bytes == 4 * (10 + 3 + 100 + 20)


def test_wide_shares_and_conversions():
    n, target = Net(), LiteRT()
    model = n.model(n.dense(n.dense(n.input(1, 12), 6), 4, name="wide"))
    layers = {"wide": target.mode(DType.int16)}
    cost = cost_of(quantized(model, samples_of(n.samples()), target, layers))
    assert (cost.wide_mac_share, cost.wide_activation_share) == (24 / (72 + 24), 4 / (6 + 4))
    assert cost.conversions == 4  # From int8 to int16 the way is through float.
