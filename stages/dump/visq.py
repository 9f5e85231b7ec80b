"""Each layer's error in the JSON form of ONE's visq, which ONE-vscode draws on the graph."""

import json
from itertools import pairwise

import numpy as np

from pipeline.config.stages import VisqMetric
from pipeline.engine.layer_errors import LayerError, layer_errors
from pipeline.errors import UserError
from pipeline.graph import Array
from stages.dump.written import Written

# ColorBrewer's YlOrRd, from the smallest errors to the largest.
COLOURS = "#ffffcc #ffeda0 #fed976 #feb24c #fd8d3c #fc4e2a #e31a1c #bd0026 #800026".split()  # noqa: SIM905


def write(written: Written) -> None:
    samples = written.data.scoring
    if samples is None:
        raise UserError("dump.visq compares the layers on samples. Set data.path.")
    layers = layer_errors(written.comparison.reference, written.result, samples)
    model = written.source_path.name
    for metric in written.config.visq:
        figures = {
            layer.tensor.name: values
            for layer in layers
            if (values := _figures(layer, metric)) is not None and np.isfinite(values).all()
        }
        content = {
            "meta": {"model": model, "metric": metric.name, "colorscheme": _bands(metric, figures)},
            "error": [{name: float(values.mean()) for name, values in figures.items()}],
        }
        written.run.write(f"{metric.name.lower()}.visq.json", json.dumps(content, indent=2) + "\n")


def _figures(layer: LayerError, metric: VisqMetric) -> Array | None:
    """Return a figure for each sample. SRMSE has one for all, and none without a scale."""
    if metric is not VisqMetric.SRMSE:
        return np.asarray(getattr(layer, metric.name.lower()))
    grid = layer.quantized.grid
    return np.sqrt(layer.mse.mean(keepdims=True)) / grid.scale[:1] if grid else None


def _bands(metric: VisqMetric, figures: dict[str, Array]) -> list[dict[str, object]]:
    values = np.concatenate([*figures.values()] or [np.zeros(1)])
    low, high = 0.0 if metric is VisqMetric.SRMSE else values.min(), values.max()
    if metric is VisqMetric.MPEIR or low == high:
        low, high = 0.0, 1.0 if metric is VisqMetric.MPEIR else high or 1.0
    edges = pairwise(np.linspace(low, high, len(COLOURS) + 1).tolist())
    return [{"b": b, "e": e, "c": colour} for (b, e), colour in zip(edges, COLOURS, strict=True)]
