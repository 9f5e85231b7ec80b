"""Shows progress bars, on a terminal only."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

Item = TypeVar("Item")


@cache
def _display() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    return Progress(console=Console(stderr=True), transient=True)


@contextmanager
def bar(description: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Show a bar, and give the function that advances it. Bars nest."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    display = _display()
    task = display.add_task(description, total=total)
    display.start()
    try:
        yield lambda: display.advance(task)
    finally:
        display.remove_task(task)
        if not display.tasks:
            display.stop()


def track(items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    with bar(description, total) as advance:
        for item in items:
            yield item
            advance()
