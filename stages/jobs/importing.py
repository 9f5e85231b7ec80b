"""job=import writes an experiment file for each quantize step of a .cfg or a workflow of onecc."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

from pipeline.config.stages import JobConfig
from pipeline.errors import UserError, some
from pipeline.formats.one.onecc import QUANTIZER, read_steps
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage, literal
from pipeline.util.text import printable
from stages.jobs.one_quantize import Translation


@dataclass
class Import(JobConfig, Stage):
    path: str | None = None

    def check(self) -> None:
        if not self.path:
            raise UserError("Set job.path to onecc's .cfg, or to a workflow in JSON.")

    def run(self, run: Run) -> Artifacts:
        path = Path(str(self.path)).expanduser()
        steps = read_steps(path)
        run.reads("job.path", path, travels=False)
        if not (quantizing := [step for step in steps if step.tool == QUANTIZER]):
            raise UserError(
                f"{path} has no {QUANTIZER} step. It has {some(x.tool for x in steps) or 'none'}."
            )
        try:
            translations = list(map(Translation, quantizing))
        except UserError as error:
            raise UserError(f"{path}: {error}") from error
        if others := dict.fromkeys(x.tool for x in steps if x.enabled and x.tool != QUANTIZER):
            run.note(f"{some(others)} is not carried over: go on running it with onecc.")
        if not all(step.enabled for step in quantizing):
            run.note(
                f"[onecc] does not switch {QUANTIZER} on. Its section is imported all the same."
            )
        lines, record = [], run.record.setdefault("import", {})
        for number, translation in enumerate(translations, 1):
            # The prefix keeps a file named one.cfg from extending itself.
            name = "onecc_" + re.sub(r"\W", "_", path.name.partition(".")[0], flags=re.ASCII)
            name += f"_{number}" * (len(translations) > 1)
            content = yaml.safe_dump(
                literal(translation.experiment), sort_keys=False, allow_unicode=True
            )
            run.write(f"{name}.yaml", f"# @package _global_\n{content}")
            record[f"{name}.yaml"] = translation.remarks
            lines += [f"note   {remark}" for remark in translation.remarks]
            lines.append(f"wrote  {run.directory / name}.yaml")
            lines.append(f"       Copy it to conf/experiment/, and run experiment={name}.")
        lines[:0] = [f"note   {note}" for note in run.notes]
        sys.stdout.write("".join(printable(line, keep="") + "\n" for line in lines))
        return {}
