"""Offers the pipeline as a function, for notebooks and scripts."""

import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from omegaconf import DictConfig, OmegaConf
from threadpoolctl import threadpool_limits

from pipeline.analysis.cost import Cost
from pipeline.compose.loader import compose_config, quoted
from pipeline.errors import UserError
from pipeline.formats.datasets.inputs import Inputs
from pipeline.formats.datasets.memory import open_memory
from pipeline.formats.flatbuffer.reader import parse_model, read_model
from pipeline.graph import Array
from pipeline.report.summary import summary
from pipeline.run.cache import write_npz
from pipeline.run.context import Run, log
from pipeline.run.directory import LOG, claimed, named_in
from pipeline.run.record import read_record
from pipeline.run.runner import execute
from pipeline.stage import literal
from pipeline.util.files import replacing, write_text

__all__ = ["Result", "UserError", "launch", "quantize"]

File = str | os.PathLike[str]
SampleInput = File | ArrayLike | Mapping[str, ArrayLike] | Iterable[Any]
"""Samples are a path as for `data.path`, an array, arrays by input name, or an iterable."""
_Given = Path | bytes | dict[str, Array] | None

# A run takes every core, and sets the process's thread counts.
_running = threading.RLock()


@dataclass(frozen=True)
class Result:
    """A finished run gives this: its model, its figures and its directory."""

    directory: Path
    model_path: Path
    mae: float | None
    """The mean absolute error is in the outputs' units, and None if the run had no samples."""
    sqnr_db: float | None
    """The SQNR in dB is that of the worst output, and None if the run had no samples."""
    top1: float | None
    """The top-1 accuracy runs from 0 to 1, and is None without labels."""
    cost: Cost
    layers: Mapping[str, str] = field(repr=False)
    """This maps each layer's name to its mode."""
    record: Mapping[str, Any] = field(repr=False)
    """This is the whole content of result.json."""
    summary: str = field(repr=False)

    @property
    def model(self) -> bytes:
        return self.model_path.read_bytes()

    def __str__(self) -> str:
        return self.summary


def quantize(
    model: File | bytes,
    samples: SampleInput | None = None,
    *,
    labels: ArrayLike | None = None,
    validation: SampleInput | None = None,
    validation_labels: ArrayLike | None = None,
    config: Mapping[str, object] | Sequence[str] = (),
    directory: File | None = None,
) -> Result:
    """Quantize a `.circle` or `.tflite` model. Raises `UserError` where the command line fails.

    Arrays have the sample axis first. `config` has the command line's keys, as a mapping or as
    `key=value` strings. `directory` defaults to a new one under outputs/.
    """
    stamp = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(3).hex()}"
    folder = Path(directory or Path("outputs", stamp)).expanduser().absolute()
    if isinstance(config, Mapping):
        config = [f"{key}={_spelled(value)}" for key, value in config.items()]
    given: dict[str, _Given] = {
        "model.path": Path(model) if isinstance(model, str | os.PathLike) else bytes(model),
        "data.path": _data(samples, labels, model, "samples"),
        "data.validation_path": _data(validation, validation_labels, model, "validation"),
    }
    overrides = [config] if isinstance(config, str) else [*config]
    paths = {key: _place(key, value, folder) for key, value in given.items() if value is not None}
    overrides += [f"{key}={_spelled(path)}" for key, path in paths.items()]
    composed = compose_config(overrides)
    # As on the command line: BLAS threads would make sums depend on the number of cores.
    with _running, threadpool_limits(1, "blas"), claimed(folder, named_in(composed)):
        for key, path in paths.items():
            _save(given.pop(key), path)
        run = launch(composed, overrides, folder)
        record = read_record(folder, "directory")
    if "model" not in record:
        raise UserError("The config's job wrote no model. quantize() is for job=quantize.")
    error = record.get("error", {})
    return Result(
        directory=folder,
        model_path=folder / record["model"]["file"],
        mae=error.get("mae"),
        sqnr_db=error.get("worst_output_sqnr_db"),
        top1=error.get("top1"),
        cost=Cost(**{key.name: record["cost"][key.name] for key in fields(Cost)}),
        layers=record.get("layers", {}),
        record=record,
        summary=summary(run),
    )


def launch(config: DictConfig, overrides: Sequence[str], directory: Path) -> Run:
    """Run a config, and leave what Hydra would: the config, the overrides and a log.

    The process's logging belongs to the caller, so the log is written directly.
    """
    with claimed(directory, named_in(config)):
        for name, content in {"config": config, "overrides": literal([*overrides])}.items():
            write_text(directory / f".hydra/{name}.yaml", OmegaConf.to_yaml(content))
        try:
            run = execute(config, directory)
        except UserError as error:
            with suppress(OSError):
                write_text(directory / LOG, f"error: {error}\n")
            raise
        times = [f"Stage {name}: {s} s" for name, s in run.record["stage_seconds"].items()]
        run.write(LOG, "\n".join([*times, summary(run), ""]))
    return run


def _spelled(value: object) -> str:
    """Spell a value in the grammar of Hydra's overrides."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, Sequence) and not isinstance(value, str):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, int | float | None):
        return "null" if value is None else str(value)
    return quoted(literal(str(value)))


def _place(key: str, given: _Given, folder: Path) -> Path:
    """Return an argument's own path, or the one at which the run directory will hold it."""
    if isinstance(given, Path):
        return given
    if isinstance(given, bytes):
        return folder / "inputs" / ("model.circle" if given[4:7] == b"CIR" else "model.tflite")
    return folder / "inputs" / ("samples.npz" if key == "data.path" else "validation.npz")


def _save(given: _Given, path: Path) -> None:
    if isinstance(given, bytes | dict):
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as partial:
            if isinstance(given, bytes):
                partial.write_bytes(given)
            else:
                write_npz(partial, given)


def _data(
    samples: SampleInput | None, labels: ArrayLike | None, model: File | bytes, argument: str
) -> _Given:
    if samples is None or isinstance(samples, str | os.PathLike):
        if labels is not None:
            raise UserError("Labels go with samples that are arrays. A file holds its own.")
        return None if samples is None else Path(samples)
    try:
        named = _by_name(samples, model, argument) | ({} if labels is None else {"labels": labels})
        arrays = {name: np.asarray(values) for name, values in named.items()}
        if any(values.dtype.hasobject for values in arrays.values()):
            raise ValueError("They hold Python objects.")
    except ValueError as error:
        raise UserError(
            f"The {argument} must be arrays of numbers, all of one shape for each input. ({error})"
        ) from error
    return arrays


def _by_name(samples: Any, model: File | bytes, argument: str) -> dict[str, Any]:
    if isinstance(samples, Mapping):
        return dict(samples)
    if hasattr(samples, "__array__"):
        return {"input_0": samples}
    if isinstance(model, str | os.PathLike):
        source = read_model(Path(model).expanduser())
    else:
        source = parse_model(bytes(model))
    dataset = open_memory(samples, None, Inputs(source, log.info), argument)
    columns = zip(*map(dataset.read, range(dataset.count)), strict=True)
    named: dict[str, Any] = {f"input_{index}": column for index, column in enumerate(columns)}
    return named if dataset.labels is None else named | {"labels": list(dataset.labels)}
