"""Shares the cores among the jobs of a parallel sweep."""

import os

from omegaconf import DictConfig, OmegaConf

from pipeline.errors import UserError
from pipeline.util.workers import MOST_THREADS, cores


def fit_launcher(config: DictConfig) -> None:
    """Give the launcher the defaults that suit this program. What the user set stays."""
    launcher = config.hydra.launcher
    asked = config.get("threads")
    threads = asked if isinstance(asked, int) and asked > 0 else 1
    if "n_jobs" in launcher:
        if launcher.n_jobs == 0:
            raise UserError("hydra.launcher.n_jobs is 0. Give the number of jobs to run at once.")
        if launcher.n_jobs < 0:  # As in joblib: -1 is every core, -2 all but one.
            launcher.n_jobs = max(1, (cores() + 1 + launcher.n_jobs) // threads)
    elif "ray" in launcher:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        defaults: dict[str, dict[str, object]] = {
            # The plug-in's own size for the store makes Ray refuse to join a running cluster.
            "init": {"include_dashboard": False, "object_store_memory": None},
            "remote": {"num_cpus": threads},
        }
        for part, values in defaults.items():
            for key in values.keys() - launcher.ray[part].keys():
                OmegaConf.update(launcher.ray[part], key, values[key], force_add=True)


def threads_for_each(config: DictConfig, jobs: int) -> int | None:
    """Return each job's share of the cores, or None for a launcher that is not known here."""
    launcher = config.hydra.launcher
    if "n_jobs" in launcher:
        share = cores() // min(launcher.n_jobs, jobs)
    elif "ray" in launcher:
        share = int(launcher.ray.remote.num_cpus)
    else:
        return None
    return max(1, min(share, MOST_THREADS))
