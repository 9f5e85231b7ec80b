"""Tries a step of the refinement on the held-back samples.

Those are few, so a step is scored on the noise that it can change, without the other kind to
blur the result, and on several draws of that noise where the model is small.
"""

from collections.abc import Callable
from dataclasses import replace
from enum import Flag, auto
from typing import Any

import numpy as np

from pipeline.analysis.proxy_outputs import behind_proxies, with_proxy_outputs
from pipeline.config.tuning import TUNING
from pipeline.engine.probe import work_of
from pipeline.engine.score import Scorer
from pipeline.engine.session import Session
from pipeline.formats.samples import Samples
from pipeline.graph import FLOAT, Grid, Model, Tensor
from pipeline.plan.groups import groups_of
from pipeline.plan.recipe import Recipe
from pipeline.rounding.calibrated import weighted_operators
from pipeline.run.cache import Arrays
from pipeline.run.context import Run
from stages.refine.widening import after_the_last_macs


class Noise(Flag):
    """The roundings that are simulated when a step is scored."""

    activations = auto()
    weights = auto()
    both = activations | weights
    outputs = auto()
    """This noise arises after the last weighted operators, and is measured after any SOFTMAX."""


class Acceptance:
    """Keeps the steps that do not raise the error on the held-back samples, and records all."""

    def __init__(self, run: Run, recipe: Recipe, samples: Samples) -> None:
        self.run = run
        few = samples.spread(TUNING.acceptance_samples)
        self.scorer = Scorer(with_proxy_outputs(recipe.model), few)
        work = work_of(recipe.model.main.operators, len(few))
        self.draws = int(np.clip(TUNING.acceptance_work // work, 1, TUNING.acceptance_draws))
        self.steps: list[dict[str, Any]] = []
        self.known: dict[tuple[Recipe, Noise], Arrays] = {}

    def step(
        self,
        name: str,
        noise: Noise,
        recipe: Recipe,
        changed: Recipe,
        *,
        costly: bool = False,
        finish: Callable[[Recipe, str], Recipe] = lambda recipe, _: recipe,
    ) -> Recipe:
        """Return the `changed` recipe if it is no worse, and otherwise `recipe`.

        A `costly` step adds work at run time, or leaves less room for unusual samples.
        Both sides are measured as `finish` leaves them; it gets a name for each.
        """
        if changed is recipe:
            return recipe
        sides = {f"before {name}": recipe, f"after {name}": changed}
        before, after = (self.errors(finish(x, label), noise, label) for label, x in sides.items())
        # Each part of the outputs has a vote too, whatever its size.
        votes = np.log((after["parts"] + 1e-30) / (before["parts"] + 1e-30))
        old, new = float(before["mae"]), float(after["mae"])
        gains = new < TUNING.clear_gain * old if costly else new <= old
        # Where there was no error, the samples cannot show that a step is harmless.
        kept = bool(old > 0 and gains and (len(votes) == 1 or votes.mean() <= 0))
        errors = {"mae_before": old, "mae_after": new}
        self.steps.append({"name": name, "kept": kept, "noise": noise.name, **errors})
        return changed if kept else recipe

    def errors(self, recipe: Recipe, noise: Noise, label: str) -> Arrays:
        def measure() -> Arrays:
            model = with_proxy_outputs(
                _with_rounded_weights(recipe) if Noise.weights in noise else recipe.model
            )
            scorer = self.scorer
            if noise is Noise.outputs:
                model, scorer = recipe.model, Scorer(recipe.model, scorer.samples)
            draws = [{}] if noise is Noise.weights else self.roundings(recipe, noise)
            scores = [scorer.score(Session.simulating(model, None, x)) for x in draws]
            parts = np.mean([np.sqrt(score.noise) for score in scores], (0, 1))
            return {"mae": np.mean([score.mae for score in scores]), "parts": parts}

        if (recipe, noise) not in self.known:
            self.known[recipe, noise] = self.run.memo(measure, label)
        return self.known[recipe, noise]

    def roundings(self, recipe: Recipe, noise: Noise) -> list[dict[Tensor, Grid]]:
        """Draw the noise anew by nudging each scale, but not an input's, which may be exact."""
        graph = recipe.model.main
        inputs, rounded = set(graph.inputs), set(graph.activations) - behind_proxies(graph)
        if noise is Noise.outputs:
            rounded = after_the_last_macs(graph)
        groups = groups_of(recipe, recipe.scheme.default)
        jitters = {g: not g.fixed and g.tensors[0] not in inputs for g in groups}
        return [
            {
                tensor: replace(g.grid, scale=g.grid.scale * (1 + growth * jitters[g]))
                for g in groups
                for tensor in g.tensors
                if tensor in rounded
            }
            for growth in (draw / TUNING.jitter_divisor for draw in range(self.draws))
        ]


def _with_rounded_weights(recipe: Recipe) -> Model:
    changes = {}
    for op in weighted_operators(recipe.model):
        if (mode := recipe.resolve(op, recipe.scheme.default)) != FLOAT:
            changes[op] = [recipe.rounded(op, mode).placed_in(op)]
    return recipe.model.replacing(changes)
