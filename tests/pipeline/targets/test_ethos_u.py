"""target=ethos_u as users run it: Vela's file, its cycles as the cost, and what it refuses."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.graph import DType
from tests.support.embedded import needs_vela
from tests.support.nets import RELU, Net, classifier, codes

pytestmark = needs_vela
NPU = "target=ethos_u", "dump.layer_errors=false", "threads=1"
PLAIN = *NPU, "refine=none"


def cycles(outcome):
    return outcome.result["cost"]["cycles"]


def ends(outcome):
    graph = outcome.model.main
    return [str(tensor.dtype) for tensor in (*graph.inputs, *graph.outputs)]


def chain(folder, **options):
    n = Net()
    x = n.input(1, 12, 12, 8)
    for channels in (32, 8, 48, 8):
        x = n.conv(x, channels, 3, act=RELU)
    return n.save(folder, x, **options)


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ("", "ethos-u55-128 --system-config Ethos_U55_High_End_Embedded --memory-mode Shared_Sram"),
        (
            "accelerator=ETHOS-U65-512 system_config=Ethos_U65_High_End optimise=size "
            "memory_mode=Dedicated_Sram_384KB",
            "ethos-u65-512 --system-config Ethos_U65_High_End --optimise Size "
            "--memory-mode Dedicated_Sram_384KB",
        ),
    ],
)
def test_the_compiled_file_is_that_of_the_vela_command(run, tmp_path, keys, options):
    outcome = run(*classifier(tmp_path), *PLAIN, *(f"target.{key}" for key in keys.split()))
    command = sys.executable, "-m", "ethosu.vela", outcome.path, "--config", "Arm/vela.ini"
    subprocess.run([*command, "--accelerator-config", *options.split()], cwd=tmp_path, check=True)
    compiled = outcome.directory / outcome.result["firmware"]["file"]
    assert compiled.read_bytes() == (tmp_path / "output/model_vela.tflite").read_bytes()
    names, values = (
        x.split(",") for x in next(tmp_path.glob("output/*.csv")).read_text().splitlines()
    )
    assert cycles(outcome) == float(values[names.index("cycles_total")])
    assert ends(outcome) == ["int8", "int8"]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("target.accelerator=ethos-u55", "Use one of ethos-u55-32"),
        ("target.optimise=fast", "Performance or Size"),
        ("target.system_config=Mine", "System_Config.Mine not found"),
        ("target.memory_mode=Mine", "Memory_Mode.Mine not found"),
        ("target.arena_cache_size=-1", "arena_cache_size"),
        ("target.config=missing.ini", "target.config: there is no file"),
        ("quantize.weight_bits=4", "cannot run 4-bit weights"),
        ("solver.levels=[4,8]", "target=ethos_u runs"),
        ("quantize.layer_params=[{name:stem,weight_bits:4}]", "cannot run 4-bit weights"),
        ("quantize.layer_params=[{name:stem,dtype:float32}]", "target.allow_cpu"),
    ],
)
def test_a_bad_key_is_refused(run, tmp_path, key, message):
    with pytest.raises(UserError, match=message):
        run(*classifier(tmp_path), *PLAIN, key)


def test_without_the_extra_the_target_is_refused(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ethosu", None)
    with pytest.raises(UserError, match=r"pip install .*\[ethos-u\]"):
        run(*classifier(tmp_path), *PLAIN)


@pytest.mark.parametrize(("code", "method"), [("LOG_SOFTMAX", "AddLogSoftmax"), ("SIN", "AddSin")])
def test_an_operator_falls_to_the_cpu_only_if_that_is_allowed(run, tmp_path, code, method):
    n = Net()
    x = n.add(code, [n.dense(n.input(1, 8), 8)], (1, 8), name="odd")
    files = n.save(tmp_path, n.dense(x, 4))
    with pytest.raises(
        UserError, match=f"{code} 'odd': Unsupported opType\n.*target.allow_cpu=true"
    ):
        run(*files, *PLAIN)
    outcome = run(*files, *PLAIN, "target.allow_cpu=true", "dump.c_array=true")
    assert any(f"{code} 'odd'" in note and "CPU" in note for note in outcome.result["notes"])
    resolver = (outcome.directory / "model_ops.h").read_text()
    assert method in resolver and "AddEthosU" in resolver and "AddFullyConnected" not in resolver


def test_an_operator_that_fails_the_compilation_is_named(run, tmp_path):
    n = Net()
    x = n.dense(n.input(1, 8), 8)
    inputs = n.input(1, 8, dtype=DType.bool), x, n.map("TANH", x)
    with pytest.raises(UserError, match=r"cannot compile .*\n  SELECT_V2 'choice': Unsupported"):
        run(*n.save(tmp_path, n.add("SELECT_V2", inputs, (1, 8), name="choice")), *PLAIN)


def test_no_goal_takes_more_cycles_than_int16_throughout(run, tmp_path):
    keys = *chain(tmp_path), *PLAIN, "quantize.input_type=int8", "quantize.output_type=int16"
    narrow, wide = run(*keys), run(*keys, "solver.levels=[16]")
    assert cycles(narrow) < cycles(wide)
    for share in (0.3, 0.7):
        goal = narrow.sqnr + share * (wide.sqnr - narrow.sqnr)
        mixed = run(*keys, f"solver.min_sqnr_db={goal}")
        assert mixed.sqnr >= goal and cycles(narrow) < cycles(mixed) <= cycles(wide)


@pytest.mark.parametrize("figure", ["cycles", "sram_bytes"])
def test_cycles_and_sram_are_budgets(run, tmp_path, figure):
    keys = *chain(tmp_path), *PLAIN
    narrow = run(*keys).result
    least = narrow["cost"][figure]
    with pytest.raises(UserError, match=f"narrowest model takes {least}"):
        run(*keys, f"solver.max_{figure}={least - 1}")
    roomy = run(*keys, f"solver.max_{figure}={int(1.5 * least)}").result
    assert least <= roomy["cost"][figure] <= 1.5 * least
    assert roomy["error"]["mae"] < narrow["error"]["mae"]


def test_only_an_end_that_the_goal_needs_is_int16(run, tmp_path):
    n = Net()
    pixels, fine = n.input(1, 8, name="pixels"), n.input(1, 8, name="fine")
    x = n.map("ADD", n.map("MUL", pixels, 1 / 64), fine)
    files = n.save(
        tmp_path,
        x,
        pixels=np.float32(np.c_[[0] * 40, n.random.integers(0, 255, (40, 6)), [255] * 40][:, None]),
    )
    assert ends(run(*files, *PLAIN)) == ["int8"] * 3
    assert ends(run(*files, *PLAIN, "solver.min_sqnr_db=60")) == ["int8", "int16", "int16"]
    with pytest.raises(UserError, match="cannot be met"):
        run(*files, *PLAIN, "solver.min_sqnr_db=60", "quantize.output_type=int8")


def test_weights_that_8_bits_cannot_hold_are_split_and_can_be_fed_back(run, tmp_path):
    n = Net()
    weights = n.normal(8, 8) / 100 + np.float32([5, *[0] * 7])
    x = n.dense(n.dense(n.input(1, 8), 8, weights=weights, bias=None, name="uneven"), 8)
    files = n.save(tmp_path, x, x0=n.normal(40, 1, 8) * np.float32([0, *[1] * 7]))
    outcome = run(*files, *PLAIN, "solver.min_sqnr_db=25")
    assert list(outcome.result["layers"].values()).count("w16a16") == 1
    assert outcome.result["layers"]["uneven"] == "w16a16"
    config = outcome.directory / "solver/FinalConfiguration.mpq.json"
    again = run(*files, *PLAIN, "solver=none", f"quantize.quant_config={config}")
    assert again.path.read_bytes() == outcome.path.read_bytes()


def test_a_global_pool_becomes_a_mean_only_for_a_goal_that_needs_it(run, tmp_path):
    n = Net()
    x = n.pool(n.conv(n.input(1, 16, 16, 4), 16, bias=None), "AVERAGE_POOL_2D", 16)
    keys = *n.save(tmp_path, n.conv(x, 8, bias=None)), *PLAIN, "solver.levels=[8]"
    loose, strict = (run(*keys, f"solver.min_sqnr_db={goal}") for goal in (11, 25))
    assert "AVERAGE_POOL_2D" in codes(loose.model) and "MEAN" in codes(strict.model)
    assert cycles(loose) < cycles(strict)


def test_a_gate_is_added_only_where_it_repays_its_cycles(run, tmp_path):
    def gates(octaves):
        n, spread = Net(), np.float32([2**octaves, *[1] * 15])
        x = n.conv(
            n.input(1, 8, 8, 8), 16, weights=n.normal(16, 1, 1, 8) * spread.reshape(-1, 1, 1, 1)
        )
        x = n.conv(n.map("HARD_SWISH", x), 64, weights=n.normal(64, 3, 3, 16) / spread)
        outcome = run(*n.save(tmp_path, x), *NPU, "solver=none", "dump.min_sqnr_db=null")
        return outcome.result["refine"]["added_operators"]

    assert [gates(1), gates(5)] == [0, 1]


def test_large_weights_lose_bits_to_pay_for_wide_layers(run, tmp_path):
    n = Net()
    x = n.dense(n.input(1, 8), 256, weights=n.normal(256, 8) * np.float32([[200], *[[1]] * 255]))
    x = n.dense(x, 256, weights=n.normal(256, 256) * np.float32([0, *[1] * 255]), name="large")
    keys = *n.save(tmp_path, x), *PLAIN
    loose, strict = (run(*keys, f"solver.min_sqnr_db={goal}") for goal in (20, 39))
    peaks = [np.abs(max(x.model.tensors, key=lambda t: t.size).data).max() for x in (loose, strict)]
    assert peaks[0] <= 64 and peaks[1] == 127
    assert cycles(loose) < 0.9 * cycles(strict)


def test_a_transformer_runs_wholly_on_the_npu_and_is_wide_only_if_it_must_be(run, tmp_path):
    n = Net()
    inputs = n.input(12, dtype=DType.int32), n.const(n.normal(20, 16) * np.float32([12, *[1] * 15]))
    x = n.reshape(n.add("EMBEDDING_LOOKUP", inputs, (12, 16)), [1, 12, 16])

    def normalized(x):
        mean = n.reduce("MEAN", x, [2], keep=True)
        variance = n.reduce("MEAN", n.map("SQUARED_DIFFERENCE", x, mean), [2], keep=True)
        return n.map("MUL", n.map("SUB", x, mean), n.map("RSQRT", n.map("ADD", variance, 1e-5)))

    query, key, value = map(n.dense, [normalized(x)] * 3, [16] * 3)
    scores = n.softmax(
        n.add("BATCH_MATMUL", [query, key], (1, 12, 12), "BatchMatMulOptions", adjY=True)
    )
    x = n.map("ADD", x, n.add("BATCH_MATMUL", [scores, value], x.shape, "BatchMatMulOptions"))
    x = n.dense(n.map("GELU", n.dense(normalized(x), 32)), 16)
    ids = n.random.integers(0, 20, (40, 12), np.int32)
    keys = *n.save(tmp_path, x, x0=ids), *NPU, "target.accelerator=ethos-u85-256"
    loose, strict = (run(*keys, f"solver.min_sqnr_db={x}", "dump.min_sqnr_db=0") for x in (1, 27))
    assert loose.result["cost"]["wide_activation_share"] == 0
    assert strict.result["cost"]["wide_activation_share"] > 0.3 and strict.sqnr > 27


def test_a_config_file_counts_however_it_was_saved(run, tmp_path):
    from ethosu.vela.architecture_features import CONFIG_FILES_PATH

    text = Path(CONFIG_FILES_PATH, "Arm/vela.ini").read_text(encoding="utf-8")
    slower = text.replace("OffChipFlash_clock_scale=0.125", "OffChipFlash_clock_scale=0.01")
    keys, counts = (*classifier(tmp_path), *PLAIN), []
    for content, saved in [
        (text, {}),
        (slower, {}),
        (slower, {"encoding": "utf-8-sig", "newline": "\r\n"}),
    ]:
        (tmp_path / "board.ini").write_text(content, **saved)
        counts.append(cycles(run(*keys, f"target.config={tmp_path / 'board.ini'}")))
    assert counts[0] < counts[1] == counts[2]
