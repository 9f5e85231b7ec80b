"""litert-quantizer, in an environment of its own: it is no dependency of the project."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from benchmarks.corpus import MODELS, ROOT
from benchmarks.processes import Measured, measure
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.formats.flatbuffer.writer import write_model
from pipeline.graph import Signature
from pipeline.rewrite.normalize import normalize

REQUIREMENT = "litert-quantizer==0.11.0"


def environment(name: str, *requirements: str) -> Path:
    """The Python of an environment that is made once. pip compiles what it installs."""
    home = MODELS / "environments" / name
    if not (done := home / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run(
            [home / "bin" / "pip", "install", "-qq", *(requirements or [name])], check=True
        )
        done.touch()
    return home / "bin" / "python"


@cache
def prepared(model: Path, folder: Path) -> Path:
    """The peer needs a static batch, plain float weights and a signature. This is not timed."""
    source = normalize(read_model(model))
    static = source.rewired({t: replace(t, shape_signature=None) for t in source.tensors})
    inputs = {f"input_{i}": i for i in range(len(source.main.inputs))}
    outputs = {f"output_{i}": i for i in range(len(source.main.outputs))}
    path = Path(tempfile.mkdtemp(dir=folder)) / "float.tflite"
    write_model(replace(static, signatures=(Signature("main", 0, inputs, outputs),)), path)
    return path


def peer(folder: Path, recipe: str, model: Path, *samples: Path) -> Measured:
    script = ROOT / "benchmarks" / "peer_script.py"
    command = environment(REQUIREMENT), "-P", script, recipe, model, *samples
    return measure(command, Path(tempfile.mkdtemp(dir=folder)))
