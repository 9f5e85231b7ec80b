"""Runs a sweep: Hydra's sweeper picks the jobs, and their results become one table."""

from pathlib import Path

from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from pipeline.cli.jobs import SweepTask
from pipeline.cli.launcher import Supervisor
from pipeline.cli.threads import fit_launcher
from pipeline.compose.hydra_adapter import make_sweeper
from pipeline.compose.loader import quoted
from pipeline.errors import UserError
from pipeline.report.sweep_table import Table
from pipeline.stage import literal


def sweep(config: DictConfig, context: HydraContext) -> None:
    directory = Path(config.hydra.sweep.dir).resolve()
    # Every job is composed with these, also on a worker with another working directory.
    config.hydra.overrides.hydra.append(f"hydra.sweep.dir={quoted(literal(str(directory)))}")
    fit_launcher(config)
    name = config.hydra.job.config_name
    context.callbacks.on_multirun_start(config=config, config_name=name)
    supervisor = Supervisor(directory)
    supervisor.setup(hydra_context=context, task_function=SweepTask(), config=config)
    sweeper = make_sweeper(config, context, supervisor, supervisor.task)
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
