"""Times whole processes beside litert-quantizer, and prints the ratios."""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from benchmarks import command, corpus, generated
from benchmarks.peer import peer, prepared
from benchmarks.processes import Measured, measure, ours, side_by_side

Rows = Iterator[list[str]]
FAST = "experiment=fast", "dump.min_sqnr_db=null"
MB = 1e6


def _a8w8(folder: Path, name: str) -> Measured:
    model = prepared(corpus.model_path(name), folder)
    return peer(folder, "static_wi8_ai8", model, corpus.samples_path(name, folder))


def fast(folder: Path) -> Rows:
    """`experiment=fast` against litert-quantizer's a8w8"""
    yield ["Model", "Ours, s", "litert-quantizer, s", "Times as fast"]
    ratios = []
    for name in corpus.names():
        runs = (
            partial(ours, folder, *FAST, *corpus.overrides(name, folder)),
            partial(_a8w8, folder, name),
        )
        own, other = side_by_side(runs, 3)
        ratios.append(other.seconds / own.seconds)
        yield [name, f"{own.seconds:.2f}", f"{other.seconds:.2f}", f"{ratios[-1]:.2f}"]
    yield ["geometric mean", "", "", f"{geometric_mean(ratios):.2f}"]


def search(folder: Path) -> Rows:
    """Against ONE's bisection, estimated from its recorded ratio to litert-quantizer"""
    yield ["Model", "Run", "Ours, s", "Peak MB", "Over litert-quantizer", "Times as fast as ONE"]
    jobs = [
        "experiment=one solver=bisection solver.side=front",
        "experiment=one solver=bisection",
        "target=circle solver.qerror_ratio=0.5",
        "solver=none",
    ]
    for name in ("mobilenet_v2", "resnet8_large"):
        runs = [
            partial(ours, folder, *job.split(), *corpus.overrides(name, folder)) for job in jobs
        ]
        other, *found = side_by_side([partial(_a8w8, folder, name), *runs], 3)
        one, theirs = (
            corpus.baselines()[name, p] for p in ("one bisection front", "litert-quantizer a8w8")
        )
        for job, own in zip(jobs, found, strict=True):
            ratio = own.seconds / other.seconds
            gain = (
                "" if job == "solver=none" else f"{one['seconds'] / theirs['seconds'] / ratio:.1f}"
            )
            yield [
                name,
                f"`{job}`",
                f"{own.seconds:.2f}",
                f"{own.peak_bytes / MB:.0f}",
                f"{ratio:.2f}",
                gain,
            ]


def calibration(folder: Path) -> Rows:
    """The calibrate stage against a bare LiteRT float run of the same samples"""
    yield [
        "Model",
        "Stage, s",
        "Bare run, s",
        "Ratio",
        "Whole `experiment=fast` over the bare process",
    ]
    script = corpus.ROOT / "benchmarks" / "bare_script.py"
    for name in ("mobilenet_v2", "deit_tiny"):
        line = (
            sys.executable,
            "-P",
            script,
            corpus.model_path(name),
            corpus.samples_path(name, folder),
        )
        runs = [
            partial(ours, folder, *FAST, "data.holdout=0", *corpus.overrides(name, folder)),
            lambda line=line: measure(line, Path(tempfile.mkdtemp(dir=folder))),
            partial(ours, folder, *FAST, *corpus.overrides(name, folder)),
        ]
        own, bare, whole = side_by_side(runs, 5)
        stage, plain = (
            own.result["stage_seconds"]["calibrate"],
            float((bare.directory / "seconds").read_text()),
        )
        yield [
            name,
            f"{stage:.2f}",
            f"{plain:.2f}",
            f"{stage / plain:.2f}",
            f"{whole.seconds / bare.seconds:.1f}",
        ]


def _growth(label: str, small: Measured, large: Measured) -> list[str]:
    times = f"{small.seconds:.2f} to {large.seconds:.2f}", f"{large.seconds / small.seconds:.1f}"
    sizes = f"{small.peak_bytes / MB:.0f} to {large.peak_bytes / MB:.0f}"
    return [label, *times, sizes, f"{large.peak_bytes / small.peak_bytes:.2f}"]


def samples(folder: Path) -> Rows:
    """1,000 samples instead of 100, read from disk"""
    yield ["Run", "Seconds", "Ratio", "Peak MB", "Ratio"]
    for name in ("mobilenet_v2", "resnet8"):
        for job in ("experiment=fast", "solver=sensitivity"):
            runs = [
                partial(ours, folder, job, *corpus.overrides(name, folder, n)) for n in (100, 1000)
            ]
            yield _growth(f"{name}, `{job}`", *side_by_side(runs, 1))


def operators(folder: Path) -> Rows:
    """A generated graph of 5,000 operators instead of 500"""
    yield ["Run", "Seconds", "Ratio", "Peak MB", "Ratio"]
    graphs = [generated.deep(folder, count) for count in (500, 5000)]
    for job in ("experiment=fast", "solver=none"):
        runs = [partial(ours, folder, job, "dump.min_sqnr_db=null", *graph) for graph in graphs]
        yield _growth(f"`{job}`", *side_by_side(runs, 1))


def weights(folder: Path) -> Rows:
    """QuantizeWeights on a generated 2.5 GB model, against litert-quantizer's weight-only recipe"""
    yield [
        "Type",
        "Ours, s",
        "litert-quantizer, s",
        "Times as fast",
        "Our unmapped peak, MB",
        "Its",
    ]
    model = generated.heavy(folder, 2.5e9)
    for bits in (8, 4):
        job = (
            "quantize=QuantizeWeights",
            f"quantize.output_model_dtype=int{bits}",
            f"model.path={model}",
        )
        runs = (
            partial(ours, folder, *job),
            partial(peer, folder, f"weight_only_wi{bits}_afp32", model),
        )
        own, other = side_by_side(runs, 1)
        times = own.seconds, other.seconds, other.seconds / own.seconds
        sizes = own.anonymous_bytes / MB, other.anonymous_bytes / MB
        yield [f"int{bits}", *(f"{x:.1f}" for x in times), *(f"{x:.0f}" for x in sizes)]


def sweep(folder: Path) -> Rows:
    """Nine values of `solver.qerror_ratio` on mobilenet_v3_small from a cold cache, and a repeat"""
    yield ["Target", "One run, s", "Sweep, s", "Ratio", "Repeat, s", "Ratio"]
    nine = ",".join(f"0.{tenth}" for tenth in range(1, 10))
    for target in ("circle", "litert"):
        job = f"target={target}", *corpus.overrides("mobilenet_v3_small", folder)
        cache = Path(tempfile.mkdtemp(dir=folder))
        first, again = (
            ours(folder, *job, "solver.qerror_ratio=0.5", cache=cache) for _ in range(2)
        )
        whole = ours(folder, "-m", *job, f"solver.qerror_ratio={nine}")
        later = [(f"{m.seconds:.2f}", f"{m.seconds / first.seconds:.2f}") for m in (whole, again)]
        yield [target, f"{first.seconds:.2f}", *later[0], *later[1]]


if __name__ == "__main__":
    command.run(__doc__, fast, search, calibration, samples, operators, weights, sweep)
