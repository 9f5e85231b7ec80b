"""Recognises a run's files where there is no ledger: release 0.1 kept none, and copies lose it."""

from contextlib import suppress
from pathlib import Path

from pipeline.errors import UserError
from pipeline.run.record import read_record
from pipeline.util.files import sha256

# A user's own file may have one of these names, so it must also hold this text.
_MARKED = {
    **dict.fromkeys(("model_data.[ch]", "model_ops.h", "model_test.h"), b"Written by circle-quant"),
    "report.html": b"circle-quant</title>",
    "cost_table.yaml": b"Give it as solver.cost_table",
    "diff.md": b"## From ",
}
_OF_A_RUN = (
    *("result.json", "operators.txt", "quant_params.json", "pareto.json", "solver/*.mpq.*"),
    *("recorded.circle", "huffman.circle", "earlier.model.circle", "earlier.model.tflite"),
    *(f"{metric}.visq.json" for metric in ("mpeir", "mse", "tae", "srmse")),
)
_SAVED_ARGUMENTS = "model.circle", "model.tflite", "samples.npz", "validation.npz"


def recognised(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the files of the run or sweep in a directory, and its inner runs' directories."""
    if _holds(directory / "multirun.yaml", b"name: circle-quant"):
        files = [directory / "multirun.yaml", directory / "summary.csv", *_marked(directory)]
        return files, [path for path in directory.iterdir() if path.name.isdigit()]
    files = []
    if _holds(directory / ".hydra/config.yaml", b"_target_: stages."):
        files += [directory / f".hydra/{name}.yaml" for name in ("config", "hydra", "overrides")]
    try:
        record = read_record(directory, "")
    except UserError:
        return files, []
    if "circle-quant" not in record.get("versions", {}):
        return files, []
    files += [path for pattern in _OF_A_RUN for path in directory.glob(pattern)]
    files += _marked(directory)
    for entry in filter(None, map(record.get, ("model", "firmware"))):
        with suppress(OSError):
            model = directory / entry["file"]
            files += [model] if model.is_file() and sha256(model) == entry["sha256"] else []
    for key, entry in record.get("inputs", {}).items():
        copy = directory / entry.get("copy", "")
        if copy.parent == directory / "inputs" and (
            copy.stem == key or copy.name in _SAVED_ARGUMENTS
        ):
            files.append(copy)
        elif copy in files:  # The user put it there.
            files.remove(copy)
    return files, [directory / side for side in ("before", "after") if "diff" in record]


def _marked(directory: Path) -> list[Path]:
    return [p for name, mark in _MARKED.items() for p in directory.glob(name) if _holds(p, mark)]


def _holds(path: Path, mark: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark in file.read(2**16)
