"""job=diff shows what changed between two runs, or two experiment files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.api import launch
from pipeline.compose.loader import compose_file, typed_overrides
from pipeline.config import JobConfig
from pipeline.errors import UserError
from pipeline.report.figures import FIGURES, figures_of, shown
from pipeline.report.summary import named
from pipeline.run.context import Run
from pipeline.run.ledger import DirectoryError, Ledger
from pipeline.run.record import MIRROR, read_record
from pipeline.run.runner import frozen, resolve
from pipeline.stage import Artifacts, Stage
from pipeline.util.names import short_name
from stages.jobs.markdown import code, section

Record = Mapping[str, Any]
Changes = dict[str, tuple[Any, Any]]


@dataclass
class Diff(JobConfig, Stage):
    before_path: str | None = None
    after_path: str | None = None
    keys_only: bool = False

    def run(self, run: Run) -> Artifacts:
        if not self.before_path or not self.after_path:
            raise UserError(
                "job=diff needs job.before_path and job.after_path: "
                "each a run directory or an experiment file."
            )
        paths = {"before": self.before_path, "after": self.after_path}
        for side, text in paths.items():
            if not Path(text).expanduser().exists():
                raise UserError(f"job.{side}_path: there is no {text}.")
        before, after = (self.record(run, side, path) for side, path in paths.items())
        keys = changed_keys(before, after)
        layers = _changes(before.get("layers", {}), after.get("layers", {}))
        parts = [f"## From {code(paths['before'])} to {code(paths['after'])}\n"]
        parts += [f"{remark}\n" for remark in remarks(before, after)]
        if figures := figure_rows(before, after):
            parts.append(section("Result", ("", "Before", "After", "Change"), figures, ""))
        parts.append(section("Config", ("Key", "Before", "After"), _rows(keys), "No key changed."))
        if "layers" in before and "layers" in after:
            unchanged = "No layer's precision changed."
            parts.append(section("Layers", ("Layer", "Before", "After"), _rows(layers), unchanged))
        else:
            layers = {}
        run.record["diff"] = {"keys": keys, "layers": layers}
        run.write("diff.md", "\n".join(parts))
        print("\n".join(parts), end="")
        return {}

    def record(self, run: Run, side: str, text: str) -> Record:
        """Read a run's result.json. An experiment file is run first, in a folder of this run."""
        path = Path(text).expanduser()
        if not path.is_dir():
            overrides = typed_overrides(run.directory)
            config = compose_file(path, overrides)
            settings = resolve(config)
            if self.keys_only:
                return {"config": frozen(config, settings)}
            path = run.directory / side
            Ledger(run.directory).add_run(path, side)
            try:
                launch(config, overrides, path)
            except DirectoryError:
                raise
            except UserError:  # A failed run is a finding, and has its record too.
                pass
        record = read_record(path, f"job.{side}_path")
        return {"config": record.get("config", {})} if self.keys_only else record


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Changes:
    pairs = {key: (before.get(key), after.get(key)) for key in {**before, **after}}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def changed_keys(*records: Record) -> Changes:
    """Compare the configs, less the keys that only repeat another, which is listed itself."""
    configs = [record.get("config", {}) for record in records]
    written = [_flat(config) for config in configs]
    try:
        values: Any = [OmegaConf.to_container(OmegaConf.create(c), resolve=True) for c in configs]
    except (OmegaConfBaseException, RecursionError) as error:
        raise UserError(f"A run's config is damaged: {str(error).splitlines()[0]}") from error
    return {
        key: pair
        for key, pair in _changes(*map(_flat, values)).items()
        if not all(key not in side or MIRROR.fullmatch(str(side[key])) for side in written)
    }


def _rows(changes: Changes) -> list[list[str]]:
    def cell(value: Any) -> str:
        return code(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))

    return [[code(short_name(name)), *map(cell, pair)] for name, pair in changes.items()]


def figure_rows(*records: Record) -> list[list[str]]:
    rows, sides = [], list(map(figures_of, records))
    for key, (label, form, unit) in FIGURES.items():
        old, new = (side.get(key) for side in sides)
        if key in ("seconds", "predicted_ms") or (old is None and new is None):
            continue
        change = "" if old is None or new is None else f"{new - old:+{form}}{unit}"
        if old and new and form in (".3g", ".4g", ",d"):
            change += f" ({new / old - 1:+.1%})"
        change = change.replace("%", " points") if form.endswith("%") else change
        rows.append([label, shown(key, old), shown(key, new), "none" if old == new else change])
    return rows


def remarks(before: Record, after: Record) -> list[str]:
    """List what a reviewer must know before reading the figures."""
    lines = [
        f"**The run {side} failed:** {code(record['reason'])}"
        for side, record in (("before", before), ("after", after))
        if "reason" in record
    ]

    def differing(group: str) -> Changes:
        changes = _changes(before.get(group, {}), after.get(group, {}))
        return {key: pair for key, pair in changes.items() if None not in pair}

    for key, (old, new) in differing("inputs").items():
        if old["sha256"] != new["sha256"]:
            lines.append(f"The content of {code(key)} differs.")
    for name, (old, new) in differing("versions").items():
        lines.append(f"The version of {code(name)} went from {code(old)} to {code(new)}.")
    left = [record.get("latency", {}).get("undelegated", []) for record in (before, after)]
    if left[1] and left[0] != left[1]:
        lines.append(f"XNNPACK does not take {code(named(left[1]))}.")
    if "error" in before and "error" in after and _scored_on(before) != _scored_on(after):
        lines.append("The errors are over different samples. Give both one `data.validation_path`.")
    kinds = [[x["kind"] for x in record.get("task", ())] for record in (before, after)]
    if "error" in before and "error" in after and len({*map(_unless_plain, kinds)}) > 1:
        lines.append("The outputs are judged as other kinds, so the SQNRs do not compare.")
    if "model" in before and "model" in after and "sha256" not in differing("model"):
        lines.append("The two models are the same, byte for byte.")
    return lines


def _unless_plain(kinds: list[str]) -> tuple[str, ...]:
    return () if set(kinds) <= {"plain"} else tuple(kinds)


def _scored_on(record: Record) -> object:
    inputs, data = record.get("inputs", {}), record.get("data", {})
    file = inputs.get("data.validation_path") or inputs.get("data.path") or {}
    content = data.get("validation_digest") or file.get("sha256") or data.get("digest")
    return content, data.get("held_back"), record["error"].get("samples")
