"""Every row of the TFLM table, and every rewrite, on the real interpreter."""

import numpy as np
import pytest

from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.graph import DType, Granularity
from pipeline.targets.litert.kernels import INT8, INT8_W4, INT16
from pipeline.targets.tflm import Tflm
from pipeline.targets.tflm.arena import estimated_bytes
from pipeline.targets.tflm.runtime import ReferenceSession, stripped
from tests.support.embedded import FORMS, case, needs_tflm, result_of, sqnr_db
from tests.support.in_memory import samples_of
from tests.support.kernel_cases import CaseNet

pytestmark = needs_tflm
TARGET = Tflm()
# Near ties, 8 bits choose another index.
INDICES = "ARG_MAX", "ARG_MIN"
# Against the float model. These kernels interpolate in a table.
WIDE_DB = {"RSQRT": 40, "SOFTMAX": 50}


def test_every_row_has_a_case():
    assert TARGET.kernels.keys() <= {code for code, _ in FORMS}


@pytest.mark.parametrize("key", [key for key in FORMS if key[0] != "TOPK_V2"], ids="-".join)
def test_a_form_is_computed_rightly_in_each_type(key):
    (model, samples), row = case(key), TARGET.kernels.get(key[0], {})
    runs = [(DType.float32, {}), (DType.int8, {}), (DType.int16, {})]
    if INT8_W4 in row:
        runs += [
            (DType.int8, {"weight_bits": 4, "granularity": x})
            for x in Granularity.__members__.values()
            if not x.block
        ]
    for dtype, keys in runs:
        result = result_of(model, samples, TARGET, dtype, **keys)
        reached = sqnr_db(model, TARGET.runtime.load(stripped(result)), samples)
        simulated = sqnr_db(model, Session.simulating(result), samples)
        if dtype is DType.float32:
            assert reached > 70
        elif dtype is DType.int16:
            assert reached > min(simulated - 4, WIDE_DB.get(key[0], 65))
        else:
            assert reached > simulated - 4
        assert simulated > (12 if keys else 24) or key[0] in INDICES
        # Only an operator without a row leaves a float in a result with integer ends.
        kernel = row.get({DType.int8: INT8, DType.int16: INT16}.get(dtype))
        if kernel and not (kernel.narrow_table and dtype is DType.int16):
            assert not any(tensor.is_float for tensor in result.tensors)
        if dtype is DType.int8 and not keys and next(k for k in FORMS if k[0] == key[0]) == key:
            assert sqnr_db(model, ReferenceSession(result), samples) > simulated - 4
            assert TARGET.runtime.footprint(result)["arena_bytes"] <= estimated_bytes(result)


def test_an_operator_that_tflm_lacks_is_refused_before_calibration():
    with pytest.raises(UserError, match="TFLM has no kernel of any type for TOPK_V2"):
        result_of(*case(("TOPK_V2", "plain")), TARGET, DType.int8)


@pytest.mark.parametrize(("granularity", "dtype"), [("layer", "int4"), ("channel", "int8")])
def test_dense_layers_have_4_bits_only_with_one_scale(granularity, dtype):
    keys = {"weight_bits": 4, "granularity": Granularity[granularity]}
    [op] = result_of(*case(("FULLY_CONNECTED", "plain")), TARGET, DType.int8, **keys).operators
    assert op.weights.dtype is DType[dtype]


@pytest.mark.parametrize("code", ["GELU", "HARD_SWISH", "SQUARED_DIFFERENCE"])
@pytest.mark.parametrize("gain", [1e-3, 1, 30, 1e3])
def test_a_spelled_out_operator_is_right_at_any_scale(code, gain):
    n = CaseNet()
    inputs = [n.input(256) for _ in range(2 if code == "SQUARED_DIFFERENCE" else 1)]
    model = n.model(n.map(code, *inputs))
    samples = samples_of({k: x * np.float32(gain) for k, x in n.samples().items()})
    for dtype, least in ((DType.int8, 32), (DType.int16, 60)):
        result = result_of(model, samples, TARGET, dtype)
        assert sqnr_db(model, TARGET.runtime.load(result), samples) > least


@pytest.mark.parametrize(("code", "dtype"), [("TANH", "int8"), ("TANH", "int16"), ("EXP", "int8")])
def test_uint8_ends_meet_a_layer_of_any_type(code, dtype):
    model, samples = case((code, "plain"))
    ends = dict.fromkeys(("input_type", "output_type"), DType.uint8)
    result = result_of(model, samples, TARGET, DType[dtype], **ends)
    assert sqnr_db(model, TARGET.runtime.load(result), samples) > 24
