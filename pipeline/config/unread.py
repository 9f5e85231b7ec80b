"""Finds the keys of a group that are set, and refuses those that a stage does not read."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from pipeline.errors import UserError

# A group's option sets these, or the top-level `seed` does.
_NOT_SETTINGS = "_target_", "enabled", "searches", "seed"


def changed_keys(values: Mapping[str, Any], kind: type) -> list[str]:
    """List the keys of a group whose values differ from their defaults in `kind`."""
    return [
        name
        for name, default in asdict(kind()).items()
        if name not in _NOT_SETTINGS and str(values.get(name, default)) != str(default)
    ]


def refuse_unread(group: str, values: Mapping[str, Any], kind: type, read: Collection[str]) -> None:
    """Raise a `UserError` if a language model's stage is given a key outside `read`."""
    if unread := [name for name in changed_keys(values, kind) if name not in read]:
        raise UserError(
            f"{group}.{unread[0]} has no effect on a language model. "
            f"Of the keys of {group}, it takes {', '.join(read) or 'none'}."
        )
