"""The experiment files that are there to be copied, and the C array."""

import re
import shutil
import subprocess

import pytest

from stages.dump.c_text import identifier
from tests.support.nets import classifier

PROGRAM = """
#include <stdint.h>
#include <stdio.h>
#include "model_data.h"
#include "model_data.h"

int main(void) {
  fwrite(g_net_data, 1, g_net_data_len, stdout);
  return (int)((uintptr_t)g_net_data % 16);
}
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs gcc and g++")
@pytest.mark.parametrize(("array", "program"), [("c", "c"), ("c++", "c++"), ("c", "c++")])
def test_the_c_array_is_the_model_and_is_aligned(run, tmp_path, array, program):
    outcome = run(*classifier(tmp_path), "target=litert", "dump.c_array=true", "solver=none")
    folder = outcome.directory
    (folder / "main.c").write_text(PROGRAM)
    for language, name in ((array, "model_data.c"), (program, "main.c")):
        strict = "-Wall", "-Wextra", "-Werror", "-pedantic", f"-std={language}11"
        subprocess.check_call(["gcc", *strict, "-x", language, "-c", name], cwd=folder)
    subprocess.check_call(["g++", "main.o", "model_data.o"], cwd=folder)
    assert subprocess.check_output(folder / "a.out") == outcome.path.read_bytes()


@pytest.mark.parametrize("stem", ["int", "3d net (1)", "모델", "a__b*/ #define", ""])
def test_any_file_name_gives_a_plain_identifier(stem):
    assert re.fullmatch(r"g(_[a-z0-9]+)+", identifier(stem))
