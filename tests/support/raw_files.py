"""Model files edited through the generated object API, as other tools write and damage them."""

import flatbuffers
import numpy as np

from pipeline.formats.flatbuffer.schema import IDENTIFIERS, schema_of
from pipeline.formats.flatbuffer.writer import serialize
from pipeline.graph import DType, Format, Model, Operator, Options, Signature, Tensor
from tests.support.nets import Net


def unpacked(model):
    root = schema_of(model.format).get("Model", "T")
    return root.InitFromPackedBuf(bytearray(serialize(model)), 0)


def packed(raw, file_format=Format.tflite):
    builder = flatbuffers.Builder()
    builder.Finish(raw.Pack(builder), IDENTIFIERS[file_format])
    return bytes(builder.Output())


def branching(file_format=Format.tflite):
    """CONV_2D, PAD, MAX_POOL_2D and an IF of two branches, under a signature."""
    net = Net()
    x = net.conv(net.input(1, 4, 4, 2, name="image"), 3, 3, name="conv")
    x = net.add("PAD", [x, net.ints([[0, 0], [1, 1], [1, 1], [0, 0]])], (1, 6, 6, 3), name="pad")
    x, flag = net.pool(x, name="pool"), net.input(1, name="flag", dtype=DType.bool)
    y = Tensor("chosen", DType.float32, x.shape)
    options = Options("IfOptions", {"thenSubgraphIndex": 1, "elseSubgraphIndex": 2})
    net.operators.append(Operator("IF", (flag, x), (y,), options))
    graphs = [net.graph(y, name="main")]
    for code in ("ABS", "TANH"):
        branch = Net()
        graphs.append(branch.graph(branch.map(code, branch.input(*x.shape))))
    signature = Signature("serve", 0, {"flag": 1, "image": 0}, {"chosen": 0})
    return Model(tuple(graphs), file_format, (signature,))


def facts(value):
    """A model, or any part of one, as plain values that compare by content."""
    if isinstance(value, np.ndarray | list | tuple):
        return [facts(item) for item in value] if np.iterable(value) else value.item()
    if isinstance(value, dict):
        return {key: facts(item) for key, item in value.items()}
    if hasattr(value, "__dataclass_fields__"):
        return {name: facts(getattr(value, name)) for name in value.__dataclass_fields__}
    return facts(vars(value)) if hasattr(value, "Pack") else value
