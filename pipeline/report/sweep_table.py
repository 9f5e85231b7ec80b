"""Gathers a sweep's results, one row for each run, for the terminal, summary.csv and a report."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from rich import console, table

from pipeline.errors import UserError
from pipeline.report.charts import trade_off
from pipeline.report.figures import FIGURES, costs_that_vary, figures_of, front, shown
from pipeline.report.page import write_page
from pipeline.run.record import read_record
from pipeline.util.files import write_text
from pipeline.util.text import printable

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Job:
    number: int
    overrides: Sequence[str]
    directory: Path
    failure: str | None = None
    """This says why a job wrote no record of its own. Its directory may hold another's."""


class Row:
    def __init__(self, job: Job, home: Path) -> None:
        self.number, self.directory = job.number, job.directory
        self.folder = (
            job.directory.relative_to(home) if job.directory.is_relative_to(home) else job.directory
        )
        self.settings = {
            override.key_or_group: "null" if override.value() is None else str(override.value())
            for override in OverridesParser.create().parse_overrides(list(job.overrides))
        }
        try:
            self.record = read_record(job.directory, "hydra.sweep.dir")
        except UserError:
            reason = f"It left no result.json here. Every worker must share the folder {home}."
            self.record = {"status": "failed", "reason": reason}
        if job.failure is not None:
            self.record = {"status": "failed", "reason": job.failure}
        self.status, self.reason = self.record.get("status"), self.record.get("reason", "")
        self.figures = figures_of(self.record) if self.status == "ok" else {}
        self.on_front = False


class Table:
    """Reads the results of a sweep's jobs, and marks the Pareto front of each model."""

    def __init__(self, directory: Path, jobs: Sequence[Job]) -> None:
        self.directory = directory
        self.rows = [Row(job, directory) for job in jobs]
        self.failed = [row for row in self.rows if row.status != "ok"]
        keys = dict.fromkeys(key for row in self.rows for key in row.settings)
        self.swept = [key for key in keys if len({r.settings.get(key) for r in self.rows}) > 1]
        self.fixed = {key: self.rows[0].settings[key] for key in keys if key not in self.swept}
        self.by_model: dict[str, list[Row]] = defaultdict(list)
        """This groups the runs that measured an error by model, as only those compare."""
        for row in self.rows:
            if "mae" in row.figures:
                self.by_model[row.record.get("source", {}).get("path", "")].append(row)
        self.costs = costs_that_vary(*([r.figures for r in rs] for rs in self.by_model.values()))
        for rows in self.by_model.values():
            for index in front([row.figures for row in rows], self.costs[0]):
                rows[index].on_front = True

    def write_csv(self) -> None:
        lines: list[list[Any]] = [
            ["run", *self.swept, "status", *FIGURES, "front", "directory", "reason"]
        ]
        for row in self.rows:
            settings, figures = map(row.settings.get, self.swept), map(row.figures.get, FIGURES)
            ending = str(row.on_front).lower(), str(row.folder), row.reason
            lines.append([row.number, *settings, row.status, *figures, *ending])
        text = io.StringIO()
        csv.writer(text).writerows(map(_no_formula, line) for line in lines)
        write_text(self.directory / "summary.csv", text.getvalue())

    def write_report(self) -> None:
        def point(row: Row) -> dict[str, object]:
            label = [f"run {row.number}", *(f"{k}={row.settings.get(k, '')}" for k in self.swept)]
            return {**row.figures, "label": "\n".join(label), "row": f"run{row.number}"}

        charts = {
            f"front-{index}-{cost}": trade_off(list(map(point, rows)), cost)
            for index, rows in enumerate(self.by_model.values())
            for cost in self.costs
        }
        columns = [key for key in FIGURES if any(key in row.figures for row in self.rows)]
        recorded = (row for row in self.rows if "format_version" in row.record)
        pages = [row.number for row in recorded if (row.directory / "report.html").is_file()]
        write_page(
            self.directory, "sweep.html", charts, table=self, columns=columns, reported=pages
        )

    def print(self) -> None:
        optional = "ms", "float_ms", "cycles", "arena_bytes"
        present = (key for key in optional if any(key in row.figures for row in self.rows))
        keys = ["mae", "worst_output_sqnr_db", *present, "wide_mac_share", "bytes"]
        grid = table.Table("run", *self.swept, *(FIGURES[k].label for k in keys), "", box=None)
        for row in self.rows:
            remark = "front" if row.on_front else ""
            if row.status != "ok":
                remark = shorten(printable(f"failed: {row.reason}"), 70, placeholder=" ...")
            settings = (row.settings.get(key, "") for key in self.swept)
            figures = (shown(key, row.figures.get(key)) for key in keys)
            grid.add_row(str(row.number), *settings, *figures, remark)
        # Users' values are no markup, and a narrow terminal must not cut the figures short.
        terminal = console.Console(markup=False, emoji=False, highlight=False, width=10_000)
        terminal.print("", grid, f"\nsummary.csv and report.html are in {self.directory}")


def _no_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    risky = isinstance(cell, str) and re.match(r"[\t\r]|\s*[-+=@]", cell)
    return f"'{cell}" if risky and not _NUMBER.fullmatch(cell) else cell
