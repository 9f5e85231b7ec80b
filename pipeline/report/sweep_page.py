"""The report of a sweep."""

from pipeline.report.charts import trade_off
from pipeline.report.figures import FIGURES
from pipeline.report.page import write_page
from pipeline.report.sweep_table import Row, Table


def write_sweep_report(table: Table) -> None:
    def point(row: Row) -> dict[str, object]:
        label = [f"run {row.number}", *(f"{k}={row.settings.get(k, '')}" for k in table.swept)]
        return {**row.figures, "label": "\n".join(label), "row": f"run{row.number}"}

    charts = {
        f"front-{index}-{cost}": trade_off(list(map(point, rows)), cost)
        for index, rows in enumerate(table.by_model.values())
        for cost in table.costs
    }
    write_page(
        table.directory,
        "sweep.html",
        charts,
        table=table,
        columns=[key for key in FIGURES if any(key in row.figures for row in table.rows)],
        reported=[row.number for row in table.rows if (row.directory / "report.html").is_file()],
    )
