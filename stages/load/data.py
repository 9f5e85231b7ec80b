"""Opens the samples, and holds some back for scoring."""

import random
from dataclasses import dataclass
from pathlib import Path

from pipeline.config import DataConfig
from pipeline.errors import UserError
from pipeline.formats.datasets import open_samples
from pipeline.formats.samples import Data, Samples
from pipeline.graph import Model
from pipeline.run import Run
from pipeline.stage import Artifacts, Stage

# With fewer samples than this, all are needed for the ranges.
FEWEST_TO_SPLIT = 10
# More held-back samples than this add time, and little certainty.
MOST_HELD_BACK = 500


@dataclass
class LoadData(DataConfig, Stage):
    needs = ("model",)
    makes = ("data",)
    unkeyed = ("path", "validation_path")

    def check(self) -> None:
        if not 0 <= self.holdout < 1:
            raise UserError(f"data.holdout is {self.holdout}. Give a share from 0 to below 1.")

    def run(self, run: Run, model: Model) -> Artifacts:
        samples = self.open(run, "path", model)
        validation = self.open(run, "validation_path", model)
        record = run.record["data"] = {}
        if samples and not validation and self.holdout and len(samples) >= FEWEST_TO_SPLIT:
            count = min(max(int(self.holdout * len(samples)), 1), MOST_HELD_BACK)
            order = random.Random(self.seed).sample(range(len(samples)), len(samples))
            validation = samples.picked(sorted(order[:count]))
            samples = samples.picked(sorted(order[count:]))
            record["held_back"] = list(validation.indices)
        record["calibration_samples"] = len(samples or ())
        record["validation_samples"] = len(validation or ())
        return {"data": Data(samples, validation)}

    def open(self, run: Run, key: str, model: Model) -> Samples | None:
        if (text := getattr(self, key)) is None:
            return None
        path = Path(text).expanduser()
        samples = open_samples(path, model)
        run.reads(f"data.{key}", path)
        return samples
