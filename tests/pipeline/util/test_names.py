import pytest

from pipeline.graph import DType, Operator, Tensor
from pipeline.report.summary import named
from pipeline.util.names import short_name

BLOCK = (
    "litert_torch._convert.to_channel_last_io.ChannelLastIOWrapper/torch.nn.modules.container."
    "Sequential_blocks/timm.models._efficientnet_blocks.InvertedResidual_0"
)
KERAS = "model/conv2d_5/BiasAdd;model/conv2d_5/Conv2D;model/conv2d_5/BiasAdd/ReadVariableOp1"


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("model/dense/MatMul;model/dense/BiasAdd", "model/dense/MatMul;model/dense/BiasAdd"),
        (KERAS, "model/conv2d_5/BiasAdd…"),
        (f"{BLOCK}/torch.nn.modules.conv.Conv2d_conv_dw;", "…blocks.0.conv_dw"),
        (f"{BLOCK}/timm.layers.norm.LayerNorm_norm1;5", "…blocks.0.norm1;5"),
        (f"{BLOCK}/timm.layers.BatchNormAct2d_bn2;;{BLOCK};", "…blocks.0.bn2"),
        ("a" * 100 + "/end", "…" + "a" * 43 + "/end"),
    ],
)
def test_a_long_name_keeps_what_tells_it_apart(name, short):
    assert short_name(name) == short


def test_messages_are_short_and_records_are_whole():
    x = Tensor(KERAS, DType.float32, (1,))
    op = Operator("RELU", (x,), (x,))
    assert f"{op}" == named([repr(op)]) == "RELU 'model/conv2d_5/BiasAdd…'"
    assert KERAS in repr(op)
