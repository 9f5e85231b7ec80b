"""Runs Circle results on onert, and scores those for an NPU."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import command, corpus
from benchmarks.processes import ours
from pipeline.compose.loader import DEMO
from pipeline.engine.onert_interpreter import OnertInterpreter
from pipeline.engine.score import decibels
from pipeline.engine.session import Session
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.graph import Array, Model
from pipeline.rewrite.normalize import normalize

Rows = Iterator[list[str]]
TINY = "resnet8", "vww_mobilenet_v1", "kws_ds_cnn", "ad_autoencoder"


def _sqnr_db(case: corpus.Case, result: Session | OnertInterpreter) -> float:
    """The plain SQNR of the first output on the test samples."""
    samples = [list(sample) for sample in zip(*case.test, strict=True)]
    source = Session.simulating(normalize(read_model(case.model)))
    exact, found = (np.array([x.run(sample)[0] for sample in samples]) for x in (source, result))
    return float(decibels(np.square(exact).sum(), np.square(found - exact).sum()))


def _demo() -> corpus.Case:
    """The demo has no test split, so it is scored on its own samples."""
    model, stored = next(DEMO.glob("*.circle")), np.load(DEMO / "samples.npz")
    images: Array = next(stored[key] for key in stored if key != "labels").astype(np.float32)
    shape = read_model(model).main.inputs[0].shape
    return corpus.Case("demo", model, DEMO / "samples.npz", [images.reshape(-1, *shape)])


def _transposes(model: Model) -> str:
    return str(sum(op.code == "TRANSPOSE" for op in model.operators))


def onert(folder: Path) -> Rows:
    """Default settings: SQNR in the simulation and on onert, and the speed over float there"""
    yield ["Model", "circle, simulated", "On onert", "Speed", "onert, on onert", "Speed"]
    for case in (_demo(), *(corpus.Case.named(name, folder) for name in TINY)):
        row = [case.name]
        for target in ("circle", "onert"):
            run = ours(folder, *case.keys, f"target={target}")
            simulated = [Session.simulating(read_model(run.model))] * (target == "circle")
            for result in (*simulated, OnertInterpreter(run.model.read_bytes())):
                row.append(f"{_sqnr_db(case, result):.1f} dB")
            row.append(f"{run.result['latency']['speedup']:.2f}")
        yield row


def npu(folder: Path) -> Rows:
    """`experiment=npu` with three seeds: plain SQNR on the test samples, and the wide share"""
    yield ["Model", "Seed 0", "Seed 1", "Seed 2", "In 8 bits", "TRANSPOSEs"]
    cases = [corpus.Case.named(name, folder) for name in ("tinybert", "deit_tiny")]
    for case in (*cases, corpus.Case.public("minilm"), corpus.Case.public("resnet18", ".circle")):
        row = [case.name]
        for seed in range(3):
            run = ours(folder, *case.keys, "experiment=npu", f"seed={seed}", "dump.report=false")
            sqnr = _sqnr_db(case, Session.simulating(read_model(run.model)))
            row.append(f"{sqnr:.1f} dB, {run.result['cost']['wide_mac_share']:.0%}")
        narrow = "solver=none", "solver.levels=[8]", "dump.min_sqnr_db=null", "dump.report=false"
        if case.model.suffix == ".circle":
            result = read_model(ours(folder, *case.keys, "experiment=npu", *narrow).model)
            counts = (_transposes(x) for x in (result, read_model(case.model)))
            row += f"{_sqnr_db(case, Session.simulating(result)):.1f} dB", " of ".join(counts)
        yield [*row, "", ""][:6]


if __name__ == "__main__":
    command.run(__doc__, onert, npu)
