"""Refuses the keys that are set, where a language model's stage reads only some of its group."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from pipeline.errors import UserError

# A group's option sets these, or the top-level `seed` does.
_NOT_SETTINGS = "_target_", "enabled", "searches", "seed"


def refuse_unread(group: str, values: Mapping[str, Any], kind: type, read: Collection[str]) -> None:
    """Raise a `UserError` if a key outside `read` differs from its default in `kind`."""
    for name, default in asdict(kind()).items():
        if name not in (*read, *_NOT_SETTINGS) and str(values.get(name, default)) != str(default):
            raise UserError(
                f"{group}.{name} has no effect on a language model. "
                f"Of the keys of {group}, it takes {', '.join(read) or 'none'}."
            )
