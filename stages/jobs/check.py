"""job=check finds the faults of configs without running them."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from pipeline.compose.loader import DEMO, compose_file, typed_overrides
from pipeline.config import CacheConfig, JobConfig
from pipeline.errors import UserError
from pipeline.formats.datasets.detect import names_function
from pipeline.graph import Format, Model
from pipeline.run.cache import Cache
from pipeline.run.context import Run
from pipeline.run.runner import Settings, order, resolve, stage_groups
from pipeline.stage import Artifacts, Stage, make_stage

# These stages only open files, so a check runs them.
_OPENING = ("load", "target", "data")


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    """These input files are not there, so their checks were left out."""

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except (UserError, OSError) as error:
            if str(error) not in self.faults:
                self.faults.append(str(error))

    def examine(self, config: DictConfig, scratch: Run) -> None:
        settings = resolve(config)
        with self.noting():
            Cache(CacheConfig(**settings["cache"]))
        groups, stages = stage_groups(settings), {}
        for group in groups:
            with self.noting():
                stages[group] = make_stage(group, settings)
        if len(stages) == len(groups):
            with self.noting():
                order(stages)
        artifacts: dict[str, Any] = {}
        for group in filter(stages.__contains__, dict.fromkeys([*_OPENING, *stages])):
            stage = stages[group]
            if artifacts.keys() >= set(stage.checks):
                with self.noting():
                    stage.check(**{name: artifacts[name] for name in stage.checks})
                    if group in _OPENING:
                        artifacts |= self._open(group, stage, settings, artifacts, scratch)

    def _open(
        self, group: str, stage: Stage, settings: Settings, artifacts: Artifacts, scratch: Run
    ) -> Artifacts:
        keys = settings["model" if group == "load" else group]
        paths = [keys.get(key) for key in ("path", "validation_path")]
        files = [path for path in paths if path and not names_function(path)]
        if absent := [path for path in files if not Path(path).expanduser().exists()]:
            self.absent += absent
            return {}
        if group == "data" and files == [str(DEMO / "samples.npz")]:
            return {}  # The config leaves its model and samples to the command line.
        if group == "target" and "source" not in artifacts:
            # The model's suffix is enough to choose the target.
            suffix = Path(settings["model"]["path"]).suffix.lower()
            artifacts = {
                "source": Model((), next((f for f in Format if f.value == suffix), Model.format))
            }
        if not artifacts.keys() >= set(stage.needs):
            return {}
        return stage.run(scratch, **{name: artifacts[name] for name in stage.needs})


@dataclass
class Check(JobConfig, Stage):
    paths: list[str] = field(default_factory=list)
    require_files: bool | None = None

    def run(self, run: Run) -> Artifacts:
        by_config: dict[str, Findings] = {}
        for path in self.files() if self.paths else [None]:
            findings = by_config[str(path or "the command line")] = Findings()
            with tempfile.TemporaryDirectory() as folder, findings.noting():
                if path:
                    config = compose_file(path, typed_overrides(run.directory))
                else:
                    config = OmegaConf.create({**run.config, "job": asdict(JobConfig())})
                findings.examine(config, Run(Path(folder)))
            if self.require_files or (self.require_files is None and not path):
                findings.faults += [f"There is no file {name}." for name in findings.absent]
        run.record["check"] = {name: asdict(findings) for name, findings in by_config.items()}
        for name, findings in by_config.items():
            partly = f" (checked without {', '.join(findings.absent)}: not found)"
            if not findings.faults:
                print(f"ok     {name}{partly if findings.absent else ''}")
        if faults := [f"{name}: {fault}" for name in by_config for fault in by_config[name].faults]:
            count = f"{len(faults)} fault{'s' * (len(faults) > 1)}"
            raise UserError("\n".join([f"The check found {count}.", *faults]))
        return {}

    def files(self) -> list[Path]:
        files = []
        for path in (Path(text).expanduser() for text in self.paths):
            if not path.is_dir():
                files.append(path)
                continue
            inside = [
                file
                for file in sorted(path.rglob("*.y*ml"))
                # Neither a root config nor Hydra's own groups are options of the pipeline.
                if file.relative_to(path).parts[0] not in ("config.yaml", "hydra")
                if not file.name.startswith("_")  # A fragment, for other files to include.
            ]
            if not inside:
                raise UserError(f"job.paths: {path} holds no .yaml file.")
            files += inside
        return files
