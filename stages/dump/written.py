"""The result of a run, as the writers of its other files see it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.cache import Arrays
from pipeline.config import DumpConfig
from pipeline.engine.layer_errors import LayerError, layer_errors, matching_layers
from pipeline.formats.samples import Data
from pipeline.graph import Model
from pipeline.plan.solution import Solution
from pipeline.run import Run
from pipeline.targets import Target

# Enough to rank the layers, at a small share of a run's time.
LAYER_SAMPLES = 8


@dataclass
class Written:
    run: Run
    config: DumpConfig
    target: Target
    model: Model
    """The float model as loaded."""
    data: Data
    solution: Solution
    result: Model
    digest: str
    """The SHA-256 of the result's file."""

    @property
    def reference(self) -> Model:
        """The float model whose inner tensors match the result's: refinement rescales some."""
        return self.solution.recipe.model if self.solution.recipe else self.model

    @cached_property
    def layer_errors(self) -> list[LayerError]:
        """On a few of the scoring samples; empty without any."""
        samples = self.data.scoring
        if samples is None:
            return []

        def measure() -> Arrays:
            found = layer_errors(self.reference, self.result, samples.spread(LAYER_SAMPLES))
            return {"figures": np.array([(e.signal, e.mse, e.tae, e.mpeir) for e in found])}

        figures = self.run.memo(measure, "layer errors", self.digest, shared=True)["figures"]
        pairs = matching_layers(self.reference, self.result)
        return [LayerError(*pair, *row) for pair, row in zip(pairs, figures, strict=True)]
