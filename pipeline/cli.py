"""The command line."""

import math
import os
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from pipeline.compose import CONF, CONFIG_FAULTS, as_typed, explain, register, user_conf
from pipeline.errors import UserError
from pipeline.run import log
from pipeline.runner import execute
from pipeline.summary import summary


def job(config: DictConfig) -> float:
    """One run. Returns its mean absolute error, for Hydra's sweepers to minimize."""
    directory = Path(HydraConfig.get().runtime.output_dir)
    run = execute(config, directory)
    if text := summary(run):
        log.info(text)
    return float(run.record.get("error", {}).get("mae", math.nan))


def main() -> None:
    register()
    sweep = bool({"-m", "--multirun"} & set(sys.argv))
    sys.argv[1:] = [as_typed(argument, sweep=sweep) for argument in sys.argv[1:]]
    if (folder := user_conf()) and not {"-cd", "--config-dir"} & set(sys.argv):
        sys.argv[1:1] = ["--config-dir", str(folder)]
    sys.path.append(str(Path.cwd()))  # Users' own stages, solvers and data sources.
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves the reporting to us.
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(job)()
    except CONFIG_FAULTS as error:
        sys.exit(f"error: {explain(error)}")
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
