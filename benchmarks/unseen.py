"""Scores results on test samples over several seeds: whether a goal holds on data not seen."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import command, corpus
from benchmarks.processes import ours

Rows = Iterator[list[str]]
SEEDS, FEW_SEEDS, FEW = 5, 10, 20
SMALL_MODELS = "resnet8", "resnet8_large", "vww_mobilenet_v1", "kws_ds_cnn", "ad_autoencoder"


def _sqnr_db(folder: Path, case: corpus.Case, samples: Path, *settings: str) -> float:
    """The worst output's plain SQNR on the test samples, or NaN for a refusal."""
    paths = f"model.path={case.model}", f"data.path={samples}"
    try:
        run = ours(folder, *paths, *settings, "dump.report=false", "cache.enabled=false")
    except RuntimeError:
        return np.nan
    return case.sqnr_db(run.model)


def _cells(levels: list[float]) -> list[str]:
    return ["refused" if np.isnan(level) else f"{level:.1f}" for level in levels]


def all_samples(folder: Path, cases: list[corpus.Case]) -> Rows:
    """Default settings"""
    yield ["Model", "Target", *(f"Seed {seed}" for seed in range(SEEDS))]
    for case in cases:
        for target in ("litert", "circle"):
            runs = ((f"target={target}", f"seed={seed}") for seed in range(SEEDS))
            levels = [_sqnr_db(folder, case, case.samples, *settings) for settings in runs]
            yield [case.name, target, *_cells(levels)]


def few_samples(folder: Path, cases: list[corpus.Case]) -> Rows:
    """`solver.min_sqnr_db=30` on samples that each seed draws"""
    yield ["Model", *(f"Seed {seed}" for seed in range(FEW_SEEDS))]
    for case in cases:
        arrays, drawn, levels = dict(np.load(case.samples)), folder / "drawn.npz", []
        for seed in range(FEW_SEEDS):
            picks = np.random.default_rng(seed).permutation(len(arrays["input_0"]))[:FEW]
            np.savez(drawn, **{name: values[picks] for name, values in arrays.items()})
            levels.append(_sqnr_db(folder, case, drawn, "solver.min_sqnr_db=30", f"seed={seed}"))
        yield [case.name, *_cells(levels)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="as for benchmarks.others")
    own = [corpus.Case.beside(path.resolve()) for path in parser.parse_args().models]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        cases = own or [corpus.Case.named(model, scratch) for model in corpus.names()]
        if not own:
            command.print_table(few_samples(scratch, [x for x in cases if x.name in SMALL_MODELS]))
        command.print_table(all_samples(scratch, cases))
