"""Names the figures by which runs and candidates are compared, and finds their Pareto front."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Figures = Mapping[str, Any]


class Figure(NamedTuple):
    label: str
    form: str
    """Python and Plotly read this format alike."""
    unit: str = ""


FIGURES = {
    "kl": Figure("KL divergence", ".4f"),
    "perplexity": Figure("perplexity", ".2f"),
    "perplexity_float": Figure("float perplexity", ".2f"),
    "mae": Figure("MAE", ".4g"),
    "worst_output_sqnr_db": Figure("SQNR", ".1f", " dB"),
    "top1": Figure("top-1", ".1%"),
    "top1_float": Figure("float top-1", ".1%"),
    "ms": Figure("latency", ".3g", " ms"),
    "float_ms": Figure("float latency", ".3g", " ms"),
    "predicted_ms": Figure("predicted latency", ".3g", " ms"),
    "prefill_ms": Figure("prefill", ".3g", " ms"),
    "decode_ms": Figure("decode", ".3g", " ms"),
    "cycles": Figure("NPU cycles", ",d"),
    "speedup": Figure("speedup", ".2f"),
    "wide_mac_share": Figure("wide MACs", ".1%"),
    "wide_activation_share": Figure("wide activations", ".1%"),
    "bytes": Figure("file bytes", ",d"),
    "weight_bytes": Figure("weight bytes", ",d"),
    "activation_bytes": Figure("peak activation bytes", ",d"),
    "arena_bytes": Figure("arena bytes", ",d"),
    "sram_bytes": Figure("SRAM bytes", ",d"),
    "conversions": Figure("conversions", ",d"),
    "seconds": Figure("run time", ".1f", " s"),
}
_COSTS = ("wide_mac_share", "weight_bytes", "activation_bytes", "arena_bytes", "sram_bytes")


def figures_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """Collect the figures that a result.json has."""
    merged = {**record, **record.get("model", {}), **record.get("cost", {})}
    merged |= record.get("error", {}) | record.get("latency", {})
    return {key: merged[key] for key in FIGURES if merged.get(key) is not None}


def shown(key: str, value: float | None) -> str:
    if value is None:
        return ""
    figure = FIGURES[key]
    return format(round(value) if figure.form == ",d" else value, figure.form) + figure.unit


def costs_that_vary(*groups: Sequence[Figures]) -> list[str]:
    """List the time if every point has one, then the costs that differ within a group."""
    varying = [c for c in _COSTS if any(len({point.get(c) for point in g}) > 1 for g in groups)]
    timed = [
        key for key in ("ms", "predicted_ms", "cycles") if all(key in p for g in groups for p in g)
    ]
    return [*timed[:1] * any(groups), *varying] or list(_COSTS[:1])


def front(points: Sequence[Figures], cost: str) -> list[int]:
    """Index the Pareto front of error against cost, cheapest first. Ties stay on it."""
    pairs = [(point.get(cost, 0), point["mae"], index) for index, point in enumerate(points)]
    members, best = [], (-math.inf, math.inf)
    for price, error, index in sorted(pair for pair in pairs if math.isfinite(pair[1])):
        if error < best[1] or (price, error) == best:
            members.append(index)
            best = price, error
    return members
