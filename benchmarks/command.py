"""What the benchmark commands share: their arguments, and tables in Markdown."""

import argparse
import compileall
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.corpus import ROOT

Section = Callable[[Path], Iterable[Sequence[str]]]
"""From a scratch folder to the rows of a table, its header first. Its docstring is the title."""


def print_table(rows: Iterable[Sequence[str]]) -> None:
    for number, row in enumerate(rows):
        print(f"| {' | '.join(row)} |", flush=True)
        if number == 0:
            print("|" + "---|" * len(row))


def run(description: str | None, *sections: Section) -> None:
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(by_name)}; all by default")
    chosen = parser.parse_args().sections or list(by_name)
    if unknown := set(chosen) - set(by_name):
        parser.error(f"there is no section {', '.join(unknown)}")
    for package in ("pipeline", "stages"):
        compileall.compile_dir(ROOT / package, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen:
            print(f"\n{name}: {by_name[name].__doc__}\n")
            print_table(by_name[name](Path(folder)))
