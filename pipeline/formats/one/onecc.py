"""Finds the steps of onecc's files: a .cfg with a section for each tool, or a workflow in JSON."""

import configparser
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import UserError

MOST_BYTES = 2**20
QUANTIZER = "one-quantize"


@dataclass(frozen=True)
class Step:
    """One call of one of ONE's tools."""

    tool: str
    options: Mapping[str, Any]
    from_cfg: bool
    enabled: bool = True


def read_steps(path: Path) -> list[Step]:
    """Read the steps in the order in which the file lists them, or raise a `UserError`."""
    if path.suffix.lower() != ".json":
        return _sections(path)
    try:
        return list(_workflow_steps(json.loads(_text(path))))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    except KeyError as error:
        raise UserError(f"{path} is no onecc workflow: it lacks the key {error}.") from error
    except (TypeError, ValueError) as error:
        raise UserError(f"{path} is no onecc workflow: a value has the wrong type.") from error


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise UserError(f"{path} has over {MOST_BYTES:,} bytes. Give a .cfg or a workflow.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _sections(path: Path) -> list[Step]:
    parser = configparser.ConfigParser(inline_comment_prefixes=("#", ";"))
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    try:
        parser.read_string(_text(path), str(path))
        # Without [onecc], the file is for `one-quantize --config`.
        alone = not parser.has_section("onecc")
        return [
            Step(name, dict(parser[name]), True, parser.getboolean("onecc", name, fallback=alone))
            for name in parser.sections()
            if name.startswith("one-")
        ]
    except (configparser.Error, ValueError) as error:
        raise UserError(f"{path} is no valid .cfg: {' '.join(str(error).split())}") from error


def _workflow_steps(content: Any) -> Iterator[Step]:
    for name in content["workflows"]:
        workflow = content[name]
        if "cfg-reference" in workflow:
            yield from _sections(Path(workflow["cfg-reference"]["path"]).expanduser())
        else:
            for step in (workflow[key] for key in workflow["steps"]):
                yield Step(str(step["one-cmd"]), dict(step["commands"]), from_cfg=False)
