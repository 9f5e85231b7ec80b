"""Parallel sweeps, on the real launchers."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from pipeline.util.workers import cores
from tests.support.nets import classifier
from tests.support.shared import ROOT
from tests.support.sweeps import FAULTY, rows_of, write_stage

CLOCKED = "seconds", "ms", "float_ms", "speedup", "front"
SWEEP = (
    "-m",
    "experiment=fast",
    "model.path=net.tflite",
    "data.path=net.npz",
    "cache.enabled=false",
    "+probe=own",
    "calibrate=minmax,percentile",
)
# Runs in the namespace: a head node, the sweep from another folder, then the head's end.
CLUSTER = """
import os, socket, subprocess, sys
assert [name for _, name in socket.if_nameindex()] == ["lo"]
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
import ray
home, scratch = os.getcwd(), sys.argv[1]
os.chdir(scratch)
head = ray.init(address="local", num_cpus=2, include_dashboard=False, _temp_dir=scratch,
                object_store_memory=80 * 2**20)
try:
    address = "hydra.launcher.ray.init.address=" + head.address_info["gcs_address"]
    status = subprocess.run([*sys.argv[2:], address], cwd=home).returncode
finally:
    ray.shutdown()
sys.exit(status)
"""


def needs(module, extra):
    return pytest.mark.skipif(
        not importlib.util.find_spec("hydra_plugins")
        or not importlib.util.find_spec(f"hydra_plugins.{module}"),
        reason=f"{extra} is not installed",
    )


@pytest.fixture
def serial(cli, tmp_path):
    """The folder of the serial sweep. It has relative paths and a stage of the user's."""
    classifier(tmp_path)
    write_stage(tmp_path)
    assert cli(*SWEEP, "hydra.sweep.dir=serial").returncode == 0
    return tmp_path / "serial"


def assert_same(serial, parallel, numbers):
    for ours, theirs in enumerate(numbers):
        for name in ("model.tflite", "quant_params.json", "operators.txt"):
            found = (parallel / str(theirs) / name).read_bytes()
            assert found == (serial / str(ours) / name).read_bytes()
        expected, row = rows_of(serial)[ours], rows_of(parallel)[theirs]
        for key in expected.keys() - {"run", "directory", *CLOCKED}:
            assert row[key] == expected[key]


def probe(folder):
    return json.loads((folder / "result.json").read_text())["probe"]


@needs("hydra_joblib_launcher", "the extra `joblib`")
def test_joblib_equals_the_serial_sweep_and_shares_the_cores(cli, tmp_path, serial):
    done = cli(*SWEEP, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=out")
    assert done.returncode == 0, done.stderr
    assert_same(serial, tmp_path / "out", [0, 1])
    assert probe(serial / "0")["threads"] is None
    assert probe(tmp_path / "out/0") == {"threads": min(max(1, cores() // 2), 16), "blas": [1]}


@needs("hydra_joblib_launcher", "the extra `joblib`")
def test_joblib_outlives_a_dead_worker_and_keeps_the_users_threads(cli, tmp_path):
    write_stage(tmp_path)
    launcher = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "threads=3"
    done = cli(*FAULTY, "probe.fault=none,kill", "refine=none,nope", *launcher)
    assert done.returncode == 1
    assert [row["status"] for row in rows_of(tmp_path / "out")] == ["ok", *["failed"] * 3]
    assert probe(tmp_path / "out/0")["threads"] == 3
    cli(*FAULTY, "probe.fault=kill,none", *launcher)
    rows = rows_of(tmp_path / "out")
    assert "died" in rows[0]["reason"]
    assert rows[1]["status"] == "ok"


@needs("hydra_optuna_sweeper", "hydra-optuna-sweeper")
def test_optuna_does_not_choose_a_failed_job(cli, tmp_path):
    write_stage(tmp_path)
    search = "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "probe.fault=choice(bug,none)"
    assert cli(*FAULTY, *search).returncode == 1
    assert "fault: none" in (tmp_path / "out/optimization_results.yaml").read_text()
    assert sorted(row["status"] for row in rows_of(tmp_path / "out")) == ["failed", "ok"]


@pytest.fixture
def isolated(tmp_path):
    """Runs Python in a network namespace that has only loopback, with usage statistics off."""
    unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("Ray runs only in a network namespace: unshare or ip is missing")
    if subprocess.run([*unshare, "true"], capture_output=True, check=False).returncode:
        pytest.skip("Ray runs only in a network namespace, and none can be made here")
    # Short, as the paths of Ray's sockets must be.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as short:
        environment = {
            **{key: value for key, value in os.environ.items() if not key.startswith("RAY_")},
            "PYTHONPATH": str(ROOT),
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # uv would need a network for each worker.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Also on Linux: the node is 127.0.0.1.
            "RAY_TMPDIR": short,
            "HOME": short,  # Ray keeps the token of its cluster there.
        }
        yield lambda script, *arguments: subprocess.run(
            [*unshare, sys.executable, "-c", script, short, *arguments],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=400,
            check=False,
        )


@needs("hydra_ray_launcher", "the extra `ray`")
def test_ray_equals_the_serial_sweep(isolated, tmp_path, serial):
    command = sys.executable, "-m", "pipeline", *SWEEP, "hydra/launcher=ray", "hydra.sweep.dir=out"
    retries = "+hydra.launcher.ray.remote.max_retries=0"
    done = isolated(CLUSTER, *command, "probe.fault=none,kill", retries)
    assert "2 of 4 runs failed" in done.stderr, done.stdout + done.stderr
    assert_same(serial, tmp_path / "out", [0, 2])
    assert "died" in rows_of(tmp_path / "out")[1]["reason"]
    assert probe(tmp_path / "out/0") == {"threads": 1, "blas": [1]}
