"""Rewrites the tables of docs/operators.md from the targets' own: python -m docs.make_operators"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from pipeline.graph import Mode
from pipeline.graph.arithmetic import fixed_grid
from pipeline.targets import Kernel, Target, Tie
from pipeline.targets.circle import Circle
from pipeline.targets.ethos_u import EthosU
from pipeline.targets.litert import LiteRT
from pipeline.targets.onert import Onert
from pipeline.targets.tflm import Tflm

PAGE = Path(__file__).with_name("operators.md")
MARK = "<!-- Everything below is written by docs/make_operators.py. -->\n"
TIES = {Tie.NONE: "free", Tie.FORWARD: "forward", Tie.BACKWARD: "backward", Tie.BOTH: "both ways"}


def scale(row: Mapping[Mode, Kernel]) -> str:
    kernel = next(iter(row.values()))
    if kernel.fixed:
        grids = (fixed_grid(kernel.fixed, mode.activations) for mode in row)
        return "; ".join(f"1/{1 / grid.scale[0]:g} at {grid.zero_point[0]}" for grid in grids)
    return "whole" if kernel.whole else TIES[kernel.tie] + ", strict" * kernel.strict


def notes(row: Mapping[Mode, Kernel]) -> Iterator[str]:
    kernel = next(iter(row.values()))
    if kernel.affine:
        yield "exact constants by channel"
    if kernel.narrow_table:
        yield "8-bit table" + ", by row under 16 bits" * kernel.by_row
    if any(other.accepts for other in row.values()):
        yield "some forms stay float" + ("" if kernel.accepts else " at 16 bits")
    if kernel.slow:
        yield "slow at 8 bits"
    if kernel.finest:
        yield "least output scale"


def table(target: Target) -> str:
    groups = defaultdict(list)
    for code, row in sorted(target.kernels.items()):
        integer = {m: k for m, k in row.items() if m.activations in target.integer_modes}
        usable = (m for m, k in row.items() if m in integer or not (m.is_integer or k.slow))
        modes = ", ".join(map(str, usable))
        groups[
            modes, scale(integer) if integer else "", "; ".join(notes(integer) if integer else ())
        ].append(code)
    rows = [("Operators", "Modes", "Output scale", "Notes"), ("---",) * 4]
    rows += [(", ".join(codes), *cells) for cells, codes in groups.items()]
    lines = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"\n## `target={target.name}`\n\n{len(target.kernels)} operators.\n\n{lines}"


def page() -> str:
    """The written part of the page, and the tables."""
    introduction = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return (
        introduction + MARK + "".join(map(table, (Circle(), LiteRT(), Onert(), Tflm(), EthosU())))
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
