"""job=reproduce makes a run's model again from its directory alone."""

import os
import sys
from collections.abc import Mapping
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config import JobConfig
from pipeline.errors import UserError, some
from pipeline.run.context import Run, versions
from pipeline.run.record import read_record
from pipeline.run.runner import resolve, run_stages
from pipeline.stage import Artifacts, Stage, literal
from stages.jobs.trust import foreign_code


@dataclass
class Reproduce(JobConfig, Stage):
    run_path: str | None = None
    inputs_path: str | None = None
    strict: bool = True
    trust_code: bool = False

    def run(self, run: Run) -> Artifacts:
        if not self.run_path:
            raise UserError("job=reproduce needs job.run_path: the directory of a run.")
        directory = Path(self.run_path).expanduser().absolute()
        record = read_record(directory, "job.run_path")
        if "model" not in record:
            raise UserError(f"job.run_path: the run in {directory} wrote no model to reproduce.")
        for key in ("config", "inputs", "versions", "working_directory"):
            if key not in record:
                raise UserError(f"job.run_path: {directory}/result.json has no {key!r}.")
        try:
            config = self.config_of(record, directory, run.config["threads"])
            settings = resolve(config)
            named = list(foreign_code(settings))
        except (OmegaConfBaseException, RecursionError, KeyError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise UserError(f"job.run_path: the run's config is damaged: {reason}") from error
        if named and not self.trust_code:
            raise UserError(
                f"The run in {directory} names code that is not part of circle-quant: "
                f"{some(named)}. If you trust it as you would a script, set job.trust_code=true."
            )

        def compare(key: str, path: Path, digest: str) -> None:
            if (expected := record["inputs"].get(key, {}).get("sha256", digest)) != digest:
                self.differs(
                    run,
                    f"{key} has changed since the run: the hash of {path} was {expected[:12]} "
                    f"and is {digest[:12]}.",
                )

        run.on_input = compare
        # The user's own stages, and the files that they open, are found from where the run began.
        home = Path(record["working_directory"])
        sys.path[:] = map(os.path.abspath, sys.path)  # An entry "" would follow the chdir.
        if self.trust_code and str(home) not in sys.path:
            sys.path.append(str(home))
        with chdir(home if home.is_dir() else Path.cwd()):
            run_stages(config, settings, run)
        try:
            self.confirm(run, record, directory)
        except UserError:
            run.withdraw()
            raise
        return {}

    def config_of(self, record: Mapping[str, Any], directory: Path, threads: object) -> DictConfig:
        """Return the run's config, with each input at the place where it is now."""
        config = OmegaConf.create({**record["config"], "threads": threads})
        for key, entry in record["inputs"].items():
            # A user's stage may declare a file that no key names.
            if isinstance(OmegaConf.select(config, key), str):
                OmegaConf.update(config, key, literal(str(self.locate(key, entry, directory))))
        return config

    def locate(self, key: str, entry: Mapping[str, str], directory: Path) -> Path:
        """Find an input: the run's own copy, the one under job.inputs_path, or the original."""
        original = Path(entry["path"])
        places = [directory / entry["copy"]] if "copy" in entry else []
        if self.inputs_path:
            places.append(Path(self.inputs_path).expanduser().absolute() / original.name)
        present = next((place for place in (*places, original) if place.exists()), None)
        if present is None:
            raise UserError(
                f"{key} was {original}, which is gone. "
                f"Set job.inputs_path to the folder that holds {original.name} now."
            )
        return present

    def confirm(self, run: Run, record: Mapping[str, Any], directory: Path) -> None:
        if "model" not in run.record:
            raise UserError(f"job.run_path: the config of the run in {directory} writes no model.")
        for prefix in ("", "validation_"):
            # The samples of a function have a hash only once it has run.
            before, after = (x.get("data", {}).get(f"{prefix}digest") for x in (record, run.record))
            if before != after:
                self.differs(run, f"The samples of data.{prefix}path have changed since the run.")
        same = run.record["model"]["sha256"] == record["model"]["sha256"]
        run.record["reproduced"] = {"run": str(directory), "identical": same}
        if same:
            run.note(f"The model is that of {directory}, byte for byte.")
            return
        now = versions()
        others = [
            f"{name} {was}" for name, was in record["versions"].items() if now.get(name) != was
        ]
        cause = f"That run had {', '.join(others)}." if others else "The versions are the same."
        self.differs(run, f"The model differs from that of {directory}. {cause}")

    def differs(self, run: Run, text: str) -> None:
        if self.strict:
            raise UserError(f"{text} job.strict=false accepts that.")
        run.note(text)
