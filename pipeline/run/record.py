"""Reads result.json, the record of a run."""

import json
from pathlib import Path
from typing import Any

from pipeline.config.migration import migrated_config
from pipeline.errors import UserError

FORMAT_VERSION = 1


def read_record(directory: Path, key: str) -> dict[str, Any]:
    """Read the result.json of the run directory that a config key names."""
    try:
        record = json.loads((directory / "result.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"{key}: {directory} is not a run directory: its result.json cannot be read "
            f"({getattr(error, 'strerror', error)}). A sweep's runs are its numbered folders."
        ) from error
    if not isinstance(record, dict) or record.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{key}: {directory}/result.json is not of format {FORMAT_VERSION}.")
    return record | ({"config": migrated_config(record["config"])} if "config" in record else {})
