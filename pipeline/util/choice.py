"""Defines enums that users spell in configs."""

from enum import Enum, EnumType
from typing import Any, Self, cast

from pipeline.errors import UserError


class _AnyCase(EnumType):
    def __getitem__(cls, name: str) -> Any:
        spelled = {key.lower(): key for key in cls.__members__}
        return cls.__members__[spelled[name.strip().lower()]]


class Choice(Enum, metaclass=_AnyCase):
    """The names of this enum match in any letter case, as they do in ONE."""

    def __str__(self) -> str:
        return self.name

    @classmethod
    def parse(cls, text: object, where: str) -> Self:
        try:
            return cast(Self, cls[str(text)])
        except KeyError:
            raise UserError(
                f"{where}: {text!r} is not one of {', '.join(cls.__members__)}."
            ) from None
