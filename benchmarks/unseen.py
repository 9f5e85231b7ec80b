"""Scores results on test samples over several seeds: whether a goal holds on data not seen."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import command, corpus
from benchmarks.processes import ours

Rows = Iterator[list[str]]
SEEDS, FEW_SEEDS, FEW = 5, 10, 20
TARGETS = "litert", "circle"
SMALL_MODELS = "resnet8", "resnet8_large", "vww_mobilenet_v1", "kws_ds_cnn", "ad_autoencoder"


def _sqnr_db(folder: Path, case: corpus.Case, samples: Path, *settings: str) -> float:
    """The worst output's plain SQNR on the test samples, or NaN for a refusal."""
    paths = f"model.path={case.model}", f"data.path={samples}"
    try:
        run = ours(folder, *paths, *settings, "dump.report=false", "dump.latency=false")
    except RuntimeError:
        return np.nan
    return case.sqnr_db(run.model)


def _cells(levels: list[float]) -> list[str]:
    return ["refused" if np.isnan(level) else f"{level:.1f}" for level in levels]


def _lowest(folder: Path, cases: list[corpus.Case]) -> Rows:
    yield ["Model", *TARGETS]
    for case in cases:
        runs = ([(f"target={x}", f"seed={seed}") for seed in range(SEEDS)] for x in TARGETS)
        levels = ([_sqnr_db(folder, case, case.samples, *keys) for keys in own] for own in runs)
        yield [case.name, *_cells(list(map(np.min, levels)))]


def unseen(folder: Path) -> Rows:
    """Default settings: the lowest SQNR of any output over five seeds"""
    return _lowest(folder, [corpus.Case.named(name, folder) for name in corpus.names()])


def unseen_public(folder: Path) -> Rows:
    """The same on MediaPipe's models"""
    return _lowest(folder, list(map(corpus.Case.public, corpus.MEDIAPIPE)))


def few_samples(folder: Path) -> Rows:
    """`solver.min_sqnr_db=30` on samples that each seed draws"""
    cases = [corpus.Case.named(name, folder) for name in SMALL_MODELS]
    yield ["Model", *(f"Seed {seed}" for seed in range(FEW_SEEDS))]
    for case in cases:
        arrays, drawn, levels = dict(np.load(case.samples)), folder / "drawn.npz", []
        for seed in range(FEW_SEEDS):
            picks = np.random.default_rng(seed).permutation(len(arrays["input_0"]))[:FEW]
            np.savez(drawn, **{name: values[picks] for name, values in arrays.items()})
            levels.append(_sqnr_db(folder, case, drawn, "solver.min_sqnr_db=30", f"seed={seed}"))
        yield [case.name, *_cells(levels)]


if __name__ == "__main__":
    command.run(__doc__, unseen, unseen_public, few_samples)
