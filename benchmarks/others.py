"""Times each job on models of your own, on both targets, and scores the results beside the peer's.

Beside each NAME.tflite lie NAME_calibration.npz and NAME_test.npz, with the keys
input_0, input_1 and so on.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import command, corpus
from benchmarks.peer import peer, prepared
from benchmarks.processes import ours

JOBS = {
    "fast": "experiment=fast dump.min_sqnr_db=null",
    "refined": "solver=none dump.min_sqnr_db=null",
    "default": "",
}


def rows(models: list[Path], folder: Path) -> Iterator[list[str]]:
    yield ["Model", "litert-quantizer a8w8", "Target", *JOBS]
    for model in models:
        case = corpus.Case.beside(model)
        try:
            run = peer(folder, "static_wi8_ai8", prepared(model, folder), case.samples)
            found = case.judged(run.directory / "model.tflite")
            theirs = f"{run.seconds:.1f} s, {found['sqnr_db']:.1f} dB"
        except RuntimeError:
            theirs = "fails"
        for target in ("litert", "circle"):
            cells = []
            for job in JOBS.values():
                paths = f"model.path={model}", f"data.path={case.samples}"
                try:
                    run = ours(folder, *paths, f"target={target}", *job.split())
                except RuntimeError as error:
                    cells.append(str(error).splitlines()[-1][:120])
                    continue
                found = case.judged(run.model)
                wide = f", {found['wide_mac_share']:.0%} wide" * (not job)
                cells.append(f"{run.seconds:.1f} s, {found['sqnr_db']:.1f} dB{wide}")
            yield [model.stem, theirs, target, *cells]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    paths = [path.resolve() for path in parser.parse_args().models]
    with tempfile.TemporaryDirectory() as scratch:
        command.print_table(rows(paths, Path(scratch)))
