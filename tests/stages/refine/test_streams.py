"""Transformers in integers only: scaled norms, the wide stream and smoothing."""

import numpy as np
import pytest

from pipeline.engine.session import Session
from pipeline.graph import DType
from stages.refine.norms import norms_of, scaled
from tests.support.nets import Net, codes

WIDTH = 256


def normalized(n, x, square="MUL", root="RSQRT", keep=True):
    mean = n.reduce("MEAN", x, [2], keep=True)
    c = n.map("SUB", x, mean)
    operands = {"MUL": (c, c), "SQUARE": (c,), "SQUARED_DIFFERENCE": (x, mean), "POW": (c, 2.0)}
    variance = n.reduce("MEAN", n.map(square, *operands[square]), [2], keep=keep)
    r = n.map(root, n.map("ADD", variance, 1e-5))
    r = r if keep else n.reshape(r, mean.shape)
    return n.map("MUL" if root == "RSQRT" else "DIV", c, r)


@pytest.mark.parametrize(
    "form", [("MUL",), ("SQUARE", "SQRT"), ("SQUARED_DIFFERENCE", "RSQRT", False), ("POW",)]
)
def test_a_scaled_norm_is_the_same_function(form):
    n = Net()
    model = n.model(normalized(n, n.input(1, 4, 16), *form))
    [norm] = norms_of(model.main)
    operators, _ = scaled(norm, {norm.square.outputs[0]: (0, 1e6), norm.root.outputs[0]: (0, 9)})
    changed = model.replacing({**dict.fromkeys(norm.chain, ()), norm.root: operators})
    x = n.normal(1, 4, 16) * np.float32([[300], [1], [1e-3], [0]])
    np.testing.assert_allclose(*(Session(m).run([x])[0] for m in (changed, model)), atol=1e-5)


def encoder(folder):
    """Its first token sets off a neuron that makes one channel of the stream huge."""
    n = Net()
    x = normalized(n, n.input(1, 8, WIDTH))
    up, down = n.normal(64, WIDTH, std=WIDTH**-0.5), n.normal(WIDTH, 64, std=0.12)
    up[0], down[:, 0] = 3 * (np.arange(WIDTH) == 0), 20 * (np.arange(WIDTH) == 5)
    hidden = n.dense(x, 64, weights=up, bias=-15.0 * (np.arange(64) == 0))
    y = n.dense(n.add("GELU", [hidden], hidden.shape), WIDTH, weights=down)
    samples = n.normal(40, 1, 8, WIDTH)
    samples[:, :, 0, 0] = 30
    return n.save(folder, n.dense(normalized(n, n.map("ADD", x, y)), 16), x0=samples)


def test_huge_channels_need_no_float_and_no_wide_products(run, tmp_path):
    files = *encoder(tmp_path), "experiment=npu", "solver=none", "dump.min_sqnr_db=null"
    files += ("quantize.input_type=int16",)
    outcome = run(*files)
    assert not any(tensor.is_float for tensor in outcome.model.tensors)
    assert outcome.sqnr > 25 and outcome.result["cost"]["wide_mac_share"] == 0
    assert codes(outcome.model).count("REDUCE_MAX") == 1, "only the second norm needs scaling"
    wide = run(*files, "refine=none", "quantize.output_model_dtype=int16", "solver.levels=[16]")
    assert wide.sqnr < 20


def test_the_layer_config_repeats_the_result(run, tmp_path):
    ends = "quantize.input_type=int16", "quantize.output_type=int16"
    files = *encoder(tmp_path), "experiment=npu", *ends
    searched = run(*files, "solver.min_sqnr_db=30")
    config = searched.directory / "solver/FinalConfiguration.mpq.json"
    again = run(*files, "solver=none", f"quantize.quant_config={config}")
    assert again.path.read_bytes() == searched.path.read_bytes()


def test_8_bits_alone_get_no_wide_stream(run, tmp_path):
    outcome = run(
        *encoder(tmp_path),
        "experiment=npu",
        "solver=none",
        "solver.levels=[8]",
        "dump.min_sqnr_db=null",
    )
    assert {t.dtype for t in outcome.model.activations} == {DType.uint8}
