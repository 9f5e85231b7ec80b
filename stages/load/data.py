"""Opens the samples, and holds some back for scoring."""

from dataclasses import dataclass, fields, replace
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
from pipeline.language.interface import has_kv_cache
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from stages.load.holdout import check_split, held_back, held_count, without_copies
from stages.load.streams import streamed
from stages.load.task import state_of, task_for

RANDOM_SAMPLES = 64
_EVALUATE = "stages.jobs.evaluate.Evaluate"
IMAGE_KEYS = "resize", "scale", "mean", "std"


@dataclass
class LoadData(DataConfig, Stage):
    """This stage opens the `data.*` sets, and splits them for calibration and for scoring."""

    needs = ("model",)
    makes = ("data",)
    borrows = ("model.outputs", "model.state", "quantize.guards", "job._target_")
    unkeyed = ("path", "labels_file", "validation_path", "validation_labels_file", "job._target_")

    def check(self) -> None:
        check_split(self)
        if self.format is DataFormat.random and self.path is not None:
            raise UserError("Noise takes no data.path. Use data=random, or give a path alone.")
        Preprocessing.of(self)

    def run(self, run: Run, model: Model) -> Artifacts:
        if self.tokenizer or (has_kv_cache(model) and str(self.path).lower().endswith(".npy")):
            return self.tokens(run, model)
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
        if samples and not validation and (count := held_count(len(samples), self.holdout)):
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

    def tokens(self, run: Run, model: Model) -> Artifacts:
        """Scoring a language model takes no other stage, and so needs no experiment."""
        if self.borrowed["job._target_"] != _EVALUATE:
            raise UserError(
                "Tokens and text are the samples of a language model. Add experiment=llm."
            )
        from stages.load.tokens import LanguageData

        stage = LanguageData(**{field.name: getattr(self, field.name) for field in fields(self)})
        stage.check()
        return stage.run(run, model)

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
