"""Builds the charts as Plotly's JSON. A point's `customdata` is the id of its row on the page."""

from collections.abc import Sequence
from html import escape
from typing import Any

from pipeline.report.figures import FIGURES, Figures, front
from pipeline.report.layers import OperatorRow, Span
from pipeline.util.names import short_name

Chart = dict[str, Any]

BLUE, ORANGE, GREY = "#2f6fb5", "#d9730d", "#9aa3ad"
# More points than this get no markers.
_CROWD = 150


def _text(name: str, most: int = 90) -> str:
    """Escape a name, as Plotly reads tags, and keep the part in which it differs."""
    name = short_name(name)
    return escape(name if len(name) <= most else f"…{name[1 - most :]}", quote=False)


def _axis(title: str, **settings: Any) -> dict[str, Any]:
    return {"title": {"text": title}, "automargin": True, "gridcolor": "#e8ebee", **settings}


def _figure_axis(key: str, **settings: Any) -> dict[str, Any]:
    form = FIGURES[key].form
    ticks = {"tickformat": ".2~%"} if form.endswith("%") else {}
    return _axis(FIGURES[key].label, hoverformat=form, zeroline=False, **ticks, **settings)


def _by_operator(rows: Sequence[OperatorRow], values: list[Any], form: str, **trace: Any) -> Chart:
    return {
        "x": [row.index for row in rows],
        "y": values,
        "hovertext": [f"{_text(row.code)} {_text(row.name)}" for row in rows],
        "customdata": [f"op{row.index}" for row in rows],
        "hovertemplate": f"%{{hovertext}}<br>{form}<extra></extra>",
        **trace,
    }


def error_by_layer(rows: Sequence[OperatorRow]) -> Chart:
    mode = "lines+markers" if len(rows) <= _CROWD else "lines"
    values = [row.sqnr_db for row in rows]
    trace = _by_operator(rows, values, "%{y:.1f} dB", mode=mode, line={"color": BLUE, "width": 1.5})
    layout = {"xaxis": _axis("operator", zeroline=False), "yaxis": _axis("SQNR, dB")}
    return {"data": [trace], "layout": layout | {"hovermode": "x"}}


def sensitivity_by_layer(rows: Sequence[OperatorRow]) -> Chart:
    traces = [
        _by_operator(
            rows,
            [row.shares.get(part, 0) for row in rows],
            f"{part}: %{{y:.2%}}",
            type="bar",
            name=part,
            # The outline keeps a bar visible where it is narrower than a pixel.
            marker={"color": color, "line": {"color": color, "width": 1}},
        )
        for part, color in (("activation", BLUE), ("weights", ORANGE))
    ]
    share = _axis("share of the output's noise", tickformat=".2~%")
    layout = {"xaxis": _axis("operator"), "yaxis": share, "barmode": "stack", "hovermode": "x"}
    return {"data": traces, "layout": layout}


def ranges(spans: Sequence[Span]) -> Chart:
    """Chart each tensor's range on a scale of its own, where its grid runs from 0 to 1."""
    rows = list(range(len(spans)))
    ends = [span.on_grid for span in spans]
    bars = {"type": "bar", "orientation": "h", "y": rows}
    grid = {"name": "grid", "x": [1] * len(rows), "width": 0.8, "marker": {"color": "#cfdff0"}}
    seen = {
        "name": "calibrated range",
        "base": [low for low, _ in ends],
        "x": [high - low for low, high in ends],
        "width": 0.35,
        "marker": {"color": ORANGE},
        "hovertext": [f"{span.observed[0]:.4g} to {span.observed[1]:.4g}" for span in spans],
        "hoverinfo": "text",
    }
    labels = [f"{_text(span.name, 36)} #{span.row.index}" for span in spans]
    layout = {
        "xaxis": _axis("", tickvals=[0, 1], ticktext=["lowest level", "highest level"]),
        "yaxis": _axis("", tickvals=rows, ticktext=labels, autorange="reversed", zeroline=False),
        "barmode": "overlay",
        "height": 90 + 22 * len(rows),
    }
    return {"data": [bars | grid | {"hoverinfo": "skip"}, bars | seen], "layout": layout}


def solver_steps(steps: Sequence[Figures]) -> Chart:
    numbers = list(range(1, len(steps) + 1))
    traces = [
        {"x": numbers, "y": [step.get(key) for step in steps], "name": FIGURES[key].label}
        | {"mode": "lines+markers", "yaxis": axis, "line": {"color": color}}
        for key, axis, color in (("mae", "y", BLUE), ("wide_mac_share", "y2", ORANGE))
    ]
    second = {"overlaying": "y", "side": "right", "showgrid": False, "tickmode": "auto"}
    layout = {
        "xaxis": _axis("step", dtick=1 + len(steps) // 12),
        "yaxis": _figure_axis("mae", rangemode="tozero"),
        "yaxis2": _figure_axis("wide_mac_share", rangemode="tozero", **second),
        "hovermode": "x",
    }
    return {"data": traces, "layout": layout}


def trade_off(points: Sequence[Figures], cost: str) -> Chart:
    """Chart error against a cost. A point has a `label`, and may have a `row` or be `chosen`."""

    def trace(name: str, members: Sequence[Figures], marker: Chart, mode: str = "markers") -> Chart:
        return {
            "name": name,
            "x": [point.get(cost) for point in members],
            "y": [point["mae"] for point in members],
            "hovertext": ["<br>".join(map(_text, p["label"].splitlines())) for p in members],
            "customdata": [point.get("row") for point in members],
            "hovertemplate": "%{hovertext}<br>MAE %{y} at %{x}<extra></extra>",
            "mode": mode,
            "marker": marker,
            "line": {"shape": "hv", "color": BLUE, "width": 1.5},
        }

    best = dict.fromkeys(front(points, cost))
    others = [point for index, point in enumerate(points) if index not in best]
    ring = {"color": ORANGE, "size": 17, "symbol": "circle-open", "line": {"width": 3}}
    traces = [
        trace("beaten", others, {"color": GREY, "size": 8}),
        trace("front", [points[i] for i in best], {"color": BLUE, "size": 9}, "lines+markers"),
        trace("chosen", [point for point in points if point.get("chosen")], ring),
    ]
    layout = {"xaxis": _figure_axis(cost), "yaxis": _figure_axis("mae", rangemode="tozero")}
    return {"data": [t for t in traces if t["x"]], "layout": layout | {"showlegend": True}}
