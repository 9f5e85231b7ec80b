"""Rewrites the tables of docs/operators.md from the targets' own: python -m docs.make_operators"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pipeline.graph import DType
from pipeline.plan.arithmetic import fixed_grid
from pipeline.targets import Rule, Target, Tie, circle, litert, onert

PAGE = Path(__file__).with_name("operators.md")
MARK = "<!-- Everything below is written by docs/make_operators.py. -->\n"
TIES = {Tie.NONE: "free", Tie.FORWARD: "forward", Tie.BACKWARD: "backward", Tie.BOTH: "both ways"}


def types(rule: Rule, target: Target) -> list[DType]:
    return [dtype for dtype in target.weights if dtype.bits == 8 or rule.wide]


def scale(rule: Rule, target: Target) -> str:
    if rule.fixed:
        grids = (fixed_grid(rule.fixed, dtype) for dtype in types(rule, target))
        return "; ".join(f"1/{1 / grid.scale[0]:g} at {grid.zero_point[0]}" for grid in grids)
    return "whole" if rule.whole else TIES[rule.tie] + ", strict" * rule.strict


def notes(rule: Rule) -> Iterator[str]:
    if rule.int4:
        yield f"4-bit weights under {' and '.join(map(str, rule.int4))} bits"
    if rule.affine:
        yield "exact constants by channel"
    if rule.table is not None:
        yield "8-bit table" + ", by row under 16 bits" * rule.by_row
    if rule.accepts or rule.accepts_wide:
        yield "some forms stay float" + ("" if rule.accepts else " at 16 bits")
    if rule.finest:
        yield "least output scale"


def table(target: Target) -> str:
    groups = defaultdict(list)
    for code, rule in sorted(target.rules.items()):
        listed = ", ".join(map(str, types(rule, target)))
        groups[listed, scale(rule, target), "; ".join(notes(rule))].append(code)
    rows = [("Operators", "Types", "Output scale", "Notes"), ("---",) * 4]
    rows += [(", ".join(codes), *cells) for cells, codes in groups.items()]
    lines = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"\n## `target={target.name}`\n\n{len(target.rules)} operators.\n\n{lines}"


def page() -> str:
    """The written part of the page, and the tables."""
    introduction = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return introduction + MARK + "".join(table(m.TARGET) for m in (circle, litert, onert))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
