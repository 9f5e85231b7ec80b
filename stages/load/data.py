"""Opens the samples, and holds some back for scoring."""

from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.config.data import DataConfig, DataFormat
from pipeline.errors import UserError
from pipeline.formats.datasets.dataset import note_unscaled, samples_of
from pipeline.formats.datasets.inputs import Inputs
from pipeline.formats.datasets.memory import open_noise
from pipeline.formats.datasets.opening import Request, open_dataset
from pipeline.formats.datasets.preprocessing import Preprocessing
from pipeline.formats.samples import Data, Samples
from pipeline.graph import Model
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from stages.load.holdout import held_back, without_copies
from stages.load.streams import streamed
from stages.load.task import state_of, task_for

# With fewer samples than this, all are needed for the ranges.
FEWEST_TO_SPLIT = 10
# More held-back samples than this add time, and little certainty.
MOST_HELD_BACK = 500
RANDOM_SAMPLES = 64
IMAGE_KEYS = "resize", "scale", "mean", "std"


@dataclass
class LoadData(DataConfig, Stage):
    """This stage opens the `data.*` sets, and splits them for calibration and for scoring."""

    needs = ("model",)
    makes = ("data",)
    borrows = ("model.outputs", "model.state", "quantize.guards")
    unkeyed = ("path", "labels_file", "validation_path", "validation_labels_file")

    def check(self) -> None:
        if not 0 <= self.holdout < 1:
            raise UserError(f"data.holdout is {self.holdout}. Give a share from 0 to below 1.")
        if self.count is not None and self.count < 1:
            raise UserError(f"data.count is {self.count}. Give at least 1, or null for all.")
        if self.format is DataFormat.random and self.path is not None:
            raise UserError("Noise takes no data.path. Use data=random, or give a path alone.")
        Preprocessing.of(self)

    def run(self, run: Run, model: Model) -> Artifacts:
        record = run.record["data"] = {}
        samples, validation = self.open(run, "", model), self.open(run, "validation_", model)
        unused = [key for key in IMAGE_KEYS if getattr(self, key) is not None]
        if unused and samples and not {"images", "random"} & set(record.values()):
            raise UserError(
                f"data.{unused[0]} applies only to a folder of images, and arrays are taken as "
                "they are. Remove the key or set it to null, and preprocess the arrays yourself."
            )
        guards, state = self.borrowed["quantize.guards"], {}
        if guards and (given := samples or validation):
            state = state_of(model, given, self.borrowed["model.state"])
        distinct = [without_copies(x) if x and guards else x for x in (samples, validation)]
        if not state:  # A stream may well repeat a frame.
            if copies := len(samples or ()) - len(distinct[0] or ()):
                run.note(f"{copies} of the samples are copies of others, and were left out.")
            samples, validation = distinct
        if samples and not validation and self.holdout and len(samples) >= FEWEST_TO_SPLIT:
            count = min(max(int(self.holdout * len(samples)), 1), MOST_HELD_BACK)
            last = range(len(samples) - count, len(samples))
            held = last if state else held_back(run, model, samples, count, self.seed)
            validation = samples.picked(held)
            samples = samples.picked(sorted(set(range(len(samples))) - set(held)))
            record["held_back"] = list(validation.indices)
        record["calibration_samples"] = len(samples or ())
        record["validation_samples"] = len(validation or ())
        data = Data(samples, validation)
        if guards and data.scoring:
            data = self.with_task(run, model, data, state)
            if self.format is not DataFormat.random:
                data = replace(data, distinct=sum(len(x or ()) for x in distinct))
        return {"data": data}

    def with_task(self, run: Run, model: Model, data: Data, state: dict[int, int]) -> Data:
        sets = [data.calibration, data.validation]
        sets = [streamed(model, x, state) if x and state else x for x in sets]
        task = task_for(model, next(filter(None, sets)), state, self.borrowed["model.outputs"])
        inputs, outputs = model.main.inputs, model.main.outputs
        run.record["task"] = [
            {"output": outputs[index].name, "kind": kind.name}
            | ({"fed_to": inputs[state[index]].name} if index in state else {})
            for index, kind in task.kinds.items()
        ]
        calibration, validation = (x and replace(x, task=task) for x in sets)
        return Data(calibration, validation)

    def open(self, run: Run, prefix: str, model: Model) -> Samples | None:
        """The data set whose keys start with `prefix`, declared to the cache."""
        text, kind, table = (getattr(self, prefix + k) for k in ("path", "format", "labels_file"))
        if text is None and kind is not DataFormat.random:
            return None
        key, most = f"data.{prefix}path", None if prefix else self.count
        inputs = Inputs(model, run.note)
        if kind is DataFormat.random:
            dataset = open_noise(inputs, most or RANDOM_SAMPLES, self.seed + bool(prefix))
            run.note(
                "The samples are random noise, so ranges and errors say nothing about real inputs. "
                "Set data.path before you use this model."
            )
        else:
            table = table and Path(table).expanduser()
            request = Request(key, text, kind, Preprocessing.of(self), table, most)
            dataset, kind = open_dataset(request, inputs)
            if table:
                run.reads(f"data.{prefix}labels_file", table)
        if dataset.files:
            run.reads(key, Path(text).expanduser(), *dataset.files)
        else:
            run.record["data"][f"{prefix}digest"] = dataset.digest
        run.record["data"][f"{prefix}format"] = kind.name
        run.depends_on(key, kind.name, dataset.digest)
        samples = samples_of(dataset, inputs, most)
        if kind is not DataFormat.images:  # Their scaling is spelled out in the config.
            note_unscaled(dataset, inputs)
        return samples
