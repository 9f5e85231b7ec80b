"""Reads the model."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.config import StageConfig
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.rewrite.normalize import normalize
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from stages.load.shapes import with_fixed_sizes


@dataclass
class LoadModel(StageConfig, Stage):
    """This stage reads the file as `source`, and makes its plain float form, `model`."""

    makes = ("source", "model")
    borrows = ("model.path", "model.input_shapes", "model.batch_size")
    unkeyed = ("model.path",)

    def run(self, run: Run) -> Artifacts:
        path = Path(self.borrowed["model.path"]).expanduser()
        if path.is_file():
            run.reads("model.path", path)
        source = read_model(path, scratch=run.directory)
        run.record["source"] = {"path": str(path), "bytes": path.stat().st_size}
        sizes = self.borrowed["model.input_shapes"], self.borrowed["model.batch_size"]
        return {"source": source, "model": with_fixed_sizes(normalize(source), *sizes)}
