"""Reads users' own config files for Hydra, as editors save them."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config import schema
from pipeline.config.migration import migrated_config, migrated_group
from pipeline.errors import UserError
from pipeline.run.record import MOST_LEVELS

Header = dict[str, str | None]


def read_config(
    path: Path, group: str, parse_header: Callable[[str], Header]
) -> tuple[DictConfig, Header]:
    """Read the keys and the header of an option of a config group.

    An experiment needs no `# @package _global_` line, and a model's `data` can hold `data.*` keys.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
        _check_depth(text)
        config = OmegaConf.load(io.StringIO(text))
    except RecursionError:
        raise UserError(f"{path} is nested over {MOST_LEVELS} levels deep.") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        reason = " ".join(str(error).replace('"<file>", ', "").split())
        raise UserError(f"{path} is not valid YAML: {reason}") from error
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror or error}.") from error
    if not isinstance(config, DictConfig):
        raise UserError(f"{path} holds a list. Write `key: value` lines.")
    header, top = parse_header(text), group.partition("/")[0]
    keys: Any = OmegaConf.to_container(config)
    if not header["package"] and top == "model" and isinstance(keys.get("data"), dict):
        # Images need keys beside their path, and `model=NAME` is to be enough.
        keys = {"model": {**keys, "data": keys["data"].pop("path", None)}, "data": keys["data"]}
        header["package"] = "_global_"
    elif not header["package"] and top == "experiment":
        header["package"] = "_global_"
    if header["package"] != "_global_":
        return OmegaConf.create(migrated_group(top, keys)), header
    _refuse_overrides(path, keys)
    if schema().keys() - keys.keys() == {"rewrite"}:  # A whole config, as release 0.1 stored it.
        keys = migrated_config(keys)
    return OmegaConf.create({key: migrated_group(key, keys[key]) for key in keys}), header


def _check_depth(text: str) -> None:
    """Count the levels without recursion, as a YAML loader may overflow its stack."""
    level = 0
    for event in yaml.parse(io.StringIO(text), yaml.SafeLoader):
        level += isinstance(event, yaml.CollectionStartEvent)
        level -= isinstance(event, yaml.CollectionEndEvent)
        if level > MOST_LEVELS:
            raise RecursionError


def _refuse_overrides(path: Path, keys: dict[Any, Any]) -> None:
    """Refuse the command line's spellings, which mean something else in a file."""
    groups = [key for key, blank in schema().items() if isinstance(blank, dict | type)]
    for key, value in keys.items():
        group, dot, rest = str(key).partition(".")
        if dot and group in groups:
            raise UserError(
                f"{path}: write {group}.{rest} as `{rest}:`, indented under `{group}:`."
            )
        if key in groups and not isinstance(value, dict) and "${" not in str(value):
            option = value if isinstance(value, str) else "NAME"
            raise UserError(
                f"{path}: `{group}:` takes keys. To choose an option, write "
                f"`- override /{group}: {option}` under `defaults:`."
            )
