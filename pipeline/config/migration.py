"""Brings configs that release 0.1 stored, in run directories or as users' files, up to date."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

_TARGETS = {
    "auto": "auto.Auto",
    "circle": "circle.Circle",
    "litert": "litert.LiteRT",
    "onert": "onert.Onert",
}
_SELECTOR = "stages.load.target.SelectTarget"
_MOVED = {
    "stages.quantize.direct.Direct": "stages.quantize.data_free.DataFree",
    "stages.dump.operators.": "stages.jobs.operators.",
    "stages.dump.review.": "stages.jobs.",
}
# The keys that only repeated another key, with the value that did so.
_MIRRORS = {
    "load": {"path": "${model.path}"},
    "calibrate": {"recorded": "${dump.recorded}", "quantize": "${quantize}"},
    "quantize": {"levels": "${solver.levels}", "solver": "${solver}"},
    "solver": {"intermediate_models": "${dump.intermediate_models}"},
}


def migrated_group(group: str, values: Any) -> Any:
    """Upgrade the keys of one group. Those of a current config come back as they are."""
    if not isinstance(values, dict):
        return values
    mirrors = _MIRRORS.get(group, {})
    kept = {k: v for k, v in values.items() if k not in mirrors or mirrors[k] != v}
    if group == "quantize":
        kept.pop("selected", None)
    named = group == "target" and kept.get("_target_", _SELECTOR) == _SELECTOR
    if named and (chosen := _TARGETS.get(str(kept.get("name")).lower())):
        del kept["name"]
        return {**kept, "_target_": f"pipeline.targets.{chosen}"}
    if isinstance(name := kept.get("_target_"), str):
        kept["_target_"] = reduce(lambda text, pair: text.replace(*pair), _MOVED.items(), name)
    return kept


def migrated_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade a run's whole config. One without the group `rewrite` is from release 0.1."""
    if "rewrite" in config:
        return dict(config)
    groups = {group: migrated_group(group, values) for group, values in config.items()}
    for group in _MIRRORS.keys() & groups.keys():
        groups[group] = {k: v for k, v in groups[group].items() if k not in _MIRRORS[group]}
    if isinstance(groups.get("model"), dict):
        added = dict.fromkeys(("input_shapes", "batch_size", "outputs", "state"))
        groups["model"] = added | groups["model"]
    if isinstance(groups.get("quantize"), dict):
        groups["quantize"] = {"portable": False, **groups["quantize"]}
    return {**groups, "rewrite": {"_target_": "", "enabled": False}}
