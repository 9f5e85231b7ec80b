"""Picks the target."""

from dataclasses import dataclass

from pipeline.config import TargetConfig, TargetName
from pipeline.graph import Format, Model
from pipeline.run import Run
from pipeline.stage import Artifacts, Stage
from pipeline.targets import circle, litert, onert

_TARGETS = {TargetName.circle: circle, TargetName.litert: litert, TargetName.onert: onert}


@dataclass
class SelectTarget(TargetConfig, Stage):
    needs = ("source",)
    makes = ("target",)

    def run(self, run: Run, source: Model) -> Artifacts:
        by_format = circle if source.format is Format.circle else litert
        target = _TARGETS.get(self.name, by_format).TARGET
        run.record |= {"target": target.name, "runtimes": target.runtimes}
        return {"target": target}
