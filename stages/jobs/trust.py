"""Finds where a run's config would run code that is not part of circle-quant."""

import re
from collections.abc import Iterator

from pipeline.compose.loader import CONF
from pipeline.formats.datasets.function import REFERENCE
from pipeline.run.runner import Settings, stage_groups


def foreign_code(settings: Settings) -> Iterator[str]:
    """Yield each `key=value` that names a class or a function which is not bundled."""
    # The jobs are left out: they make no model, and they start runs of other configs.
    files = (path for path in CONF.rglob("*.yaml") if path.parent.name != "job")
    bundled = [name for f in files for name in re.findall(r"_target_: (\S+)", f.read_text("utf-8"))]
    for group in stage_groups(settings):
        values = settings[group]
        keys = [] if values["_target_"] in bundled else ["_target_"]
        keys += [k for k in ("path", "validation_path") if REFERENCE.fullmatch(str(values.get(k)))]
        keys += ["metric"] if values.get("metric") is not None else []
        yield from (f"{group}.{key}={values[key]!r}" for key in keys)
