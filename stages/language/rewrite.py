"""The rewrite stage of experiment=llm."""

from dataclasses import dataclass

from pipeline.config import StageConfig
from pipeline.graph import Model
from pipeline.graph.mode import Q4_0
from pipeline.language.rewrites import shorten_names, to_embedding_lookups, to_gathers
from pipeline.rewrite.base import rewritten
from pipeline.rewrite.composites import inline_composites
from pipeline.rewrite.fusion import matmuls_to_fully_connected
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from pipeline.targets import Target


@dataclass
class LanguageRewrites(StageConfig, Stage):
    """Changes only what the target's kernels need. Accelerators go by the exported patterns."""

    needs = ("model", "target")
    makes = ("model",)

    def run(self, run: Run, model: Model, target: Target) -> Artifacts:
        gathers = Q4_0 in target.kernels.get("GATHER", {})
        rewrites = (
            *[inline_composites] * (gathers or target.format is not model.format),
            matmuls_to_fully_connected,
            to_gathers if gathers else to_embedding_lookups,
            *target.rewrites,
            shorten_names,
        )
        return {"model": rewritten(model, *rewrites)}
