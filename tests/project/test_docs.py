"""Follows each page as a reader would, in an empty folder with a model, samples and photos.

Run are the `sh` blocks' commands of the product. A block after a line that holds only a file's
name in backticks and a colon, or that starts with the name as a comment, is saved as that file.
A command whose comment is "fails" must fail.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

from pipeline.compose.loader import DEMO
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.formats.flatbuffer.writer import write_model
from pipeline.graph import Format
from tests.support.language import TINY, saved
from tests.support.shared import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NAME = r"[\w./-]+\.(?:yaml|py|json|csv|txt|cfg)"
BLOCK = re.compile(rf"(?:^`({NAME})`:\n\n)?^```(\w*)\n(?:# ({NAME})\n)?(.*?)^```$", re.M | re.S)
COMMAND = re.compile(r"^(?:python -m pipeline|uv run circle-quant|circle-quant)(?: (.*))?$", re.M)


def furnish(folder):
    shutil.copy(DEMO / "model.circle", folder / "net.circle")
    model = replace(read_model(DEMO / "model.circle"), format=Format.tflite)
    write_model(model, folder / "net.tflite")
    with np.load(DEMO / "samples.npz") as file:
        images, labels = file["image"], file["labels"]
    np.savez(folder / "samples.npz", image=images[:60], labels=labels[:60])
    np.savez(folder / "validation.npz", image=images[60:100], labels=labels[60:100])
    (folder / "photos").mkdir()
    for index, image in enumerate(images[:30]):
        Image.fromarray(np.uint8(255 * image.squeeze())).save(folder / "photos" / f"{index}.png")
    saved(folder)
    np.save(folder / "other.npy", TINY.texts(8, seed=1))
    (folder / "conf/model").mkdir(parents=True)
    (folder / "conf/model/foo.yaml").write_text("path: net.tflite\ndata: samples.npz\n")


def blocks(page):
    for before, language, comment, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        yield before or comment, language, text


def commands(text):
    """Each command's words, and its exit status."""
    lines = COMMAND.findall(text.replace("\\\n", " "))
    # Ray has its own test, inside a network namespace.
    absent = ("launcher=ray",) if find_spec("joblib") else ("launcher=ray", "launcher=joblib")
    matched = [(shlex.split(line, comments=True), int(line.endswith("# fails"))) for line in lines]
    return [pair for pair in matched if not any(word.endswith(absent) for word in pair[0])]


def has_commands(page):
    return any(language == "sh" and commands(text) for _, language, text in blocks(page))


@pytest.mark.parametrize("page", [*filter(has_commands, PAGES)], ids=lambda page: page.name)
def test_the_commands_of_a_page_run(page, cli, tmp_path):
    furnish(tmp_path)
    for name, language, text in blocks(page):
        if name:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, encoding="utf-8")
        for words, status in commands(text) if language == "sh" else ():
            done = cli(*words)
            assert done.returncode == status, f"{shlex.join(words)}\n{done.stderr}"
            assert not status or "Try next:\n  solver.levels=null" in done.stderr
        if page.name == "tutorial.md" and language == "python" and not name:
            assert b"class" in subprocess.check_output([sys.executable, "-c", text], cwd=tmp_path)


@pytest.mark.skipif("TORCH_PYTHON" not in os.environ, reason="needs TORCH_PYTHON with litert-torch")
def test_the_tutorials_export_runs(cli, tmp_path):
    [script] = (text for name, _, text in blocks(ROOT / "docs/tutorial.md") if name == "export.py")
    shutil.copy(DEMO / "samples.npz", tmp_path / "clothes.npz")
    subprocess.run([os.environ["TORCH_PYTHON"], "-c", script], cwd=tmp_path, check=True)
    assert "top-1" in cli("model.path=net.tflite", "data.path=samples.npz").stdout


def test_the_python_page_runs(tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    script = "\n".join(
        text for _, kind, text in blocks(ROOT / "docs/python.md") if kind == "python"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "SQNR" in output
    assert "cannot be met" in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], path
