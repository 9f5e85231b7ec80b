"""Compares a result with the float model that it was made from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.engine.layer_errors import LayerError, layer_errors, matching_layers
from pipeline.engine.work import within
from pipeline.formats.samples import Samples
from pipeline.graph import Model
from pipeline.run.cache import Arrays
from pipeline.run.context import Run

# Enough to rank the layers, at a small share of a run's time.
LAYER_SAMPLES, FEWEST_LAYER_SAMPLES, LAYER_WORK = 8, 2, 1.5e9


@dataclass
class Comparison:
    """Measures a result's error layer by layer, when that is first asked for."""

    run: Run
    reference: Model
    """This float model's inner tensors match the result's, which refinement may have rescaled."""
    result: Model
    samples: Samples | None
    key: str
    """This tells the result from the stage's others in the cache."""

    @cached_property
    def layer_errors(self) -> list[LayerError]:
        """Measure the errors on a few of the samples. The list is empty without any."""
        samples = self.samples
        if samples is None:
            return []

        def measure() -> Arrays:
            few = samples.spread(LAYER_SAMPLES)
            few = within(LAYER_WORK, self.reference, few, FEWEST_LAYER_SAMPLES)
            errors = layer_errors(self.reference, self.result, few)
            return {"figures": np.array([(e.signal, e.mse, e.tae, e.mpeir) for e in errors])}

        figures = self.run.memo(measure, "layer errors", self.key, shared=True)["figures"]
        pairs = matching_layers(self.reference, self.result)
        return [LayerError(*pair, *row) for pair, row in zip(pairs, figures, strict=True)]
