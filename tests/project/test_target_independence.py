"""Code asks a target what it can do, and never which target or format it is."""

import ast

import pytest

from tests.support.shared import ROOT

MAY_NAME = "pipeline/targets/", "pipeline/formats/", "pipeline/graph/"
CLASSES = {"Circle", "LiteRT", "Onert"}


def mentions(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute):
            text = ast.unparse(node)
            if node.attr in CLASSES or text.split(".")[-2:] in (
                ["Format", "circle"],
                ["Format", "tflite"],
            ):
                yield text
        elif isinstance(node, ast.alias) and node.name in CLASSES:
            yield node.name


@pytest.mark.parametrize("code", ["x is Format.circle", "from a import Onert as b", "a.LiteRT()"])
def test_a_mention_is_seen(code):
    assert list(mentions(code))


def test_no_other_source_file_names_a_format_or_a_target_class():
    paths = [path for package in ("pipeline", "stages") for path in ROOT.glob(f"{package}/**/*.py")]
    others = [p for p in paths if not p.relative_to(ROOT).as_posix().startswith(MAY_NAME)]
    assert others
    assert [(p, name) for p in others for name in mentions(p.read_text("utf-8"))] == []
