"""A sweep: Hydra's sweeper picks the jobs, and their results become one table."""

from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from pipeline.cli.jobs import SweepTask
from pipeline.cli.launcher import Supervisor
from pipeline.cli.threads import fit_launcher
from pipeline.compose.loader import as_typed
from pipeline.errors import UserError
from pipeline.report.sweep_page import write_sweep_report
from pipeline.report.sweep_table import Table


def sweep(config: DictConfig, context: HydraContext) -> None:
    directory = Path(config.hydra.sweep.dir).resolve()
    # Every job is composed with these, also on a worker with another working directory.
    config.hydra.overrides.hydra.append(as_typed(f"hydra.sweep.dir={directory}"))
    fit_launcher(config)
    name = config.hydra.job.config_name
    context.callbacks.on_multirun_start(config=config, config_name=name)
    supervisor = Supervisor(directory)
    supervisor.setup(hydra_context=context, task_function=SweepTask(), config=config)
    sweeper = _sweeper(config, context, supervisor)
    arguments = OmegaConf.to_container(config.hydra.overrides.task)
    assert isinstance(arguments, list)
    try:
        sweeper.sweep(arguments)
    finally:  # An interrupted sweep keeps the rows that it has.
        table = Table(directory, supervisor.jobs)
        if table.rows:
            table.write_csv()
            write_sweep_report(table)
            print(table)
    context.callbacks.on_multirun_end(config=config, config_name=name)
    if not table.rows:
        raise UserError("The sweep has no jobs. Check its ranges.")
    if table.failed:
        raise UserError(
            f"{len(table.failed)} of {len(table.rows)} runs failed. "
            f"{directory / 'summary.csv'} gives each one's reason."
        )


def _sweeper(config: DictConfig, context: HydraContext, supervisor: Supervisor) -> Sweeper:
    """Hydra has no hook for this: a sweeper gets its launcher from the registry of plug-ins."""
    plugins: Any = Plugins.instance()
    plugins.instantiate_launcher = lambda *_, **__: supervisor
    try:
        sweeper: Sweeper = plugins.instantiate_sweeper(
            hydra_context=context, task_function=supervisor.task, config=config
        )
    finally:
        del plugins.instantiate_launcher
    # It would refuse every job for the sake of one that does not compose.
    sweeper.validate_batch_is_legal = lambda batch: None  # type: ignore[method-assign]
    return sweeper
