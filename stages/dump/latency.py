"""Times the result beside its source, on the target's runtime."""

from contextlib import suppress
from dataclasses import asdict

import numpy as np

from pipeline.errors import UserError
from pipeline.graph import Model
from pipeline.graph.ops import COMPOSITE
from pipeline.plan.costs import Times
from pipeline.run.cache import Arrays
from pipeline.targets.runtime import zeros_for
from stages.dump.written import Written

# Without samples a model is timed on zeros, unless loading it would take longer than the run did.
_LARGEST_UNSAMPLED_BYTES = 2**27


def record_latency(written: Written, source: Model) -> None:
    """Add `latency` to result.json. The figure is cached, so one file has one time in a sweep."""
    run, result, target, samples = written.run, written.result, written.target, written.data.scoring
    recipe = written.solution.recipe
    calls = any(op.subgraphs and op.code != COMPOSITE for op in result.operators)
    if not samples and (
        calls or written.source_path.expanduser().stat().st_size > _LARGEST_UNSAMPLED_BYTES
    ):
        return

    def measure() -> Arrays:
        sample = samples[0] if samples else zeros_for(source.main)
        with suppress(UserError):  # Zeros may be no valid input, or a custom kernel is missing.
            if latency := target.runtime.latency(result, source, sample):
                return {key: np.array(value) for key, value in asdict(latency).items()}
        return {}

    if kept := run.memo(measure, "latency", written.comparison.key, shared=True):
        latency = run.record["latency"] = {key: value.tolist() for key, value in kept.items()}
        if recipe and recipe.scheme.target.for_speed and target.times:
            latency["predicted_ms"] = Times(target.times).total(result, recipe.scheme.target) / 1e3
