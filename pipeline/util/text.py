"""Makes text from a file safe to show."""


def printable(text: str, keep: str = "\n") -> str:
    """Spell out control characters, which a terminal would obey, other than those to `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
