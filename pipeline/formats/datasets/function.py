"""Takes samples from a Python function, named as `module:function` or `file.py:function`."""

import importlib
import re
import runpy
import sys
import traceback
from functools import reduce
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.formats.datasets.dataset import Dataset
from pipeline.formats.datasets.inputs import Inputs
from pipeline.formats.datasets.memory import open_memory

REFERENCE = re.compile(r"(.+\.py|[\w.]+):([^\W\d][\w.]*)")


def open_function(reference: str, inputs: Inputs, most: int | None) -> Dataset:
    if not (match := REFERENCE.fullmatch(reference)):
        raise UserError(f"{reference!r} names no function. Write module:name or file.py:name.")
    module, name = match.groups()
    script = Path(module).expanduser() if module.endswith(".py") else None
    # The function finds its neighbours, as it would when run by itself.
    folder = str(script.resolve().parent if script else Path.cwd())
    sys.path.insert(0, folder)
    try:
        function = _find(module, script, name)
        return open_memory(function(), None, inputs, reference, most)
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if str(Path(frame.filename).resolve()).startswith(folder)]
        place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise UserError(
            f"{reference} failed with {type(error).__name__}: {error}{place}"
        ) from error
    finally:
        sys.path.remove(folder)


def _find(module: str, script: Path | None, name: str) -> Any:
    first, *rest = name.split(".")
    names = runpy.run_path(str(script)) if script else vars(importlib.import_module(module))
    if first not in names:
        raise UserError(f"{module} has no function {first!r}.")
    return reduce(getattr, rest, names[first])
