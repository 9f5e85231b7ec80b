"""Scores a language model as it is deployed: a prompt is prefilled, and the rest is decoded."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipeline.config.language import LANGUAGE
from pipeline.engine.score import decibels
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.graph import Array, Model, Tensor
from pipeline.language.divergence import divergence, log_probabilities
from pipeline.language.interface import Entry, interface_of
from pipeline.language.program import Program
from pipeline.language.stream import Stream, logits_of
from pipeline.language.texts import Texts
from pipeline.rounding.recipes import Memo
from pipeline.run.cache import Arrays
from pipeline.targets import Runtime
from pipeline.util.mapped import Store, release, trim
from pipeline.util.progress import track
from pipeline.util.workers import each

Predict = Callable[[int], Array]
"""Gives the logits at a sample's scored positions."""
_TIMED_RUNS = 4


def scored_positions(count: int) -> Array:
    """The last of a sample's tokens, which have some context before them."""
    return np.arange(max(count - max(count // 4, LANGUAGE.scored_positions), 1), count)


class LanguageScorer:
    """Scores results against one float model, of which a layer at a time is in memory."""

    def __init__(self, model: Model, texts: Texts, memo: Memo) -> None:
        self.texts, self.length = texts.scored, texts.length
        self.program = Program(model, self.length)

        def hidden() -> Arrays:
            rows = Stream.of(self.program, self.texts, scored_positions).hidden()
            return {str(index): values for index, values in enumerate(rows)}

        self._hidden = memo(hidden, "float states", shared=True)
        self.latency: dict[str, Any] = {}
        """The times of the last result that ran on a real runtime."""

    def score(self, result: Model, runtime: Runtime) -> dict[str, Any]:
        """Return the `error` of result.json."""
        predict = self._simulated(result) if runtime.is_simulated else self._run(result, runtime)

        def compare(index: int) -> list[float]:
            expected = logits_of(self.program, self._hidden[str(index)])
            if not np.isfinite(expected).all():
                raise UserError("The float model's logits are not finite on the samples. Mend it.")
            if (actual := predict(index)).shape != expected.shape:
                raise UserError(
                    f"The model scores {actual.shape[-1]} tokens, and the float model "
                    f"{expected.shape[-1]}. Give the float model that it was made from."
                )
            return _sums(expected, actual, self.texts[index])

        indices = range(len(self.texts))
        return _figures(np.array([*track(each(compare, indices), "score", len(indices))]))

    def _simulated(self, result: Model) -> Predict:
        program = Program(result, self.length)
        hidden = Stream.of(program, self.texts, scored_positions).hidden()
        return lambda index: logits_of(program, hidden[index])

    def _run(self, result: Model, runtime: Runtime) -> Predict:
        interface = interface_of(result, self.length)
        prefill, decode, texts = interface.prefill, interface.decode, self.texts
        if prefill.length < max(map(len, texts)):
            raise UserError(
                f"The model reads {prefill.length} tokens at once, and the float model "
                f"{self.length}. Give the float model that it was made from."
            )
        call = self._caller(result, prefill, runtime, "prefill_ms")
        if decode is None:

            def at_once(index: int) -> Array:
                assert prefill.logits
                logits = call(prefill.feed(texts[index]))[prefill.logits]
                return logits.reshape(prefill.length, -1)[scored_positions(len(texts[index]))]

            return at_once

        def prefilled(tokens: Array) -> dict[str, Array]:
            made = call(prefill.feed(tokens[: scored_positions(len(tokens))[0]]))
            return {name: store.keep(made[out]) for name, (_, out) in prefill.caches.items()}

        def decoded(index: int) -> Array:
            assert decode.logits
            tokens, cache, rows = texts[index], caches[index], []
            for at in scored_positions(len(tokens)):
                given = {tensor: cache[name] for name, (tensor, _) in decode.caches.items()}
                made = call(decode.feed(tokens[at : at + 1], at) | given)
                cache = {name: made[out] for name, (_, out) in decode.caches.items()}
                rows.append(made[decode.logits].reshape(-1))
            release()
            return np.array(rows)

        # One signature is loaded at a time, as each packs its own copy of the weights.
        store = Store()
        caches = list(each(prefilled, texts))
        del call
        call = self._caller(result, decode, runtime, "decode_ms")
        return decoded

    def _caller(
        self, model: Model, entry: Entry, runtime: Runtime, label: str
    ) -> Callable[[dict[Tensor, Array]], dict[Tensor, Array]]:
        """Load one entry graph, and time it."""
        trim()
        graph = entry.graph
        session = runtime.load(model.calling(graph))
        first = entry.feed(self.texts[0][: entry.length])
        self._time(session, [first[tensor] for tensor in graph.inputs], label)

        def call(values: dict[Tensor, Array]) -> dict[Tensor, Array]:
            outputs = session.run([values[tensor] for tensor in graph.inputs])
            return dict(zip(graph.outputs, outputs, strict=True))

        return call

    def _time(self, session: Session, inputs: Sequence[Array], label: str) -> None:
        session.use_one_thread()
        seconds = []
        for _ in range(_TIMED_RUNS):
            started = time.perf_counter()
            session.run(inputs)
            seconds.append(time.perf_counter() - started)
        self.latency[label] = 1e3 * min(seconds)


def _sums(expected: Array, actual: Array, tokens: Array) -> list[float]:
    """One sample's sums, in the order in which `_figures` takes them."""
    count, sides = len(expected), [log_probabilities(x) for x in (expected, actual)]
    following = tokens[len(tokens) - count + 1 :]
    losses = [-float(x[np.arange(count - 1), following].sum()) for x in sides]
    # A number added to all of a position's logits changes nothing.
    real, error = (
        x - x.mean(1, keepdims=True) for x in (expected, np.nan_to_num(actual - expected))
    )
    powers = [float(np.square(x).mean(1).sum()) for x in (real, error)]
    agreed = float(np.sum(expected.argmax(1) == actual.argmax(1)))
    absolute = float(np.abs(error).mean(1).sum())
    return [count, count * divergence(*sides), agreed, *losses, *powers, absolute]


def _figures(sums: Array) -> dict[str, Any]:
    count, kl, agreed, float_loss, loss, signal, noise, absolute = sums.sum(0).tolist()
    samples, sqnr = len(sums), float(decibels(signal, noise))
    spread = np.square(sums[:, 1] - kl / count * sums[:, 0]).sum() * samples / max(samples - 1, 1)
    perplexities = (math.exp(min(x / max(count - samples, 1), 700)) for x in (loss, float_loss))
    return {
        "kl": kl / count,
        "kl_standard_error": math.sqrt(spread) / count,
        "agreement": agreed / count,
        **dict(zip(("perplexity", "perplexity_float"), perplexities, strict=True)),
        "mae": absolute / count,
        "sqnr_db": sqnr,
        "worst_output_sqnr_db": sqnr,
        "samples": samples,
        "tokens": int(count),
        "outputs": [{"name": "logits", "sqnr_db": sqnr, "mae": absolute / count}],
    }
