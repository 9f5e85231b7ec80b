"""Measures what each weight, in each of its modes, adds to the divergence of the next token.

Each weight is rounded alone, in its narrowest mode, and that trial runs to the logits beside the
float model. All trials go through the model together. The weight's other modes are taken to cost
in proportion to the error that they leave in its output.
"""

from collections.abc import Sequence

import numpy as np

from pipeline.analysis.weights import address
from pipeline.config.language import LANGUAGE
from pipeline.graph import Array
from pipeline.graph.mode import Compute
from pipeline.language.divergence import divergence, log_probabilities
from pipeline.language.estimates import input_error, some_rows, weight_error
from pipeline.language.moments import moments_of
from pipeline.language.options import Options
from pipeline.language.rounding import EarlyWeights, as_floats, compensated, decoded
from pipeline.language.stream import Stream, advance, logits_of, spread_positions
from pipeline.language.texts import some_of
from pipeline.plan.weights import kept_in
from pipeline.rounding.gptq import Compensator
from pipeline.util.mapped import Store
from pipeline.util.progress import track
from pipeline.util.workers import each


def divergences(
    early: EarlyWeights, texts: Sequence[Array], known: Options, *, compensate: bool
) -> dict[int, Array]:
    """For each weight, the divergence that each of its modes adds."""
    program, options, store = early.program, known.modes, Store()
    exact = Stream.of(program, some_of(texts, LANGUAGE.survey_tokens), decoded)
    # A rounding does better on the samples that it was fitted to, so trials take others.
    tried = some_of(texts, LANGUAGE.trial_tokens, offset=1)
    base = Stream.of(program, tried, spread_positions(LANGUAGE.trial_share))
    trials: dict[int, Stream] = {}
    errors = {key: np.zeros(len(modes)) for key, modes in options.items()}
    measured: dict[int, float] = {}
    head = address(program.head.weights)

    def start_trial(key: int, compensator: Compensator | None) -> None:
        weights, modes = program.weights[key], options[key]
        rows = some_rows(weights.values)
        importance = compensator.importance[0] if compensator else None
        errors[key] += [weight_error(rows, mode, importance) for mode in modes]
        narrow = modes.index(known.usual(key))
        if errors[key][narrow] > 0:
            made = compensated(weights, modes[narrow], compensator if compensate else None)
            # Lookups and the head take integers as they are. A kernel would round its input too.
            direct = key in program.tables or key == head
            made = kept_in(
                store if key in program.early or direct else Store(),
                made if direct else as_floats(made),
            )
            trials[key], measured[key] = base.fork({key: made}), errors[key][narrow]

    for key in (key for key in options if key in program.early):
        start_trial(key, early.compensator(key))
    for site in track(program.sites, "sensitivity", len(program.sites)):
        advance([exact], site)
        if program.is_narrow(site):
            advance([base, *trials.values()], site)
            for key, trial in trials.items():  # Weights that lie behind are no longer needed.
                trial.weights = trial.weights if site.cut <= program.last_use[key] else {}
        keys = [key for op in site.products if (key := address(op.weights)) in options]
        if own := [key for key in keys if key not in program.early]:
            compensator = moments_of(site, exact).compensator()
            for key in own:
                start_trial(key, compensator)
        inputs = np.concatenate([exact.inputs(at, site) for at in range(len(exact.states))[:4]])
        for key in keys if program.model.format.rounds_hybrid_inputs else ():
            rounds = np.array([mode.compute is Compute.dynamic for mode in options[key]])
            errors[key] += rounds * input_error(some_rows(program.weights[key].values), inputs)

    def predicted(stream: Stream) -> Array:
        hidden = np.concatenate(stream.hidden())
        return log_probabilities(logits_of(program, hidden, stream.weights))

    expected = predicted(base)
    found = each(lambda trial: divergence(expected, predicted(trial)), [*trials.values()])
    gains = {key: kl / measured[key] for key, kl in zip(trials, found, strict=True)}
    return {key: errors[key] * gains.get(key, 0.0) for key in options}
