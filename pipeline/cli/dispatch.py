"""Turns the command line into a run, a sweep or one of Hydra's pages."""

import gc
import os
import re
import sys
from argparse import Namespace
from contextlib import redirect_stderr, redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from tempfile import TemporaryFile

import hydra
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import configure_log, run_job
from hydra.types import RunMode

from pipeline import __version__
from pipeline.cli.jobs import single_run
from pipeline.compose import hydra_adapter
from pipeline.compose.loader import CONF, as_typed, register
from pipeline.errors import UserError


def dispatch(arguments: list[str]) -> None:
    if "--version" in arguments:
        print(f"circle-quant {__version__}")
        return
    parser = hydra_adapter.get_args_parser()
    parser.prog, parser.usage = "python -m pipeline", "%(prog)s [-m] [KEY=VALUE ...]; see --help"
    args = parser.parse_intermixed_args(arguments)
    register()
    overrides = [as_typed(override, sweep=args.multirun) for override in args.overrides]
    if args.experimental_rerun:
        raise UserError("--experimental-rerun is not supported. Use job=reproduce.")
    if args.resolve and not args.cfg:
        raise UserError("--resolve goes with --cfg. Use --cfg job --resolve.")
    if sum(map(bool, (args.run, args.multirun, args.cfg, args.info, args.shell_completion))) > 1:
        raise UserError("Give only one of --run, --multirun, --cfg, --info, --shell-completion.")
    if args.help:
        with redirect_stdout(StringIO()) as page, suppress(SystemExit):
            _show(["hydra/help=examples", "--help"])
        print(re.sub(r", _\w+", "", page.getvalue()).rstrip())  # Such options are parts of others.
    elif args.hydra_help or args.cfg or args.info or args.shell_completion:
        _show([*overrides, *(word for word in arguments if word not in args.overrides)])
    else:
        _start(args, overrides)


def _show(arguments: list[str]) -> None:
    sys.argv[1:] = arguments
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves the reporting to us.
    hydra.main(str(CONF), "config", version_base="1.3")(single_run)()


def _start(args: Namespace, overrides: list[str]) -> None:
    root = Path(args.config_path or CONF).resolve()
    search = hydra_adapter.create_config_search_path(str(root))
    if args.config_dir:
        folder = Path(args.config_dir).resolve()
        if not folder.is_dir():
            raise UserError(f"--config-dir: there is no folder {folder}.")
        search.prepend("command-line", f"user://{folder}", SearchPathQuery("schema"))
    name, mode = args.config_name or "config", RunMode.MULTIRUN if args.multirun else RunMode.RUN
    config, context = hydra_adapter.Loader(search).start(name, overrides, mode)
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    gc.freeze()
    gc.enable()
    if config.hydra.mode is RunMode.MULTIRUN:
        from pipeline.cli.sweep import sweep

        _prepare("hydra.sweep.dir", config.hydra.sweep.dir)
        sweep(config, context)
        return
    _prepare("hydra.run.dir", config.hydra.run.dir)
    context.callbacks.on_run_start(config=config, config_name=name)
    outcome = run_job(single_run, config, "hydra.run.dir", None, context)
    context.callbacks.on_run_end(config=config, config_name=name, job_return=outcome)
    with redirect_stderr(StringIO()):  # Hydra would print the overrides first.
        _ = outcome.return_value  # Raises what the job raised.


def _prepare(key: str, folder: str) -> None:
    """Refuse an unwritable folder, on which Hydra would end in a traceback as it opens the log."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder}: {error.strerror}. Set {key} to a folder that you can write."
        ) from error
