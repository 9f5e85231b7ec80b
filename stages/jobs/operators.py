"""job=operators lists a model's operators, as ONE's circle-operator does."""

import sys
from dataclasses import dataclass

from pipeline.config import JobConfig
from pipeline.errors import UserError
from pipeline.formats.one.listing import list_operators
from pipeline.graph import Model
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage


@dataclass
class ListOperators(JobConfig, Stage):
    codes: bool = True
    names: bool = True
    all_graphs: bool = False

    needs = ("source",)

    def check(self) -> None:
        if not (self.codes or self.names):
            raise UserError("job.codes and job.names are both false. Set one to true.")

    def run(self, run: Run, source: Model) -> Artifacts:
        text = list_operators(
            source, codes=self.codes, names=self.names, all_graphs=self.all_graphs
        )
        run.write("operators.txt", text)
        sys.stdout.write(text)
        return {}
