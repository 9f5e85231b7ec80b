"""Every file that ONE's tools wrote for the goldens equals ours, but for ONE's faults."""

import json
from contextlib import suppress
from functools import cache

import numpy as np
import pytest

from pipeline.compose.loader import compose_config
from pipeline.errors import UserError
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.run.runner import execute
from tests.support.nets import codes, tensor_named
from tests.support.shared import SHARED, needs_shared, tool

pytestmark = needs_shared
GOLDENS = SHARED / "goldens"
QUANTIZED = "minmax_uint8_channel"


def types(dtype, granularity="channel"):
    return f"quantize.output_model_dtype={dtype} quantize.granularity={granularity}"


# Each kind of file: what it is made from, and with which overrides beside experiment=one.
JOBS = {
    "recorded": ("model", "calibrate.rounded_weights=false dump.recorded=true"),
    "minmax_uint8_layer": ("recorded", types("uint8", "layer")),
    "minmax_uint8_channel": ("recorded", types("uint8")),
    "minmax_int16_channel": ("recorded", types("int16")),
    "mixed": ("recorded", types("uint8")),
    "io_float32": ("recorded", "quantize.input_type=float32 quantize.output_type=float32"),
    "io_int16": ("recorded", "quantize.input_type=int16 quantize.output_type=int16"),
    "maxpool": ("recorded", "quantize.TF_style_maxpool=true"),
    "forced": (QUANTIZED, "quantize=ForceQuantParam quantize.scales=[0.125]"),
    "copied": (QUANTIZED, "quantize=CopyQuantParam"),
    "fake": (QUANTIZED, "quantize=ConvertToFakeQuantizedModel"),
    "qdq_uint8_channel": ("model", f"quantize=QuantizeDequantizeWeights {types('uint8')}"),
    "weights_int4": ("model", f"quantize=QuantizeWeights {types('int4')}"),
    "weights_int8": ("model", f"quantize=QuantizeWeights {types('int8')}"),
    "weights_int16": ("model", f"quantize=QuantizeWeights {types('int16')}"),
    "requantized": ("model", "quantize=Requantize quantize.output_model_dtype=uint8"),
    "operators": ("model", "job=operators"),
}


def sparse_weights_are_decoded(make, name):
    """ONE reads the 12 stored values of a sparse 4x4 matrix as 16 dense ones, past the buffer."""
    dense = [[1, 0, 2, 3], [0, 4, 0, 0], [0, 0, 5, 0], [0, 0, 0, 6]]
    weights = tensor_named(make(), "weight")
    step = weights.grid.scale.max() if weights.grid else 0
    np.testing.assert_allclose(weights.values, dense, atol=0.51 * step)


def misread_sparse_weights_are_refused(make, name):
    """The input is ONE's own misreading of those weights: 16 values, still marked as sparse."""
    with pytest.raises(UserError, match="'weight'"):
        make()


def int4_weights_keep_their_values(make, name):
    """ONE trusts the stored scale of int4 weights: it erases it, or writes a truncated buffer."""
    weights = tensor_named(make(), "weight")
    original = tensor_named(read_model(golden(name, "model")), "weight")
    step = weights.grid.scale.max() if weights.grid else 0
    assert weights.grid or weights.is_float
    np.testing.assert_allclose(weights.values, original.values, atol=0.51 * step)


def a_slice_with_its_own_scale_rounds(make, name):
    """ONE's fake quantization leaves out the rounding of the operators that move values."""
    model = make()
    assert codes(model) == ["QUANTIZE", "DEQUANTIZE", "SLICE", "QUANTIZE", "DEQUANTIZE"]
    due = read_model(golden(name, QUANTIZED)).main.outputs[0].grid
    assert model.operators[3].outputs[0].grid == due != model.operators[0].outputs[0].grid


def a_cast_becomes_float(make, name):
    """ONE's fake quantization keeps a CAST's uint8, and then adds a float constant to it."""
    model = make()
    working = [op for op in model.operators if "QUANTIZE" not in op.code]
    assert [op.code for op in working] == ["ADD", "CAST", "ADD"]
    assert all(t.is_float and not t.grid for op in working for t in (*op.operands, *op.outputs))


def the_known_shape_is_kept(make, name):
    """ONE's shape inference forgets the file's shape, and writes 1 for each dimension."""
    assert make().main.outputs[0].shape == (6, 4)


def a_slice_outside_its_input_is_refused(make, name):
    """The SLICE begins at -1. ONE reads the memory before the tensor, and records zeros."""
    with pytest.raises(UserError, match="SLICE"):
        make()


