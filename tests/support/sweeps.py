"""A user's own stage for the tests of sweeps: it fails on demand, or records its threads."""

import csv

FAULTY = "-m", "experiment=fast", "+probe=own", "hydra.sweep.dir=out"
STAGE = """
import os, signal, sys
from dataclasses import dataclass
from threadpoolctl import threadpool_info
from pipeline.util import workers
from pipeline.errors import UserError
from pipeline.stage import Stage

@dataclass
class Probe(Stage):
    fault: str = "none"
    needs = makes = ("model",)

    def run(self, run, model):
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "interrupt":
            os.kill(os.getppid(), signal.SIGINT)
            signal.pause()
        if self.fault == "terminate":
            os.kill(os.getppid(), signal.SIGTERM)
            signal.pause()
        if self.fault == "exit":
            sys.exit(3)
        if self.fault == "bug":
            return 1 / 0
        if self.fault != "none":
            raise UserError(self.fault)
        blas = sorted({pool["num_threads"] for pool in threadpool_info()})
        run.record["probe"] = {"threads": workers._threads, "blas": blas}
        return {"model": model}
"""


def write_stage(folder):
    (folder / "own_stage.py").write_text(STAGE)
    (folder / "conf/probe").mkdir(parents=True)
    (folder / "conf/probe/own.yaml").write_text("_target_: own_stage.Probe\nfault: none\n")


def rows_of(folder):
    with (folder / "summary.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
