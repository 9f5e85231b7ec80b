"""How far a model's outputs are from the float model's."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.engine.detections import matched
from pipeline.engine.measures import Meter, agreement, parts_for
from pipeline.engine.reference import Reference
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.formats.samples import Samples
from pipeline.formats.task import Kind
from pipeline.graph import Array, Model
from pipeline.graph.tensor import FLT_MAX

MOST_DB = 200.0
Metric = Callable[[list[Array], Array | None], float]
"""A user's task metric of one sample, from its outputs and its label. Higher is better."""
METRICS = ("mae", "mse", "mape", "mpeir", "top1_match", "top5_match")


def decibels(signal: Any, noise: Any) -> Any:
    bels = np.log10(np.maximum(signal, 1e-300)) - np.log10(np.maximum(noise, 1e-300))
    return np.where(noise == 0, MOST_DB, np.clip(10 * bels, -MOST_DB, MOST_DB))


@dataclass(frozen=True)
class Score:
    """Figures for each sample, so that a goal can put a margin on their mean."""

    absolute: Array
    """[sample, output]: the mean absolute error."""
    signal: Array
    """[sample, part]: the sum of the squared float values."""
    noise: Array
    """[sample, part]: the sum of the squared errors."""
    hits: Array
    """[sample, 2]: top-1 or the user's metric, float and quantized. Empty without either."""
    agreed: Array
    """[sample]: the share of the float model's decisions that are kept; NaN if it makes none."""
    details: Array
    """[sample, output, METRICS and then the mean square], if they were asked for."""

    @property
    def mae(self) -> float:
        return float(self.absolute.mean())

    @property
    def part_sqnr_db(self) -> list[float]:
        return list(map(float, decibels(self.signal.sum(0), self.noise.sum(0))))

    @property
    def worst_sqnr_db(self) -> float:
        return min(self.part_sqnr_db)

    @property
    def drop(self) -> float:
        """The loss of top-1, or of the user's metric."""
        return float((self.hits[:, 0] - self.hits[:, 1]).mean())

    @property
    def agreement(self) -> float:
        return float(self.agreed.mean())

    def describe(self, figure: str) -> str:
        """One of the figures above, in words."""
        if figure == "agreement":
            return f"an agreement of {self.agreement:.4g}"
        if figure == "drop":
            return f"a drop of {self.drop:.4g} (from {self.hits[:, 0].mean():.4g})"
        sqnr = f"{self.worst_sqnr_db:.1f} dB on the worst output"
        return f"an MAE of {self.mae:.4g}" if figure == "mae" else sqnr

    def arrays(self) -> Mapping[str, Array]:
        return vars(self)


