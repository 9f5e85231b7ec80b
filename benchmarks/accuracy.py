"""Scores results with the independent judge on the corpus's test split, beside the peers."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks import command, corpus
from benchmarks.processes import ours

Rows = Iterator[list[str]]
PLAIN = "solver=none dump.min_sqnr_db=null"
RESULTS = {
    "one uint8": "target=circle",
    "litert-quantizer a8w8": "target=litert solver.levels=[8,16,32]",
    "litert-quantizer a8w4": "target=litert solver.levels=[4,8,16,32] quantize.weight_bits=4",
}
ABLATIONS = {
    "all steps": "",
    "no wide tensors": "refine.wide_tensors=false",
    "no fusion": "refine.fuse=false",
    "no equalization": "refine.equalize=false",
    "calibrated ranges": "refine.ranges=calibrated",
    "percentile ranges": "refine.ranges=percentile",
    "MSE ranges": "refine.ranges=mse",
    "KL ranges": "refine.ranges=kl",
    "no bias correction": "refine.bias_correction=false",
    "nearest rounding": "refine.rounding=false",
    "no step": "refine=none",
}


@cache
def _judged(folder: Path, name: str, job: str, split: str = "test") -> dict[str, float]:
    run = ours(folder, *job.split(), *corpus.overrides(name, folder), "dump.report=false")
    return {**corpus.judged(name, run.model, split), "own_mae": run.result["error"]["mae"]}


def _models(peer: str) -> list[str]:
    return [name for name in corpus.names() if (name, peer) in corpus.baselines()]


def _ratio(folder: Path, name: str, job: str, peer: str, key: str = "mae") -> float:
    return float(_judged(folder, name, job)[key] / corpus.baselines()[name, peer][key])


def _top1(found: dict[str, float]) -> str:
    return f", {found['top1']:.1%}" if "top1" in found else ""


def parity(folder: Path) -> Rows:
    """`experiment=one`: our MAE over ONE's, the wide share, and our own MAE over the judge's"""
    yield ["Model", "uint8", "int16", "Bisection, front", "ONE's", "result.json over the judge"]
    search = "experiment=one solver=bisection solver.side=front"
    for name in _models("one uint8"):
        jobs = {
            f"one {t}": f"experiment=one quantize.output_model_dtype={t}"
            for t in ("uint8", "int16")
        }
        ratios = [f"{_ratio(folder, name, job, peer):.2f}" for peer, job in jobs.items()]
        found = _judged(folder, name, search, "calibration")
        theirs = corpus.baselines().get((name, "one bisection front"))
        share = f"{theirs['wide_mac_share']:.1%}" if theirs else "fails"
        yield [
            name,
            *ratios,
            f"{found['wide_mac_share']:.1%}",
            share,
            f"{found['own_mae'] / found['mae']:.3f}",
        ]


def refined(folder: Path) -> Rows:
    """`solver=none`: our MAE over the peer's, and our top-1"""
    yield [
        "Model",
        "circle, over ONE uint8",
        "litert, over its a8w8",
        "4-bit weights, over its a8w4",
    ]
    for name in corpus.names():
        yield [name] + [
            f"{_ratio(folder, name, f'{PLAIN} {job}', peer):.2f}"
            + _top1(_judged(folder, name, f"{PLAIN} {job}"))
            if name in _models(peer)
            else "the peer fails"
            for peer, job in RESULTS.items()
        ]
    columns = [(f"{PLAIN} {job}", peer, _models(peer)) for peer, job in RESULTS.items()]
    yield ["number of models", *(str(len(names)) for _, _, names in columns)]
    for label, join, key in (
        ("geometric mean", geometric_mean, "mae"),
        ("largest size ratio", max, "bytes"),
    ):
        ratios = (
            [_ratio(folder, name, job, peer, key) for name in names] for job, peer, names in columns
        )
        yield [label, *(f"{join(column):.3f}" for column in ratios)]
    for key in ("wide_mac_share", "wide_activation_share"):
        shares = ([_judged(folder, name, job)[key] for name in names] for job, _, names in columns)
        yield [f"largest `{key}`", *(f"{max(column):.3f}" for column in shares)]


def ablation(folder: Path) -> Rows:
    """`target=circle solver=none` with one step changed: our MAE over ONE's"""
    names = _models("one uint8")
    yield ["Steps", *names, "geometric mean"]
    for label, change in ABLATIONS.items():
        job = f"{PLAIN} target=circle {change}".strip()
        ratios = [_ratio(folder, name, job, "one uint8") for name in names]
        yield [label, *(f"{ratio:.2f}" for ratio in (*ratios, geometric_mean(ratios)))]


def seeds(folder: Path) -> Rows:
    """`target=circle solver=none` with three seeds: our MAE over ONE's"""
    names, means = _models("one uint8"), []
    yield ["Seed", *names, "geometric mean"]
    for seed in range(3):
        job = f"{PLAIN} target=circle" + f" seed={seed}" * bool(seed)
        ratios = [_ratio(folder, name, job, "one uint8") for name in names]
        means.append(geometric_mean(ratios))
        yield [str(seed), *(f"{ratio:.2f}" for ratio in ratios), f"{means[-1]:.3f}"]
    yield ["mean", *[""] * len(names), f"{fmean(means):.3f}"]


def wide(folder: Path) -> Rows:
    """At the error of ONE's cheaper bisection: the wide share, and our test MAE over ONE's"""
    yield ["Model", "ONE", "Default steps", "Error", "The solver alone", "Error", "By seed"]
    borders, rows = "target=circle quantize.input_type=uint8 quantize.output_type=uint8", []
    kinds = [f"{borders} seed={seed}" for seed in range(5)], ["experiment=one solver=sensitivity"]
    for name in _models("one bisection front"):
        sides = (corpus.baselines()[name, f"one bisection {side}"] for side in ("front", "back"))
        theirs = min(sides, key=lambda side: side["wide_mac_share"])
        goal = f"solver.max_error={theirs['calibration_mae']} dump.min_sqnr_db=null"
        found = [[_judged(folder, name, f"{job} {goal}") for job in jobs] for jobs in kinds]
        row = [theirs["wide_mac_share"]]
        for runs in found:
            row += (
                fmean(x["wide_mac_share"] for x in runs),
                fmean(x["mae"] for x in runs) / theirs["mae"],
            )
        rows.append(row)
        shares = " ".join(f"{x['wide_mac_share']:.2f}" for x in found[0])
        yield [name, *(f"{x:.2f}" for x in row), shares]
    joins = sum, sum, geometric_mean, sum, geometric_mean
    totals = zip(joins, zip(*rows, strict=True), strict=True)
    yield ["sum, or geometric mean", *(f"{join(column):.3f}" for join, column in totals), ""]


def defaults(folder: Path) -> Rows:
    """Default settings: the worst output's SQNR, top-1, and the wide share"""
    yield ["Model", "Float top-1", "circle", "Wide", "litert", "Wide"]
    for name in corpus.names():
        row = []
        for target in ("circle", "litert"):
            found = _judged(folder, name, f"target={target}")
            row += (
                f"{found['worst_output_sqnr_db']:.1f} dB{_top1(found)}",
                f"{found['wide_mac_share']:.0%}",
            )
        yield [name, f"{found['top1_float']:.1%}" if "top1" in found else "", *row]


if __name__ == "__main__":
    command.run(__doc__, parity, refined, seeds, ablation, wide, defaults)
