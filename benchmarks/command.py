"""What the benchmark commands share: their arguments, and tables in Markdown."""

import argparse
import compileall
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.corpus import ROOT

PAGE = ROOT / "docs/benchmarks.md"
Section = Callable[[Path], Iterable[Sequence[str]]]
"""From a scratch folder to the rows of a table, its header first. Its docstring is the title."""


def print_table(rows: Iterable[Sequence[str]]) -> str:
    """Print each row as it comes, and return the whole table."""
    lines = []
    for row in rows:
        rule = "" if lines else "\n|" + "---|" * len(row)
        lines.append(f"| {' | '.join(row)} |{rule}\n")
        print(lines[-1], end="", flush=True)
    return "".join(lines)


def table_in(text: str, section: str) -> re.Match[str]:
    """Find, as group 1, the first table under the heading that names a section."""
    found = re.search(rf"^#.*\(`{section}`\)\n(?:(?![|#]).*\n)*((?:\|.*\n)+)", text, re.MULTILINE)
    return found or sys.exit(f"{PAGE} has no table under a heading that ends in (`{section}`).")


def write_table(section: str, table: str) -> None:
    found = table_in(text := PAGE.read_text(encoding="utf-8"), section)
    PAGE.write_text(text[: found.start(1)] + table + text[found.end(1) :], encoding="utf-8")


def run(description: str | None, *sections: Section) -> None:
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(by_name)}; all by default")
    parser.add_argument("--write", action="store_true", help=f"put the tables into {PAGE.name}")
    arguments = parser.parse_args()
    chosen = arguments.sections or list(by_name)
    if unknown := set(chosen) - set(by_name):
        parser.error(f"there is no section {', '.join(unknown)}")
    for package in ("pipeline", "stages"):
        compileall.compile_dir(ROOT / package, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen:
            print(f"\n{name}: {by_name[name].__doc__}\n")
            table = print_table(by_name[name](Path(folder)))
            if arguments.write:
                write_table(name, table)
