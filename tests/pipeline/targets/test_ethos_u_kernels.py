"""Every row of the Ethos-U tables, and every rewrite, through Vela and the reference kernels."""

import numpy as np
import pytest

from pipeline.graph import DType
from pipeline.targets.ethos_u import EthosU
from pipeline.targets.ethos_u.split_weights import SPLIT
from pipeline.targets.litert.kernels import INT16
from tests.support.embedded import FORMS, case, needs_vela, result_of, sqnr_db
from tests.support.in_memory import samples_of
from tests.support.kernel_cases import CaseNet

pytestmark = needs_vela
U55, U85 = (EthosU(name, allow_cpu=True) for name in ("ethos-u55-128", "ethos-u85-256"))
# What the NPU does not run: whole operators, and single forms.
CPU = {
    *("ARG_MIN", "BATCH_TO_SPACE_ND", "BROADCAST_TO", "DYNAMIC_UPDATE_SLICE"),
    *("FILL", "L2_NORMALIZATION", "LOG_SOFTMAX", "SPACE_TO_BATCH_ND", "SQRT"),
    *(
        "STRIDED_SLICE",
        "RANK",
        "SHAPE",
        "TOPK_V2",
        ("GATHER", "plain"),
        ("GATHER_ND", "plain"),
        ("PADV2", "computed"),
    ),
    *(("RESIZE_BILINEAR", "smaller"), ("RESIZE_BILINEAR", "uneven")),
}
U55_CPU = {
    *("EMBEDDING_LOOKUP", "GATHER", "GATHER_ND", "REVERSE_V2", "SELECT", "SELECT_V2"),
    *(("RESIZE_NEAREST_NEIGHBOR", "smaller"), ("RESIZE_NEAREST_NEIGHBOR", "uneven")),
}
ON_NPU = [
    pytest.param(target, key, id="-".join([target.accelerator, *key]))
    for target, left in ((U55, CPU | U55_CPU), (U85, CPU))
    for key in FORMS
    if left.isdisjoint([key, key[0]])
]


@pytest.mark.parametrize(("target", "key"), ON_NPU)
def test_a_form_runs_on_the_npu_in_each_width_that_it_has(target, key):
    model, samples = case(key)
    wide = INT16 in target.kernels.get(key[0], [INT16])
    for dtype in (DType.int8, DType.int16)[: 1 + wide]:
        result = result_of(model, samples, target, dtype)
        assert not target.runtime.on_cpu(result)
        assert sqnr_db(model, target.runtime.load(result), samples) > 24 or key[0] == "ARG_MAX"


@pytest.mark.parametrize(
    "key", [k for k in FORMS if "CONV" in k[0] or "FULLY" in k[0]], ids="-".join
)
def test_split_weights_have_twice_the_bits(key):
    model, samples = case(key)

    def layers(model):
        return {op.layer: SPLIT for op in model.operators}

    result = result_of(model, samples, U55, DType.int16, layers)
    assert {op.weights.dtype for op in result.operators if op.layout} == {DType.int8}
    assert not U55.runtime.on_cpu(result)
    assert sqnr_db(model, U55.runtime.load(result), samples) > 62


def test_a_softmax_over_the_tokens_of_an_image_has_16_bits():
    n = CaseNet()
    model = n.model(n.softmax(n.drawn(lambda x: 3 * x, 4, 197)))
    samples = samples_of(n.samples())
    result = result_of(model, samples, U85, DType.int16)
    assert [op.outputs[0].dtype for op in result.operators] == [DType.int16]
    assert sqnr_db(model, U85.runtime.load(result), samples) > 40


def test_channels_are_padded_by_a_convolution_only_where_that_is_faster():
    def padded(channels, added):
        n = CaseNet()
        x = n.conv(n.input(1, 16, 16, 8), channels)
        edges = n.ints(np.array([[0, 0]] * 3 + [[0, added]]))
        model = n.model(n.conv(n.add("PAD", [x, edges], (1, 16, 16, channels + added)), 8))
        return result_of(model, samples_of(n.samples()), U55, DType.int8).operators[1].code

    assert [padded(24, 4), padded(512, 32)] == ["CONV_2D", "PAD"]
