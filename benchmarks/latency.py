"""Times default results on XNNPACK, beside their float sources and litert-quantizer's results."""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

from benchmarks import command, corpus
from benchmarks.peer import environment, peer, prepared
from benchmarks.processes import ours

Rows = Iterator[list[str]]
OLD_RUNTIME = "ai-edge-litert==1.4.0"
_RUN_ONCE = (
    "import sys; from ai_edge_litert.interpreter import Interpreter; "
    "i = Interpreter(sys.argv[1]); i.allocate_tensors(); "
    "[i.tensor(x['index'])().fill(0) for x in i.get_input_details()]; i.invoke()"
)


def _runs_on_old(path: Path) -> bool:
    command = environment(OLD_RUNTIME), "-c", _RUN_ONCE, path
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def _peers_files(folder: Path, case: corpus.Case) -> list[Path | None]:
    files: list[Path | None] = []
    for recipe, samples in (("static_wi8_ai8", [case.samples]), ("dynamic_wi8_afp32", [])):
        try:
            run = peer(folder, recipe, prepared(case.model, folder), *samples)
            files.append(run.directory / "model.tflite")
        except RuntimeError:
            files.append(None)
    return files


def _rows(folder: Path, cases: list[corpus.Case]) -> Rows:
    results = "Default", "At 30 dB", "Its static", "Its dynamic"
    sizes = "Size over its static", "Over the source"
    yield ["Model", "Float, ms", *results, *sizes, "Predicted over measured", "LiteRT 1.4"]
    speedups = []
    for case in cases:
        settings = *case.keys, "dump.report=false"
        goals = "solver.min_sqnr_db=null", "solver.min_sqnr_db=30"
        default, strict = (ours(folder, *settings, goal, cache=folder / "cache") for goal in goals)
        static, dynamic = _peers_files(folder, case)
        files = default.model, strict.model, static, dynamic
        present = [case.model, *filter(None, files)]
        ms = dict(zip(present, case.milliseconds(present), strict=True))
        speedups.append([ms[case.model] / ms[run.model] for run in (default, strict)])
        size = default.model.stat().st_size
        yield [
            case.name,
            f"{ms[case.model]:.3g}",
            *(
                f"{ms[case.model] / ms[x]:.2f}, {case.sqnr_db(x):.1f} dB" if x else "fails"
                for x in files
            ),
            *(f"{size / x.stat().st_size:.2f}" if x else "" for x in (static, case.model)),
            f"{default.result['latency']['predicted_ms'] / ms[default.model]:.2f}",
            "runs"
            if all(_runs_on_old(run.model) for run in (default, strict))
            else "fails" + ", as its source" * (not _runs_on_old(case.model)),
        ]
    means = (f"{geometric_mean(column):.2f}" for column in zip(*speedups, strict=True))
    yield [f"geometric mean of {len(cases)}", "", *means, *[""] * 6]


def latency(folder: Path) -> Rows:
    """The corpus: the speed over float, and the worst output's SQNR on the test samples"""
    return _rows(folder, [corpus.Case.named(name, folder) for name in corpus.names()])


def latency_public(folder: Path) -> Rows:
    """The same on MediaPipe's models"""
    return _rows(folder, list(map(corpus.Case.public, corpus.MEDIAPIPE)))


if __name__ == "__main__":
    command.run(__doc__, latency, latency_public)
