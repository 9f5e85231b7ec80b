"""Writes Markdown for a pull request, in which users' text stays text."""

import re
from collections.abc import Sequence

from pipeline.util.text import printable

# GitHub cuts a comment at 65,536 characters.
MOST_ROWS = 100
MOST_CHARACTERS = 300


def code(text: str) -> str:
    """Format text as code, where no link, mention or tag is live, also inside a table."""
    if len(text) > MOST_CHARACTERS:
        half = MOST_CHARACTERS // 2
        text = f"{text[:half]}...{text[-half:]}"
    text = printable(text, keep="")
    if text.strip() and not re.search(r"[`|<>\\]", text):
        return f"`{text}`"
    escaped = re.sub(r"[^\w ]|_", lambda match: f"&#{ord(match[0])};", text)
    return f"<code>{escaped}</code>"


def section(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], empty: str) -> str:
    """Write a table under a heading. The cells are Markdown already."""
    table = [header, ["---"] * len(header), *rows[:MOST_ROWS]]
    body = "\n".join(f"| {' | '.join(row)} |" for row in table) if rows else empty
    if len(rows) > MOST_ROWS:
        body += f"\n\nAnd {len(rows) - MOST_ROWS:,} more, which the diff's result.json lists."
    return f"### {title}\n\n{body}\n"
