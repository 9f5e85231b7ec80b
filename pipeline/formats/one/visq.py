"""Reads the layer errors that ONE's visq writes."""

import json
import math
from pathlib import Path

from pipeline.errors import UserError


def read_visq(path: Path) -> dict[str, float]:
    """Read the error of each tensor in a file of visq or `dump.visq`."""
    try:
        errors = {name: float(e) for name, e in json.loads(path.read_bytes())["error"][0].items()}
    except OSError as error:
        raise UserError(f"Cannot read solver.visq_file {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(
            f"solver.visq_file {path} is no visq file ({error}). It must hold "
            '{"error": [{"<tensor>": <number>, ...}]}, as dump.visq=[TAE] writes.'
        ) from error
    for name, value in errors.items():
        if not 0 <= value < math.inf:
            raise UserError(f"solver.visq_file {path} gives {name!r} the error {value}.")
    return errors
