"""Gives a run its directory: empty of the earlier run's files, with the user's own untouched."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from omegaconf import DictConfig, ListConfig
from omegaconf.errors import OmegaConfBaseException

from pipeline.run.ledger import DirectoryError, Ledger, foreign, lies_in
from pipeline.run.record import UNFINISHED, write_failure
from pipeline.run.unlisted import recognised
from pipeline.util.files import SCRATCH_NAME, guarded, guards, sha256

Named = Iterable[tuple[str, str]]
"""These are config keys with their text, any of which may be the path of an input."""

LOG = "circle-quant.log"
MODELS = "model.circle", "model.tflite", "model.litertlm"
# A user's file of such a name stops a run before any work. Any other does so when its turn comes.
_OF_A_RUN = (*MODELS, "result.json", "report.html", ".hydra/config.yaml", LOG)
# Sweepers write these themselves.
_OF_A_SWEEPER = "multirun.yaml", "optimization_results.yaml"
_OF_A_SWEEP = (*_OF_A_SWEEPER, "summary.csv", "report.html")


@contextmanager
def claimed(directory: Path, named: Named, *, sweep: bool = False) -> Iterator[None]:
    """Hold a directory for one run or sweep, and list each file that is written in it.

    A refusal leaves the directory as it was. A claim within a claim of it does nothing.
    """
    ledger = Ledger(directory)
    if ledger.directory in guards:
        yield
        return
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            if ledger.path.is_symlink():
                raise foreign(ledger.path)
            _lock(stack.enter_context(ledger.path.open("ab")), directory)
            stack.callback(_drop_if_empty, ledger.path)
            _clear(ledger, named, _OF_A_SWEEP if sweep else _OF_A_RUN)
            stack.enter_context(guarded(directory, ledger.admit))
            for name in _OF_A_SWEEPER if sweep else [LOG]:
                ledger.add_file(ledger.directory / name)
            if not sweep:
                write_failure(directory, UNFINISHED)
        except OSError as error:
            raise DirectoryError(f"Cannot write to {directory}: {error.strerror}.") from error
        yield


def named_in(config: DictConfig | ListConfig, prefix: str = "") -> Iterator[tuple[str, str]]:
    """List a config's keys that hold text. One that does not resolve is for the run to report."""
    for key in list(config) if isinstance(config, DictConfig) else range(len(config)):
        with suppress(OmegaConfBaseException):
            value = config[key]
            if isinstance(value, str):
                yield f"{prefix}{key!s}", value
            elif isinstance(value, DictConfig | ListConfig) and value._get_parent() is config:
                yield from named_in(value, f"{prefix}{key!s}.")


def _lock(file: IO[bytes], directory: Path) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise DirectoryError(
            f"Another run is using {directory}. Wait for it, or choose another directory."
        ) from None
    except OSError:  # Some shared file systems have no locks.
        pass


def _drop_if_empty(path: Path) -> None:
    with suppress(OSError):
        if not path.stat().st_size:
            path.unlink()


def _earlier(directory: Path) -> Iterator[tuple[Ledger, list[Path]]]:
    """Yield the ledger and the files of a directory's run, and then those of its inner runs."""
    ledger = Ledger(directory)
    if ledger.path.is_file() and ledger.path.stat().st_size:
        files, runs = ledger.files(), list(ledger.runs())
    else:
        files, runs = recognised(directory)
        files.append(directory / LOG)
    yield ledger, [path for path in files if lies_in(path, directory) and path.is_file()]
    for path in runs:
        if lies_in(path, directory) and path.is_dir():
            yield from _earlier(path)


def _clear(ledger: Ledger, named: Named, reserved: Iterable[str]) -> None:
    """Remove the earlier run's files, unless the new run would lose an input or a user's file."""
    home, earlier = ledger.directory, list(_earlier(ledger.directory))
    files = {path for _, paths in earlier for path in paths}
    kept = set(_read_again(files, named, home)) if files else set()
    for path in (home / name for name in reserved):
        if os.path.lexists(path) and path not in files:
            raise foreign(path)
    # The records go first, so that none says "ok" of files that are gone, and then the models.
    for path in sorted(files - kept, key=lambda p: (p.name != "result.json", p.name not in MODELS)):
        path.unlink()
    ledgers = [inner.path for inner, _ in earlier[1:]]
    for path in ledgers:
        path.unlink(missing_ok=True)
    folders = {p for path in (*files, *ledgers) for p in path.parents if home in p.parents}
    for folder in sorted({home, *folders}, reverse=True):
        for path in folder.glob(".*.partial"):
            if re.fullmatch(SCRATCH_NAME, path.name):
                path.unlink(missing_ok=True)
        if folder != home and not any(folder.iterdir()):
            folder.rmdir()
    os.truncate(ledger.path, 0)
    for path in kept:
        ledger.add_file(path, sha256(path))


def _read_again(files: set[Path], named: Named, home: Path) -> Iterator[Path]:
    """Yield the earlier run's saved inputs that the config names. Refuse to read its results."""
    for key, text in named:
        if "\0" in text:
            continue
        path = Path(os.path.realpath(os.path.expanduser(text)))  # noqa: PTH111
        if path in files and path.parent == home / "inputs":
            yield path
        elif path in files or (key.endswith("_path") and path / "result.json" in files):
            raise DirectoryError(
                f"The run would overwrite {text}, which it reads as {key}. "
                "Choose another directory (hydra.run.dir or hydra.sweep.dir)."
            )
