"""Holds the functions that Hydra calls with a composed config."""

import logging
import math
import sys
import traceback
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from pipeline.cli.job_folders import JobFolders
from pipeline.compose.loader import register
from pipeline.errors import UserError
from pipeline.report.summary import summary
from pipeline.run.context import Run, log
from pipeline.run.directory import claimed, named_in
from pipeline.run.record import read_record
from pipeline.run.runner import execute
from pipeline.util.files import write_text
from pipeline.util.text import printable

WORST = math.inf
"""A sweeper gets this objective for a job that failed, or that measured no error."""


@contextmanager
def _job_directory(config: DictConfig) -> Iterator[Path]:
    """Claim the directory that Hydra chose, and save in it the configs that Hydra would."""
    hydra = HydraConfig.get()
    directory = Path(hydra.runtime.output_dir)
    # Paths are the user's, whatever the folder of a worker or `hydra.job.chdir`.
    with chdir(hydra.runtime.cwd), claimed(directory, named_in(config)):
        for handler in logging.root.handlers:
            if isinstance(handler, logging.FileHandler) and handler.stream:
                handler.close()  # A callback opened the earlier log. The next line opens the new.
        saved = {"config": config, "hydra": {"hydra": hydra}, "overrides": hydra.overrides.task}
        for name, content in saved.items():
            write_text(directory / f".hydra/{name}.yaml", OmegaConf.to_yaml(content))
        yield directory


def single_run(config: DictConfig) -> None:
    with _job_directory(config) as directory:
        try:
            run = _run(config, directory)
        except UserError:
            # A note may name the cause, such as samples that nobody normalized.
            with suppress(UserError, OSError):
                for note in read_record(directory, "hydra.run.dir")["notes"]:
                    log.info("note   %s", printable(note))
            raise
        if text := summary(run):
            log.info(printable(text))


def _run(config: DictConfig, directory: Path) -> Run:
    """Execute a config, and write a report even if the run fails before the dump stage."""
    reporting = OmegaConf.select(config, "dump.report") and not OmegaConf.select(
        config, "job.stages"
    )
    try:
        return execute(config, directory)
    except UserError as error:
        if reporting and not (directory / "report.html").exists():
            from pipeline.report.run_page import write_run_report

            with suppress(OSError):  # A full disk may be what the error is about.
                write_run_report(
                    directory, read_record(directory, "hydra.run.dir"), failure=str(error)
                )
        raise


@dataclass
class SweepTask:
    """Runs one job of a sweep, in any process, and returns its mean absolute error to minimize."""

    folders: JobFolders
    threads: int | None = None
    """The job gets this many threads, unless its config sets `threads`."""

    def __call__(self, config: DictConfig) -> float:
        """Raise only if the job cannot have its directory, where a failure would be recorded."""
        hydra = HydraConfig.get()
        register()
        if hydra.runtime.cwd not in sys.path:
            sys.path.append(hydra.runtime.cwd)
        self.folders.take(Path(hydra.runtime.output_dir), hydra.job.num)
        with _job_directory(config) as directory:
            return self._objective(config, directory, hydra.job.num)

    def _objective(self, config: DictConfig, directory: Path, number: int) -> float:
        try:
            if "threads" in config and config.threads is None:
                config.threads = self.threads
            run = _run(config, directory)
        except (Exception, SystemExit) as error:
            reason = str(error)
            if not isinstance(error, UserError):
                reason = f"{type(error).__name__}: {error}"
                log.debug(traceback.format_exc())
            log.info("#%s failed: %s", number, printable(reason))
            return WORST
        log.debug(summary(run))
        log.info("#%s ok (%.1f s)", number, run.record["seconds"])
        error_found = float(run.record.get("error", {}).get("mae", WORST))
        return WORST if math.isnan(error_found) else error_found
