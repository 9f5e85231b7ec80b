"""Defines what a stage is, and makes one from its config group."""

import dataclasses
import inspect
import re
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from types import MappingProxyType
from typing import Any, ClassVar, TypeVar, cast

from hydra.utils import get_class
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.errors import UserError, suggestion

Artifacts = Mapping[str, Any]
Made = TypeVar("Made")


class Stage:
    """A stage makes artifacts from artifacts. One that needs what it makes revises it.

    The keys of its config group are the arguments of its class.
    """

    needs: ClassVar[tuple[str, ...]] = ()
    makes: ClassVar[tuple[str, ...]] = ()
    checks: ClassVar[tuple[str, ...]] = ()
    """These are the artifacts that `check` needs."""
    borrows: ClassVar[tuple[str, ...]] = ()
    """It reads these keys of other groups, such as "solver.levels", or these whole groups."""
    borrowed: Mapping[str, Any] = MappingProxyType({})
    """The runner puts the values of the `borrows` keys here before it calls `check`."""
    unkeyed: ClassVar[tuple[str, ...]] = ()
    """The cache ignores these keys, such as paths: it goes by the files given to `Run.reads`."""
    cacheable: ClassVar[bool] = False
    """A user's stage sets this if its result follows from its needs, its config, its class's file
    and what it declares to `Run.reads`. Otherwise nothing that comes from it is cached."""

    def check(self, *args: Any, **artifacts: Any) -> None:
        """Refuse a bad config. Called with the artifacts in `checks` as soon as they exist."""

    def run(self, *args: Any, **artifacts: Any) -> Artifacts:
        """Return the artifacts in `makes`, given the Run and those in `needs` by name."""
        raise NotImplementedError


def make_stage(group: str, settings: Mapping[str, Any]) -> Stage:
    """Instantiate the `_target_` of one group of a resolved config."""
    name = settings[group]["_target_"]
    try:
        kind = get_class(name)
    except (ImportError, ValueError) as error:
        reason = str(error).splitlines()[0] + (f" {error.__cause__}" if error.__cause__ else "")
        raise UserError(f"{group}._target_: {reason}") from error
    if not issubclass(kind, Stage):
        raise UserError(f"{group}._target_: {name} is not a pipeline.stage.Stage.")
    stage = instantiate(kind, group, settings[group])
    stage.borrowed = {key: reduce(getitem, key.split("."), settings) for key in kind.borrows}
    return stage


def instantiate(kind: type[Made], group: str, values: Mapping[str, Any]) -> Made:
    """Make an object from a group's keys. A dataclass has the keys and their types checked."""
    keys = list(inspect.signature(kind).parameters)
    given = {k: v for k, v in values.items() if k in keys or k not in ("_target_", "enabled")}
    if not dataclasses.is_dataclass(kind):
        try:
            inspect.signature(kind).bind(**given)
        except TypeError as error:
            raise UserError(f"{group}: {values['_target_']} {error}.") from error
        return kind(**given)
    if unknown := [key for key in given if key not in keys]:
        raise unknown_key(f"{group}.{unknown[0]}", keys)
    typed = OmegaConf.structured(kind)
    try:
        typed.merge_with(literal(given))
        return cast(Made, OmegaConf.to_object(typed))
    except OmegaConfBaseException as error:
        raise config_error(error, f"{group}.") from error


def literal(value: Any) -> Any:
    """Escape resolved values, so that OmegaConf does not resolve them again."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def unknown_key(key: str, allowed: list[str]) -> UserError:
    shown = [name for name in allowed if name != "_target_"]
    return UserError(
        f"There is no key {key}.{suggestion(key.rpartition('.')[2], shown)} "
        f"The keys there are: {', '.join(shown)}."
    )


def config_error(error: OmegaConfBaseException, prefix: str = "") -> UserError:
    """Word OmegaConf's complaint in a line or two, with what is allowed."""
    key, parent = prefix + str(error.full_key), error.parent_node
    if isinstance(error, KeyError | AttributeError) and isinstance(parent, DictConfig):
        return unknown_key(key, list(map(str, parent)))
    return UserError(f"{key}: {str(error).splitlines()[0]}")
