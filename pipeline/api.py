"""Offers the pipeline as a function, for notebooks and scripts."""

import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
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
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.report.summary import summary
from pipeline.run.cache import write_npz
from pipeline.run.context import Run, log
from pipeline.run.record import read_record
from pipeline.run.runner import execute
from pipeline.stage import literal
from pipeline.util.files import write_text

__all__ = ["Result", "UserError", "launch", "quantize"]

File = str | os.PathLike[str]
SampleInput = File | ArrayLike | Mapping[str, ArrayLike] | Iterable[Any]
"""Samples are a path as for `data.path`, an array, arrays by input name, or an iterable."""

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
    model = _model_file(model, folder / "inputs")
    files = {
        "model.path": model,
        "data.path": _data_file(samples, labels, model, folder / "inputs/samples.npz"),
        "data.validation_path": _data_file(
            validation, validation_labels, model, folder / "inputs/validation.npz"
        ),
    }
    overrides = [config] if isinstance(config, str) else [*config]
    overrides += [f"{key}={_spelled(path)}" for key, path in files.items() if path]
    # As on the command line: BLAS threads would make sums depend on the number of cores.
    with _running, threadpool_limits(1, "blas"):
        run = launch(compose_config(overrides), overrides, folder)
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
        cost=Cost(**record["cost"]),
        layers=record.get("layers", {}),
        record=record,
        summary=summary(run),
    )


def launch(config: DictConfig, overrides: Sequence[str], directory: Path) -> Run:
    """Run a config, and leave what Hydra would: the config, the overrides and a log.

    The process's logging belongs to the caller, so the log is written directly.
    """
    write_text(directory / ".hydra" / "config.yaml", OmegaConf.to_yaml(config))
    write_text(directory / ".hydra" / "overrides.yaml", OmegaConf.to_yaml(literal([*overrides])))
    try:
        run = execute(config, directory)
    except UserError as error:
        with suppress(OSError):
            write_text(directory / f"{log.name}.log", f"error: {error}\n")
        raise
    times = [f"Stage {name}: {seconds} s" for name, seconds in run.record["stage_seconds"].items()]
    run.write(f"{log.name}.log", "\n".join([*times, summary(run), ""]))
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


def _model_file(model: File | bytes, folder: Path) -> Path:
    if isinstance(model, str | os.PathLike):
        return Path(model)
    path = folder / ("model.circle" if model[4:7] == b"CIR" else "model.tflite")
    folder.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model)
    return path


def _data_file(
    samples: SampleInput | None, labels: ArrayLike | None, model: Path, path: Path
) -> Path | None:
    if samples is None or isinstance(samples, str | os.PathLike):
        if labels is not None:
            raise UserError("Labels go with samples that are arrays. A file holds its own.")
        return None if samples is None else Path(samples)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        named = _by_name(samples, model, path.stem) | ({} if labels is None else {"labels": labels})
        write_npz(path, {name: np.asarray(values) for name, values in named.items()})
    except ValueError as error:
        raise UserError(
            f"The {path.stem} must be arrays of numbers, all of one shape for each input. ({error})"
        ) from error
    return path


def _by_name(samples: Any, model: Path, argument: str) -> dict[str, Any]:
    if isinstance(samples, Mapping):
        return dict(samples)
    if hasattr(samples, "__array__"):
        return {"input_0": samples}
    dataset = open_memory(samples, None, Inputs(read_model(model.expanduser()), log.info), argument)
    columns = zip(*map(dataset.read, range(dataset.count)), strict=True)
    named: dict[str, Any] = {f"input_{index}": column for index, column in enumerate(columns)}
    return named if dataset.labels is None else named | {"labels": list(dataset.labels)}
