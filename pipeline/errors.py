"""Defines the one error that ends a run with a message instead of a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice


class UserError(Exception):
    """The user's input is at fault. The message says what is wrong and what to do."""


def some(names: Iterable[object], most: int = 8) -> str:
    """Join the first `most` names with commas."""
    first = [str(name) for name in islice(names, most + 1)]
    return ", ".join(first[:most]) + (", ..." if len(first) > most else "")


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the closest known names, or nothing."""
    close = get_close_matches(name, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def installing(extra: str) -> str:
    """Return the sentence that says how to get an optional dependency."""
    return f'In the checkout: pip install ".[{extra}]"'
