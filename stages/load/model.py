"""Reads the model."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.config import StageConfig
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.rewrite.normalize import normalize
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage


@dataclass
class LoadModel(StageConfig, Stage):
    """This stage reads the file as `source`, and makes its plain float form, `model`."""

    makes = ("source", "model")
    borrows = unkeyed = ("model.path",)

    def run(self, run: Run) -> Artifacts:
        path = Path(self.borrowed["model.path"]).expanduser()
        if path.is_file():
            run.reads("model.path", path)
        source = read_model(path, scratch=run.directory)
        run.record["source"] = {"path": str(path), "bytes": path.stat().st_size}
        return {"source": source, "model": normalize(source)}
