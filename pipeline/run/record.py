"""Reads and writes result.json, the record of a run. A record that is read is only data."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.config.migration import migrated_config
from pipeline.errors import UserError
from pipeline.stage import literal
from pipeline.util.files import write_text

FORMAT_VERSION = 2
"""Format 1 has no `task`, because it took every output as `plain`."""
UNFINISHED = "The run has not finished: it is still going, or it was killed."
MIRROR = re.compile(r"\$\{[\w.]+\}")
"""This matches a value that only repeats another key's."""
MOST_LEVELS = 32
"""No config is nested deeper. OmegaConf runs out of stack at about 100 levels."""

_INTERPOLATION = re.compile(r"(?<!\\)(\\\\)*\$\{")
_NUMBER = int | float | None
# The types that readers rely on. "*" stands for every other key, and "!" marks a required one.
_SHAPE = {
    **dict.fromkeys(("status", "reason", "working_directory"), str),
    **dict.fromkeys(("config", "data", "layers", "source"), dict),
    "seconds": _NUMBER,
    "notes": [str],
    "task": [{"kind!": str, "*": str}],
    "versions": {"*": str},
    "inputs": {"*": {"path!": str, "sha256!": str, "copy": str}},
    "model": {"file!": str, "sha256!": str, "bytes": _NUMBER},
    "firmware": {"file!": str, "sha256!": str, "bytes": _NUMBER, "arena_bytes": _NUMBER},
    "cost": {"*": _NUMBER},
    "error": dict.fromkeys(("mae", "worst_output_sqnr_db", "top1", "top1_float"), _NUMBER),
    "latency": {"undelegated": [str], "*": _NUMBER},
}


def write_record(directory: Path, record: Mapping[str, Any]) -> None:
    write_text(directory / "result.json", json.dumps(record, indent=2, default=str) + "\n")


def write_failure(directory: Path, reason: str) -> None:
    """Write the record of a run that has nothing else to tell."""
    record = {"format_version": FORMAT_VERSION, "status": "failed", "reason": reason}
    write_record(directory, record | {"notes": [], "inputs": {}})


def read_record(directory: Path, key: str) -> dict[str, Any]:
    """Read the result.json of the run directory that a config key names."""
    path = directory / "result.json"
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is not a file")
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(
            f"{key}: {directory} is not a run directory: its result.json cannot be read "
            f"({getattr(error, 'strerror', error)}). A sweep's runs are its numbered folders."
        ) from error
    if not isinstance(record, dict) or record.get("format_version") not in (1, FORMAT_VERSION):
        raise UserError(f"{key}: {path} is not of format 1 or {FORMAT_VERSION}.")
    try:
        _check(record, _SHAPE, "")
        if record["format_version"] == 1:
            names = (output.get("name") for output in record.get("error", {}).get("outputs", ()))
            record["task"] = [{"output": name, "kind": "plain"} for name in names]
        if "config" in record:
            record["config"] = migrated_config(_inert(record["config"]))
    except (ValueError, AttributeError, TypeError) as error:
        raise UserError(f"{key}: {path} is damaged: {error}.") from error
    return record


def _check(value: Any, shape: Any, name: str) -> None:
    kind: Any = type(shape) if isinstance(shape, dict | list) else shape
    if not isinstance(value, kind):
        raise ValueError(f"{name[1:]!r} has the wrong type")
    if isinstance(shape, list):
        for item in value:
            _check(item, shape[0], name)
    elif isinstance(shape, dict):
        for key in shape:
            if key.endswith("!") and key[:-1] not in value:
                raise ValueError(f"{name[1:]!r} has no {key[:-1]!r}")
        for key, item in value.items():
            inner = shape.get(key) or shape.get(f"{key}!") or shape.get("*", object)
            _check(item, inner, f"{name}.{key}")


def _inert(value: Any, level: int = 0) -> Any:
    """Turn each `${...}` that does more than repeat a key into plain text. No run stores one."""
    if level > MOST_LEVELS:
        raise ValueError(f"its config is nested over {MOST_LEVELS} levels deep")
    if isinstance(value, dict):
        return {key: _inert(item, level + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_inert(item, level + 1) for item in value]
    live = isinstance(value, str) and _INTERPOLATION.search(value) and not MIRROR.fullmatch(value)
    return literal(value) if live else value
