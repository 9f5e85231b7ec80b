"""The target that goes with a model file's format."""

from pipeline.graph import Format, Model
from pipeline.stage import Artifacts, Stage
from pipeline.targets.circle import Circle
from pipeline.targets.litert import LiteRT
from pipeline.targets.target import Target


def target_for(file_format: Format) -> Target:
    return Circle() if file_format is Format.circle else LiteRT()


class Auto(Stage):
    """`target=auto` writes the format that it read."""

    needs = ("source",)
    makes = ("target",)

    def run(self, run: object, source: Model) -> Artifacts:
        return {"target": target_for(source.format)}