# The files that show a fault of ONE, each with the check of the right result.
EXCEPTIONS = {
    ("FullyConnected_004", "recorded"): sparse_weights_are_decoded,
    ("FullyConnected_004", "minmax_uint8_layer"): sparse_weights_are_decoded,
    ("FullyConnected_004", "minmax_uint8_channel"): sparse_weights_are_decoded,
    ("FullyConnected_004", "minmax_int16_channel"): sparse_weights_are_decoded,
    ("FullyConnected_004", "mixed"): sparse_weights_are_decoded,
    ("FullyConnected_004", "qdq_uint8_channel"): sparse_weights_are_decoded,
    ("FullyConnected_004", "weights_int4"): sparse_weights_are_decoded,
    ("FullyConnected_004", "weights_int8"): sparse_weights_are_decoded,
    ("FullyConnected_004", "weights_int16"): sparse_weights_are_decoded,
    ("FullyConnected_004", "fake"): misread_sparse_weights_are_refused,
    ("FullyConnected_I4_002", "minmax_uint8_layer"): int4_weights_keep_their_values,
    ("FullyConnected_I4_002", "qdq_uint8_channel"): int4_weights_keep_their_values,
    ("Net_Unnecessary_Cast_000", "fake"): a_cast_becomes_float,
    ("Quant_Slice_000", "fake"): a_slice_with_its_own_scale_rounds,
    ("Quant_Slice_001", "fake"): a_slice_with_its_own_scale_rounds,
    ("Slice_000", "fake"): a_slice_with_its_own_scale_rounds,
    ("Slice_001", "fake"): a_slice_with_its_own_scale_rounds,
    ("Slice_001", "recorded"): a_slice_outside_its_input_is_refused,
    ("Reshape_005", "recorded"): the_known_shape_is_kept,
}


def golden(name, job):
    return GOLDENS / name / f"{job}.{'txt' if job == 'operators' else 'circle'}"


@cache
def config_of(job):
    return compose_config(["experiment=one", "cache.enabled=false", *JOBS[job][1].split()])


def ours(name, job, directory):
    config, folder = config_of(job), GOLDENS / name
    config.model.path = str(golden(name, JOBS[job][0]))
    if job == "recorded":
        config.data.path = str(folder / "data.h5")
    elif job == "mixed":
        config.quantize.quant_config = str(folder / "mixed.json")
    elif job in ("forced", "copied"):
        names = json.loads((folder / "names.json").read_text())
        if job == "forced":
            config.quantize.tensor_names, config.quantize.zero_points = [names["src"]], [7]
        else:
            config.quantize.src_tensor_names = [names["src"]]
            config.quantize.dst_tensor_names = [names["dst"]]
    directory.mkdir(exist_ok=True)
    execute(config, directory)
    own_name = job in ("recorded", "operators")
    return directory / (golden(name, job).name if own_name else "model.circle")


def differences(name, job, path):
    if job == "operators":
        return [] if path.read_text() == golden(name, job).read_text() else [path.read_text()]
    return list(tool("compare").differences(golden(name, job), path))


def names_of(job):
    return sorted(path.parent.name for path in GOLDENS.glob(f"*/{job}.*") if path.suffix != ".json")


@pytest.mark.parametrize("job", JOBS)
def test_files_equal_ones(job, tmp_path):
    names = [name for name in names_of(job) if (name, job) not in EXCEPTIONS]
    by_name = {name: differences(name, job, ours(name, job, tmp_path / name)) for name in names}
    assert names
    assert {name: faults for name, faults in by_name.items() if faults} == {}


@pytest.mark.parametrize(("name", "job"), EXCEPTIONS)
def test_ones_faults_are_not_copied(name, job, tmp_path):
    assert golden(name, job).exists()
    EXCEPTIONS[name, job](lambda: read_model(ours(name, job, tmp_path)), name)


def test_every_file_has_a_job():
    files = [*GOLDENS.glob("*/*.circle"), *GOLDENS.glob("*/*.txt")]
    results = [path.stem for path in files if path.stem != "model"]
    assert set(results) == set(JOBS)


@pytest.mark.parametrize(("name", "job"), EXCEPTIONS)
def test_each_exception_really_departs_from_one(name, job, tmp_path):
    """An exception that is no longer needed would hide a file from the comparison."""
    with suppress(UserError):  # To refuse the model is a departure too.
        assert differences(name, job, ours(name, job, tmp_path))
