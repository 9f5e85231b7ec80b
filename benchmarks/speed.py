"""Times whole processes beside litert-quantizer, and prints the ratios.

Each side runs in an environment with its own plain dependencies, as a user installs them.
"""

import sys
import tempfile
import tomllib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import command, corpus, generated, processes
from benchmarks.peer import environment, peer, prepared
from benchmarks.processes import Measured, measure, side_by_side

Rows = Iterator[list[str]]
FAST = "experiment=fast", "dump.min_sqnr_db=null"
MB, HEAVY_BYTES = 1e6, 2.7e9


_API = "import sys, pipeline; pipeline.quantize(*sys.argv[1:3], config=sys.argv[3:], directory='.')"


def _python() -> Path:
    project = tomllib.loads((corpus.ROOT / "pyproject.toml").read_text())["project"]
    return environment("circle-quant", *project["dependencies"])


def ours(folder: Path, *arguments: str, cache: Path | None = None) -> Measured:
    return processes.ours(folder, *arguments, cache=cache, python=_python())


def _a8w8(folder: Path, name: str) -> Measured:
    return _by_the_peer(folder, corpus.model_path(name), corpus.samples_path(name, folder))


def _by_the_peer(folder: Path, model: Path, samples: Path) -> Measured:
    return peer(folder, "static_wi8_ai8", prepared(model, folder), samples)


def _defaults(folder: Path, cases: list[corpus.Case], rounds: int) -> Rows:
    yield ["Model", "Ours, s", "litert-quantizer, s", "Ours over its", "Our peak, MB", "Its"]
    ratios = []
    for case in cases:
        theirs = partial(_by_the_peer, folder, case.model, case.samples)
        both = own, other = side_by_side([partial(ours, folder, *case.keys), theirs], rounds)
        ratios.append(own.seconds / other.seconds)
        times, peaks = (
            [f"{x.seconds:.2f}" for x in both],
            [f"{x.peak_bytes / MB:.0f}" for x in both],
        )
        yield [case.name, *times, f"{ratios[-1]:.2f}", *peaks]
    yield [f"geometric mean of {len(cases)}", "", "", f"{geometric_mean(ratios):.2f}", "", ""]


def default(folder: Path) -> Rows:
    """The default run against litert-quantizer's a8w8"""
    return _defaults(folder, [corpus.Case.named(name, folder) for name in corpus.names()], 3)


def default_public(folder: Path) -> Rows:
    """The same on larger public models"""
    return _defaults(folder, list(map(corpus.Case.public, corpus.LARGE)), 1)


def jobs(folder: Path) -> Rows:
    """Seconds for each job and preset on a small and a larger public model"""
    cases = [corpus.Case.public(name) for name in ("iris_landmark", "minilm")]
    yield ["Run", *(case.name for case in cases)]
    firsts = {case.name: ours(folder, *case.keys, *FAST) for case in cases}
    yield ["`experiment=fast`", *(f"{run.seconds:.1f}" for run in firsts.values())]

    def through_python(case: corpus.Case) -> float:
        line = _python(), "-c", _API, case.model, case.samples, *FAST, "cache.enabled=false"
        directory = Path(tempfile.mkdtemp(dir=folder))
        return measure(line, directory, PYTHONPATH=str(corpus.ROOT)).seconds

    def seconds(case: corpus.Case, job: str) -> str:
        run = firsts[case.name]
        keys = job.format(model=run.model, run=run.directory).split()
        try:  # Some targets need the extras.
            return f"{processes.ours(folder, *case.keys * ('{run}' not in job), *keys).seconds:.1f}"
        except RuntimeError:
            return "refused"

    yield ["The same from Python", *(f"{through_python(case):.1f}" for case in cases)]
    for job in (
        "quantize=QuantizeWeights",
        "job=operators",
        "job=check",
        "job=profile",
        "job=evaluate job.quantized_path={model}",
        "job=diff job.before_path={run} job.after_path={run}",
        "job=reproduce job.run_path={run}",
        "target=circle",
        "target=tflm",
        "target=ethos_u target.accelerator=ethos-u85-256",
    ):
        yield [f"`{job.split()[0]}`", *(seconds(case, job) for case in cases)]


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
    yield [f"geometric mean of {len(ratios)}", "", "", f"{geometric_mean(ratios):.2f}"]


def search(folder: Path) -> Rows:
    """Against ONE's bisection, estimated from its recorded ratio to litert-quantizer"""
    yield ["Model", "Run", "Ours, s", "Peak MB", "Over litert-quantizer", "Times as fast as ONE"]
    jobs = [
        "experiment=one solver=bisection solver.side=front",
        "experiment=one solver=bisection",
        "target=circle solver.qerror_ratio=0.5",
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
            gain = f"{one['seconds'] / theirs['seconds'] / ratio:.1f}"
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
    for job in ("experiment=fast", "solver=sensitivity"):
        runs = [partial(ours, folder, job, "dump.min_sqnr_db=null", *graph) for graph in graphs]
        yield _growth(f"`{job}`", *side_by_side(runs, 1))


def weights(folder: Path) -> Rows:
    """QuantizeWeights on a generated 2.7 GB model, against litert-quantizer's weight-only recipe"""
    yield [
        "Type",
        "Ours, s",
        "litert-quantizer, s",
        "Times as fast",
        "Our unmapped peak, MB",
        "Its",
    ]
    model = generated.heavy(folder, HEAVY_BYTES)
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


def memory(folder: Path) -> Rows:
    """`experiment=fast` on that model, with 20 samples"""
    yield ["Source, MB", "Seconds", "Peak MB", "Over the source"]
    model, samples = generated.heavy(folder, HEAVY_BYTES), folder / "heavy.npy"
    np.save(samples, np.random.default_rng(0).standard_normal((20, 1, 4096), np.float32))
    run, size = (
        ours(folder, *FAST, f"model.path={model}", f"data.path={samples}"),
        model.stat().st_size,
    )
    figures = size / MB, run.seconds, run.peak_bytes / MB
    yield [*(f"{x:.0f}" for x in figures), f"{run.peak_bytes / size:.2f}"]


def sweep(folder: Path) -> Rows:
    """Nine values of `solver.qerror_ratio` on mobilenet_v3_small from a cold cache, and a repeat"""
    yield ["Target", "One run, s", "Sweep, s", "Ratio", "Repeat, s", "Ratio"]
    nine = ",".join(f"0.{tenth}" for tenth in range(1, 10))
    for target in ("circle", "litert"):
        job = f"target={target}", "dump.min_sqnr_db=null"
        job += tuple(corpus.overrides("mobilenet_v3_small", folder))
        cache = Path(tempfile.mkdtemp(dir=folder))
        first, again = (
            ours(folder, *job, "solver.qerror_ratio=0.5", cache=cache) for _ in range(2)
        )
        whole = ours(folder, "-m", *job, f"solver.qerror_ratio={nine}")
        later = [(f"{m.seconds:.2f}", f"{m.seconds / first.seconds:.2f}") for m in (whole, again)]
        yield [target, f"{first.seconds:.2f}", *later[0], *later[1]]


if __name__ == "__main__":
    against_peers = default, default_public, fast, search, calibration
    command.run(__doc__, *against_peers, jobs, samples, operators, weights, memory, sweep)
