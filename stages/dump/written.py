"""The result of a run, as the writers of its other files see it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipeline.config import DumpConfig
from pipeline.formats.samples import Data
from pipeline.graph import Model
from pipeline.plan.solution import Solution
from pipeline.report.comparison import Comparison
from pipeline.run.context import Run
from pipeline.targets import Target
from pipeline.targets.runtime import Firmware


@dataclass
class Written:
    """A result with everything that its further files are made from."""

    run: Run
    config: DumpConfig
    target: Target
    model: Model
    """The float model after the target's rewrites, against which the result is scored."""
    source_path: Path
    data: Data
    solution: Solution
    result: Model
    comparison: Comparison

    @cached_property
    def firmware(self) -> Firmware | None:
        return self.target.runtime.firmware(self.result)
