"""Runs a sweep: Hydra's sweeper picks the jobs, and their results become one table."""

import re
import signal
from collections.abc import Iterator
from pathlib import Path

from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from pipeline.cli.job_folders import JobFolders
from pipeline.cli.jobs import SweepTask
from pipeline.cli.launcher import Supervisor
from pipeline.cli.threads import fit_launcher
from pipeline.compose.hydra_adapter import make_sweeper
from pipeline.compose.loader import quoted
from pipeline.errors import UserError
from pipeline.report.sweep_table import Table
from pipeline.run.directory import claimed, named_in
from pipeline.stage import literal


class _Terminated(KeyboardInterrupt):
    """SIGTERM ends a sweep as Ctrl-C does."""


def _terminate(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one must not cut the table short.
    raise _Terminated


def sweep(config: DictConfig, context: HydraContext) -> None:
    directory = Path(config.hydra.sweep.dir).resolve()
    before = signal.signal(signal.SIGTERM, _terminate)
    try:
        with claimed(directory, _named(config), sweep=True):
            _sweep(config, context, directory)
    except _Terminated:
        raise SystemExit(128 + signal.SIGTERM) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _named(config: DictConfig) -> Iterator[tuple[str, str]]:
    """List the config's keys that hold text, and each value of those that are swept."""
    for key, text in named_in(config):
        if key.startswith("hydra.overrides.task."):
            key, _, text = text.partition("=")
        elif not key.startswith("hydra.sweeper.params."):
            yield key, text
            continue
        yield from ((key, value) for value in re.split("[,'\"]", text) if value)


def _sweep(config: DictConfig, context: HydraContext, directory: Path) -> None:
    # Every job is composed with these, also on a worker with another working directory.
    config.hydra.overrides.hydra.append(f"hydra.sweep.dir={quoted(literal(str(directory)))}")
    fit_launcher(config)
    name = config.hydra.job.config_name
    context.callbacks.on_multirun_start(config=config, config_name=name)
    supervisor = Supervisor()
    task = SweepTask(JobFolders(directory))
    supervisor.setup(hydra_context=context, task_function=task, config=config)
    sweeper = make_sweeper(config, context, supervisor, task)
    arguments = OmegaConf.to_container(config.hydra.overrides.task)
    assert isinstance(arguments, list)
    try:
        sweeper.sweep(arguments)
    finally:  # An interrupted sweep keeps the rows that it has.
        table = Table(directory, supervisor.jobs)
        if table.rows:
            table.write_csv()
            table.write_report()
            table.print()
    context.callbacks.on_multirun_end(config=config, config_name=name)
    if not table.rows:
        raise UserError("The sweep has no jobs. Check its ranges.")
    if table.failed:
        raise UserError(
            f"{len(table.failed)} of {len(table.rows)} runs failed. "
            f"{directory / 'summary.csv'} gives each one's reason."
        )
