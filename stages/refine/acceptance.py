"""Tries a step of the refinement on the held-back samples.

Those are few, so a step is scored on the noise that it can change, without the other kind to
blur the result. Where the model is small and the verdict close, that noise is drawn several times.
"""

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from enum import Flag, auto
from functools import cache, partial
from typing import Any

import numpy as np

from pipeline.analysis.liveness import divisible
from pipeline.analysis.proxy_outputs import behind_proxies, with_proxy_outputs
from pipeline.config.tuning import TUNING
from pipeline.engine.reference import Reference
from pipeline.engine.score import Scorer
from pipeline.engine.session import Session
from pipeline.engine.work import within, work_of
from pipeline.formats.samples import Samples
from pipeline.graph import FLOAT, Graph, Grid, Model, Tensor
from pipeline.plan.groups import groups_of
from pipeline.plan.recipe import Recipe
from pipeline.rounding.calibrated import weighted_operators
from pipeline.run.cache import Arrays
from pipeline.run.context import Run
from pipeline.util.workers import beside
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
        few = within(TUNING.acceptance_work, recipe.model, few, TUNING.min_acceptance_samples)
        self.scorer = Scorer(with_proxy_outputs(recipe.model), few)
        self.tail, self._making = cache(partial(_tail, few)), threading.Lock()
        work = work_of(recipe.model.main.operators, len(few))
        self.draws = int(np.clip(TUNING.acceptance_work // work, 1, TUNING.acceptance_draws))
        self.steps: list[dict[str, Any]] = []
        self.known: dict[tuple[Recipe, Noise, int], Arrays] = {}
        self.groups = cache(lambda recipe: groups_of(recipe, recipe.scheme.default))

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
        if changed is recipe or self.same_noise(recipe, changed, noise):
            return recipe
        sides = {f"before {name}": recipe, f"after {name}": changed}
        sides = {label: finish(side, label) for label, side in sides.items()}
        share = TUNING.clear_gain if costly else 1.0
        # After a SOFTMAX, one draw says little.
        counts = {Noise.weights: [1], Noise.outputs: [TUNING.output_draws]}
        for draws in counts.get(noise, range(1, self.draws + 1)):
            first, second = (partial(self.errors, x, noise, k, draws) for k, x in sides.items())
            with beside(first) as earlier:
                after, before = second(), earlier()
            old, new = float(before["mae"]), float(after["mae"])
            lead = math.log((new + 1e-30) / (share * old + 1e-30))
            if new == old or abs(lead) * math.sqrt(draws) > TUNING.clear_verdict:
                break
        # Each part of the outputs has a vote too, whatever its size.
        votes = np.log((after["parts"] + 1e-30) / (before["parts"] + 1e-30))
        gains = new < share * old if costly else new <= old
        # Where there was no error, the samples cannot show that a step is harmless.
        kept = bool(old > 0 and gains and (len(votes) == 1 or votes.mean() <= 0))
        errors = {"mae_before": old, "mae_after": new}
        self.steps.append({"name": name, "kept": kept, "noise": noise.name, **errors})
        return changed if kept else recipe

    def same_noise(self, first: Recipe, second: Recipe, noise: Noise) -> bool:
        """Whether two recipes round the same activations alike, and differ in nothing else."""
        if Noise.weights in noise or first.model is not second.model:
            return False
        grids = (self.rounding(recipe, noise, 0).items() for recipe in (first, second))
        ours, theirs = ({t: (grid.dtype, grid.span) for t, grid in side} for side in grids)
        return ours == theirs

    def errors(self, recipe: Recipe, noise: Noise, label: str, draws: int) -> Arrays:
        """The mean errors over some draws of the noise."""
        for draw in range(draws):
            if (recipe, noise, draw) not in self.known:
                measure = partial(self.measure, recipe, noise, draw)
                self.known[recipe, noise, draw] = self.run.memo(measure, label, draw)
        drawn = [self.known[recipe, noise, draw] for draw in range(draws)]
        return {key: np.mean([errors[key] for errors in drawn], 0) for key in drawn[0]}

    def measure(self, recipe: Recipe, noise: Noise, draw: int) -> Arrays:
        if noise is Noise.outputs:
            with self._making:
                scorer = self.tail(recipe.model)
            model = scorer.model
        else:
            model = _with_rounded_weights(recipe) if Noise.weights in noise else recipe.model
            model, scorer = with_proxy_outputs(model), self.scorer
        rounding = {} if noise is Noise.weights else self.rounding(recipe, noise, draw)
        score = scorer.score(Session.simulating(model, None, rounding))
        return {"mae": np.array(score.mae), "parts": np.sqrt(score.noise).mean(0)}

    def rounding(self, recipe: Recipe, noise: Noise, draw: int) -> dict[Tensor, Grid]:
        """Draw the noise anew by nudging each scale, but not an input's, which may be exact."""
        graph, grids = recipe.model.main, dict[Tensor, Grid]()
        rounded = set(graph.activations) - behind_proxies(graph)
        if noise is Noise.outputs:
            rounded = after_the_last_macs(graph)
        for group in self.groups(recipe):
            free = not group.fixed and group.tensors[0] not in graph.inputs
            scale = group.grid.scale * (1 + free * draw / TUNING.jitter_divisor)
            grid = replace(group.grid, scale=scale)
            grids |= {tensor: grid for tensor in group.tensors if tensor in rounded}
        return grids


def _tail(samples: Samples, model: Model) -> Scorer:
    """A scorer for what follows the last weighted operators, on the values that reach it."""
    graph, late = model.main, after_the_last_macs(model.main)
    if samples.task.state or not divisible(graph):
        return Scorer(model, samples)
    operators = [op for op in graph.operators if not op.macs and late.issuperset(op.outputs)]
    made = {tensor for op in operators for tensor in op.outputs}
    read = dict.fromkeys((*(t for op in operators for t in op.operands), *graph.outputs))
    cut = tuple(tensor for tensor in read if not tensor.is_constant and tensor not in made)
    head = Reference(model.calling(replace(graph, outputs=cut)), samples)
    values = dict(zip(samples.indices, head.all_outputs(), strict=True))
    tail = model.calling(Graph(cut, graph.outputs, tuple(operators)))
    return Scorer(tail, replace(samples, read=values.__getitem__))


def _with_rounded_weights(recipe: Recipe) -> Model:
    changes = {}
    for op in weighted_operators(recipe.model):
        if (mode := recipe.resolve(op, recipe.scheme.default)) != FLOAT:
            changes[op] = [recipe.rounded(op, mode).placed_in(op)]
    return recipe.model.replacing(changes)
