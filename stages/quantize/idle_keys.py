"""Finds the keys of other groups that are set, but that this run does not read."""

from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.config import CalibrateConfig, PropagateConfig, RefineConfig, SolverConfig
from pipeline.config.unread import changed_keys

_GROUPS = {
    "calibrate": CalibrateConfig,
    "propagate": PropagateConfig,
    "refine": RefineConfig,
    "solver": SolverConfig,
}
# Each of these keys is read only while another key of its group has this value.
_READ_UNDER = {
    "calibrate.min_percentile": ("mode", "percentile"),
    "calibrate.max_percentile": ("mode", "percentile"),
    "calibrate.moving_avg_batch": ("mode", "moving_average"),
    "calibrate.moving_avg_const": ("mode", "moving_average"),
    "refine.percentile": ("ranges", "percentile"),
}


def idle_keys(groups: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
    """Yield each such key, with the words that say why it is not read."""
    for group, values in groups.items():
        for name in changed_keys(values, _GROUPS[group]):
            key = f"{group}.{name}"
            switch, wanted = _READ_UNDER.get(key, (None, None))
            if not values.get("enabled", True):
                yield key, f"since the {group} stage does not run"
            elif switch and values[switch] != wanted:
                yield key, f"without {group}.{switch}={wanted}"
