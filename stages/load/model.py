"""Reads the model."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.config import LoadConfig
from pipeline.formats.reader import read_model
from pipeline.run import Run
from pipeline.stage import Artifacts, Stage
from stages.load.normalize import normalize


@dataclass
class LoadModel(LoadConfig, Stage):
    """`source` is the file as it is; `model` is its float form, which the stages work on."""

    makes = ("source", "model")
    unkeyed = ("path",)

    def run(self, run: Run) -> Artifacts:
        path = Path(self.path).expanduser()
        source = read_model(path)
        run.reads("model.path", path)
        run.record["source"] = {"path": str(path), "bytes": path.stat().st_size}
        return {"source": source, "model": normalize(source)}
