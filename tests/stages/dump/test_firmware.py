"""The C sources of a firmware bundle, compiled and run."""

import shutil
import subprocess
from functools import partial

import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.targets.tflm.interpreter import Interpreter
from pipeline.targets.tflm.operators import METHODS
from pipeline.util.child import Remote
from tests.support.embedded import needs_tflm
from tests.support.nets import Net, classifier

PRESET = "experiment=microcontroller", "refine=none", "solver=none", "dump.layer_errors=false"
# It stands in for TFLM's header, and counts the kernels.
RESOLVER = """
#pragma once
enum TfLiteStatus { kTfLiteOk, kTfLiteError };
#define TF_LITE_ENSURE_STATUS(a) if ((a) != kTfLiteOk) return kTfLiteError
#define ADD(name) TfLiteStatus name() { return ++added > N ? kTfLiteError : kTfLiteOk; }
namespace tflite {
template <int N> struct MicroMutableOpResolver {
  int added = 0;
  ADD(AddAdd) ADD(AddConv2D) ADD(AddDepthwiseConv2D) ADD(AddFullyConnected) ADD(AddMaxPool2D)
  ADD(AddSoftmax) ADD(AddDequantize)
};
}
"""
PROGRAM = """
#include <stdio.h>
#include "run0/model_data.h"
#include "run0/model_ops.h"
#include "run0/model_test.h"
#include "run1/model_data.h"
#include "run1/model_ops.h"
#include "run1/model_test.h"

int main() {
  kws_resolver first;
  g_net_data_resolver second;
  if (kws_add_ops(first) != kTfLiteOk || g_net_data_add_ops(second) != kTfLiteOk) return 1;
  printf("%d %d %.9g %d\\n", first.added, KWS_ARENA_BYTES,
         KWS_INPUT_0_SCALE, KWS_INPUT_0_ZERO_POINT);
  fwrite(kws_test_input_0, 1, KWS_INPUT_0_BYTES, stdout);
  fwrite(kws_test_output_0, 1, KWS_OUTPUT_0_BYTES, stdout);
  fwrite(kws, 1, kws_len, stdout);
  return sizeof(g_net_data_test_output_0) != 4 * sizeof(float) || g_net_data[4] != 'T';
}
"""


@needs_tflm
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_two_bundles_link_into_one_program_and_hold_what_tflm_gives(run, tmp_path):
    first = run(*classifier(tmp_path), *PRESET, "dump.c_symbol=kws", "dump.c_section=.flash.model")
    n = Net()
    files = n.save(tmp_path, n.dense(n.input(1, 8), 4, name='*/ #error "\\\n??/'))
    run(*files, *PRESET, "quantize.output_type=float32")
    header = tmp_path / "tensorflow/lite/micro/micro_mutable_op_resolver.h"
    header.parent.mkdir(parents=True)
    header.write_text(RESOLVER)
    (tmp_path / "main.cc").write_text(PROGRAM)
    strict = "-Wall", "-Wextra", "-Werror", "-pedantic", "-std=c++17", "-I."
    sources = "main.cc", "run0/model_data.c", "run1/model_data.c"
    subprocess.check_call(["g++", *strict, *sources], cwd=tmp_path)
    assert b".flash.model" in (tmp_path / "a.out").read_bytes()

    line, _, data = subprocess.check_output(tmp_path / "a.out").partition(b"\n")
    added, arena, scale, zero = map(float, line.split())
    [x], [y] = first.model.main.inputs, first.model.main.outputs
    assert added == len({op.code for op in first.model.operators})
    assert (np.float32(scale), zero) == (x.grid.scale[0], x.grid.zero_point[0])
    given, expected, content = np.split(np.frombuffer(data, np.int8), [x.size, x.size + y.size])
    assert content.tobytes() == (first.directory / "firmware.tflite").read_bytes()
    start = partial(Interpreter, outputs=1, arena_bytes=int(arena), stateful=False)
    [made] = Remote(start, content.tobytes()).call("run", [given.reshape(x.shape)], False)
    assert given.any() and np.array_equal(made.ravel(), expected)


@pytest.mark.parametrize(
    "key",
    [
        "c_symbol=3d",
        "c_symbol=int",
        "c_symbol='a;b'",
        "c_symbol=''",
        "c_symbol=a__b",
        "c_section='a\")'",
    ],
)
def test_a_name_that_c_cannot_hold_is_refused(run, tmp_path, key):
    with pytest.raises(UserError, match=f"dump.{key.partition('=')[0]} is"):
        run(*classifier(tmp_path), *PRESET, f"dump.{key}")


def test_a_symbol_without_an_array_is_refused(run, tmp_path):
    with pytest.raises(UserError, match=r"need dump\.c_array=true"):
        run(*classifier(tmp_path), "dump.c_symbol=kws")


def test_methods_are_spelled_as_in_the_resolver():
    codes = "BATCH_MATMUL CONV_2D CUMSUM L2_POOL_2D PADV2 REVERSE_V2 SPACE_TO_BATCH_ND"
    methods = "BatchMatMul Conv2D CumSum L2Pool2D PadV2 ReverseV2 SpaceToBatchNd"
    assert [METHODS[code] for code in codes.split()] == [f"Add{x}" for x in methods.split()]