class Scorer:
    """Scores candidates against one float model on one set of samples."""

    def __init__(self, model: Model, samples: Samples, metric: Metric | None = None) -> None:
        self.model, self.samples, self.metric = model, samples, metric
        self.task = samples.task
        self.parts = parts_for(model.main, self.task)
        self.reference, self._meter = Reference(model, samples), Meter(self.parts)

    def score(self, session: Session, *, detailed: bool = False) -> Score:
        def compare(index: int, expected: list[Array], actual: list[Array]) -> tuple[Any, ...]:
            pairs = [aligned(*pair) for pair in zip(expected, actual, strict=True)]
            judged, found = matched(self.task.rows, pairs)
            return (
                [np.abs(error).mean() if error.size else 0.0 for _, error in judged],
                self._meter.signal(judged),
                self._meter.noise(judged),
                self._hits(index, expected, actual),
                found if self.task.rows else agreement(self.task, self.model.main, pairs),
                [_details(*pair) for pair in pairs] if detailed else [],
            )

        def alone(index: int, actual: list[Array]) -> tuple[Any, ...]:
            return compare(index, self.reference.outputs(index), actual)

        indices = range(len(self.samples))
        if self.task.state:
            rows = list(
                map(compare, indices, *map(self._stream, (self.reference.session, session)))
            )
        else:
            self.reference.fill()
            rows = list(session.run_all(self.samples, alone))
        return Score(*(np.array(column, np.float64) for column in zip(*rows, strict=True)))

    def _stream(self, session: Session) -> Iterator[list[Array]]:
        """The outputs on the samples in order, where the model feeds its own state back."""
        fed: dict[int, Array] = {}
        for sample in self.samples:
            outputs = session.run([fed.get(at, values) for at, values in enumerate(sample)])
            fed = {at: outputs[index] for index, at in self.task.state.items()}
            yield outputs

    def _hits(self, index: int, *pair: list[Array]) -> list[float]:
        labels, outputs = self.samples.label(index), [side[0] for side in pair]
        if self.metric:
            return [float(self.metric(side, labels)) for side in pair]
        classes = outputs[0].shape[-1] if outputs[0].ndim else 0
        if labels is None or labels.dtype.kind not in "iu" or classes < 2:
            return []
        wanted = labels.reshape(-1)
        if wanted.size * classes != outputs[0].size:
            return []
        return [float(np.mean(x.reshape(-1, classes).argmax(1) == wanted)) for x in outputs]

    def summary(self, score: Score) -> dict[str, Any]:
        """The figures of result.json, from a detailed score."""
        outputs = []
        for index, tensor in enumerate(self.model.main.outputs):
            own = [i for i, part in enumerate(self.parts) if part.output == index]
            *means, power = score.details[:, index].mean(0).tolist()
            metrics = {k: x for k, x in zip(METRICS, means, strict=True) if not math.isnan(x)}
            sqnr = float(decibels(power, metrics.get("mse", 0.0)))
            entry: dict[str, Any] = {"name": tensor.name, "sqnr_db": sqnr, **metrics}
            if len(own) > 1 or self.task.kinds.get(index, Kind.plain) is not Kind.plain:
                entry["parts"] = {self.parts[i].name: score.part_sqnr_db[i] for i in own}
            outputs.append(entry)
        figures = {
            "mae": score.mae,
            "sqnr_db": float(np.mean([entry["sqnr_db"] for entry in outputs])),
            "worst_output_sqnr_db": score.worst_sqnr_db,
            "samples": len(self.samples),
        }
        if not math.isnan(score.agreement):
            figures["agreement"] = score.agreement
        if score.hits.size:
            figures["top1_float"], figures["top1"] = score.hits.mean(0).tolist()
        return {**figures, "outputs": outputs}


def aligned(expected: Array, actual: Array) -> tuple[Array, Array]:
    """The float values and the errors. No integer holds an infinity or NaN, so those count as 0."""
    if expected.shape != actual.shape:
        if expected.size != actual.size:
            raise UserError(
                f"An output has the shape {list(actual.shape)}, "
                f"where the float model gives {list(expected.shape)}."
            )
        actual = actual.reshape(expected.shape)
    real, error = (np.array(side, np.float64, ndmin=1) for side in (expected, actual))
    with np.errstate(invalid="ignore"):
        error -= real
    if not -FLT_MAX / 2 < error.min(initial=0) <= error.max(initial=0) < FLT_MAX / 2:
        finite = np.abs(real) < FLT_MAX
        error = np.nan_to_num(error, nan=FLT_MAX, posinf=FLT_MAX, neginf=FLT_MAX)
        real, error = np.where(finite, real, 0), np.where(finite, error, 0)
    return real, error


def _details(real: Array, error: Array) -> list[float]:
    """circle-eval-diff's metrics. MAPE leaves out zeros, and top-k goes row by row."""
    if not real.size:
        return [math.nan] * len(METRICS) + [0.0]
    size, nonzero = np.abs(error), real != 0
    mape = 100 * np.mean(size[nonzero] / np.abs(real[nonzero])) if nonzero.any() else 0.0
    rows = [x.reshape(len(x) if x.ndim > 1 else 1, -1) for x in (real, real + error)]
    matches = [_top_match(*rows, k=k) for k in (1, 5)]
    mse, mpeir = np.square(error).mean(), size.max() / (np.ptp(real) or 1)
    return [size.mean(), mse, mape, mpeir, *matches, np.square(real).mean()]


def _top_match(*pair: Array, k: int) -> float:
    if pair[0].shape[1] < k:
        return math.nan
    chosen = []
    for rows in pair:
        last = np.partition(rows, -k, axis=1)[:, [-k]]
        above, ties = rows > last, rows == last
        # Ties go to the lower index.
        chosen.append(above | (ties & (ties.cumsum(1) <= k - above.sum(1, keepdims=True))))
    return float((chosen[0] & chosen[1]).sum(1).mean() / k)
