"""A user adds a target with one class and one YAML file."""

import json

import pytest

from pipeline.formats.flatbuffer.reader import read_model
from pipeline.graph import DType
from tests.support.nets import Net, codes, tensor_named

MODULE = """
from dataclasses import dataclass

from pipeline.errors import UserError
from pipeline.graph import DType, Format, Granularity, Mode
from pipeline.graph.builder import Builder
from pipeline.graph.match import require
from pipeline.rewrite.base import each_match
from pipeline.targets import Kernel, Runtime, Target
from pipeline.targets.kernel import rows

INT8 = Mode(DType.int8, DType.int8)


@each_match
def expand_squared_differences(match, op):
    require(op.code == "SQUARED_DIFFERENCE")
    b = Builder(op.layer)
    difference = b.map("SUB", *op.operands)
    b.map("MUL", difference, difference, into=op.outputs[0])
    return {op: b.operators}


class Board(Runtime):
    def __init__(self, flash_bytes):
        self.flash_bytes = flash_bytes

    def load(self, model):
        print("Loaded on the board.")
        return super().load(model)

    def check(self, path, result, reference, samples):
        if path.stat().st_size > self.flash_bytes:
            raise UserError(f"The model is over target.flash_bytes={self.flash_bytes}.")


@dataclass
class Chip(Target):
    flash_bytes: int = 0

    name = "chip"
    format = Format.tflite
    runtimes = "the chip"
    kernels = rows("FULLY_CONNECTED MUL SUB", Kernel(), INT8)
    levels = {8: INT8}
    granularities = {DType.int8: (Granularity.layer,)}
    io_types = DType.float32, DType.int8
    rewrites = (expand_squared_differences,)

    @property
    def runtime(self):
        return Board(self.flash_bytes)
"""


@pytest.fixture
def on_chip(cli, tmp_path):
    (tmp_path / "chip.py").write_text(MODULE)
    (tmp_path / "conf/target").mkdir(parents=True)
    (tmp_path / "conf/target/chip.yaml").write_text("_target_: chip.Chip\nflash_bytes: 100000\n")
    n = Net()
    x = n.input(1, 8)
    error = n.add("SQUARED_DIFFERENCE", [n.dense(x, 8, name="dense"), x], x.shape, name="error")
    files = n.save(tmp_path, n.map("ABS", error))
    return lambda *keys: cli(*files, "target=chip", "dump.report=false", "hydra.run.dir=out", *keys)


def test_its_kernels_rewrite_and_runtime_make_the_result(on_chip, tmp_path):
    done = on_chip()
    assert done.returncode == 0, done.stderr
    model = read_model(tmp_path / "out/model.tflite")
    assert codes(model) == ["QUANTIZE", "FULLY_CONNECTED", "SUB", "MUL", "DEQUANTIZE", "ABS"]
    # Only calibration after the rewrite can give the new tensor a grid.
    assert tensor_named(model, "error/sub_0").dtype is DType.int8
    assert len(model.operators[1].weights.grid.scale) == 1
    assert "Loaded on the board." in done.stdout
    record = json.loads((tmp_path / "out/result.json").read_text())
    assert record["target"] == "chip" and record["error"]["worst_output_sqnr_db"] > 15


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("target.flash_bytes=10", "over target.flash_bytes=10"),
        ("target.flash_bytes=many", "target.flash_bytes"),
        ("quantize.output_model_dtype=int16", "on target=chip"),
    ],
)
def test_what_it_refuses_ends_the_run_with_a_message(on_chip, tmp_path, key, message):
    done = on_chip(key)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "out/model.tflite").exists()
