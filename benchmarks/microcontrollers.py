"""Results on TFLM and under Vela, beside litert-quantizer's a8w8 files. Nothing runs on a board."""

import json
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks import command, corpus
from benchmarks.peer import peer, prepared
from benchmarks.processes import Measured, ours
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.formats.flatbuffer.writer import write_model

TINY = "resnet8", "kws_ds_cnn", "ad_autoencoder", "vww_mobilenet_v1"
SEEDS = 0, 1, 2
U55, U85 = "ethos-u55-128", "ethos-u85-256"
# Reference kernels are slow, so the larger models are scored on this many test samples.
SAMPLES = {"face_detection": 100, "mobilenet_v3_small": 100, "deit_tiny": 40}


def _tool(name: str, *arguments: object) -> dict[str, Any]:
    """One of the independent scorers, each of which can crash."""
    words = sys.executable, corpus.SHARED / "tools" / f"{name}.py", *arguments
    return dict(json.loads(subprocess.check_output(list(map(str, words))).splitlines()[-1]))


def _scored(name: str, path: Path, folder: Path, *options: str) -> dict[str, Any]:
    if not (samples := folder / f"{name}_test.npz").exists():
        count = SAMPLES.get(name)
        np.savez(samples, *(values[:count] for values in corpus.Case.named(name, folder).test))
    return _tool("tflm_score", corpus.model_path(name), path, samples, *options)


def _sqnr_db(name: str, path: Path, folder: Path) -> float:
    """On TFLM, or on LiteRT's built-in kernels if only the NPU has one of the operators."""
    figures = _scored(name, path, folder)
    return float(figures.get("tflm_sqnr_db", figures["litert_sqnr_db"]))


@cache
def _theirs(name: str, folder: Path) -> Path:
    """The peer's file, with its weights stored in the way that TFLM reads."""
    source, samples = prepared(corpus.model_path(name), folder), corpus.samples_path(name, folder)
    path = peer(folder, "static_wi8_ai8", source, samples).directory / "model.tflite"
    write_model(read_model(path), repacked := path.with_name("repacked.tflite"))
    return repacked


def _ours(name: str, folder: Path, *keys: str) -> Measured:
    quick = "dump.report=false", "dump.layer_errors=false"
    return ours(folder, *corpus.overrides(name, folder), *quick, *keys, cache=folder / "cache")


def _span(values: list[float], form: str) -> str:
    return " to ".join(dict.fromkeys(format(x, form) for x in (min(values), max(values))))


def tflm(folder: Path) -> Iterator[list[str]]:
    """experiment=microcontroller on TFLM, over three seeds, beside the peer."""
    yield ["Model", "SQNR, dB", "Its", "Smallest arena", "Its", "firmware.tflite over its file"]
    shares = []
    for name in TINY:
        theirs = _scored(name, _theirs(name, folder), folder, "--search")
        runs = [_ours(name, folder, "experiment=microcontroller", f"seed={x}") for x in SEEDS]
        own = [_scored(name, run.model, folder, "--search") for run in runs]
        shares.append(max(run.result["firmware"]["bytes"] for run in runs) / theirs["bytes"])
        yield [
            name,
            _span([figures["tflm_sqnr_db"] for figures in own], ".1f"),
            f"{theirs['tflm_sqnr_db']:.1f}",
            _span([figures["arena_smallest"] for figures in own], ","),
            f"{theirs['arena_smallest']:,}",
            f"{shares[-1]:.2f}",
        ]
    yield [f"geometric mean of {len(TINY)}", "", "", "", "", f"{geometric_mean(shares):.2f}"]


def _compiled(folder: Path, npu: str, names: tuple[str, ...]) -> Iterator[list[str]]:
    yield ["Model", "SQNR, dB", "Its", "Cycles", "Its", "Over its", "CPU operators"]
    for name in names:
        keys = "target=ethos_u", f"target.accelerator={npu}"
        paths = [_ours(name, folder, *keys, f"seed={x}").model for x in SEEDS]
        paths.append(_theirs(name, folder))
        *own, theirs = (_tool("vela_cost", path, "--npu", npu) for path in paths)
        *decibels, their_db = (_sqnr_db(name, path, folder) for path in paths)
        yield [
            name,
            _span(decibels, ".1f"),
            f"{their_db:.1f}",
            _span([cost["cycles"] for cost in own], ","),
            f"{theirs['cycles']:,}",
            _span([cost["cycles"] / theirs["cycles"] for cost in own], ".3f"),
            str(max(sum(cost["cpu_operators"].values()) for cost in own)),
        ]


def u55(folder: Path) -> Iterator[list[str]]:
    """target=ethos_u with its defaults, over three seeds, beside the peer."""
    return _compiled(folder, U55, (*TINY, "face_detection", "mobilenet_v3_small"))


def u85(folder: Path) -> Iterator[list[str]]:
    """A transformer on an Ethos-U85-256, over three seeds, beside the peer."""
    return _compiled(folder, U85, ("deit_tiny",))


def goals(folder: Path) -> Iterator[list[str]]:
    """Cycles on an Ethos-U55-128 by solver.min_sqnr_db, over those of solver.levels=[16]."""
    wanted = 25, 30, 34, 38
    yield ["Model", *(f"{goal} dB" for goal in wanted)]

    def cycles(name: str, *keys: str) -> int | None:
        try:
            return int(_ours(name, folder, "target=ethos_u", *keys).result["cost"]["cycles"])
        except RuntimeError:
            return None

    for name in TINY:
        cells = []
        for key in (f"solver.min_sqnr_db={goal}" for goal in wanted):
            own, wide = cycles(name, key), cycles(name, key, "solver.levels=[16]")
            cells.append("missed" if not own else f"{own / wide:.2f}" if wide else "int16 misses")
        yield [name, *cells]


if __name__ == "__main__":
    command.run(__doc__, tflm, u55, u85, goals)
