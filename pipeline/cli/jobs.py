"""Holds the functions that Hydra calls with a composed config."""

import math
import sys
import traceback
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from pipeline.compose.loader import register
from pipeline.errors import UserError
from pipeline.report.summary import summary
from pipeline.run.context import Run, log
from pipeline.run.record import read_record
from pipeline.run.runner import execute

WORST = math.inf
"""A sweeper gets this objective for a job that failed, or that measured no error."""


def record_failure(directory: Path, reason: str) -> None:
    """Write the result.json of a job that failed before it could write its own."""
    run = Run(directory)
    run.record["reason"] = reason
    run.finish()
    (directory / "report.html").unlink(missing_ok=True)  # That of an earlier run in this folder.


def single_run(config: DictConfig) -> None:
    try:
        run = _run(config)
    except UserError:
        # A note may name the cause, such as samples that nobody normalized.
        with suppress(UserError, OSError):
            record = read_record(Path(HydraConfig.get().runtime.output_dir), "hydra.run.dir")
            for note in record["notes"]:
                log.info("note   %s", note)
        raise
    if text := summary(run):
        log.info(text)


def _run(config: DictConfig) -> Run:
    """Execute a config, and write a report even if the run fails before the dump stage."""
    runtime = HydraConfig.get().runtime
    directory = Path(runtime.output_dir)
    report = directory / "report.html"
    reporting = OmegaConf.select(config, "dump.report") and not OmegaConf.select(
        config, "job.stages"
    )
    if reporting:
        report.unlink(missing_ok=True)  # That of an earlier run in this folder.
    try:
        # Paths are the user's, whatever the folder of a worker or `hydra.job.chdir`.
        with chdir(runtime.cwd):
            return execute(config, directory)
    except UserError as error:
        if reporting and not report.exists():
            from pipeline.report.run_page import write_run_report

            with suppress(OSError):  # A full disk may be what the error is about.
                write_run_report(
                    directory, read_record(directory, "hydra.run.dir"), failure=str(error)
                )
        raise


@dataclass
class SweepTask:
    """Runs one job of a sweep, in any process, and returns its mean absolute error to minimize."""

    threads: int | None = None
    """The job gets this many threads, unless its config sets `threads`."""

    def __call__(self, config: DictConfig) -> float:
        hydra = HydraConfig.get()
        directory, number = Path(hydra.runtime.output_dir), hydra.job.num
        register()
        if hydra.runtime.cwd not in sys.path:
            sys.path.append(hydra.runtime.cwd)
        try:
            if "threads" in config and config.threads is None:
                config.threads = self.threads
            run = _run(config)
        except (Exception, SystemExit) as error:
            reason = str(error)
            if not isinstance(error, UserError):
                reason = f"{type(error).__name__}: {error}"
                log.debug(traceback.format_exc())
                record_failure(directory, reason)
            log.info("#%s failed: %s", number, reason)
            return WORST
        log.debug(summary(run))
        log.info("#%s ok (%.1f s)", number, run.record["seconds"])
        error_found = float(run.record.get("error", {}).get("mae", WORST))
        return WORST if math.isnan(error_found) else error_found
