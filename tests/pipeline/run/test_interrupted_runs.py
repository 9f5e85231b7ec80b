import resource
import signal

import pytest

from pipeline.compose.loader import compose_config
from pipeline.errors import UserError
from pipeline.run.runner import execute
from pipeline.util import files
from tests.support.nets import Net, classifier

# A user's own stage, which makes the process die halfway through the result's bytes.
DYING = """
import os, signal
from dataclasses import dataclass
from stages.dump import result

def write_model(model, path):
    path.write_bytes(b"half a model")
    os.kill(os.getpid(), signal.SIGKILL)

@dataclass
class Dump(result.Dump):
    def run(self, *arguments, **artifacts):
        result.write_model = write_model
        return super().run(*arguments, **artifacts)
"""


def left_in(folder):
    return [path.name for path in folder.iterdir() if "model" in path.name]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "model.txt"
    files.write_text(path, "first")
    files.write_text(path, "old")
    with pytest.raises(KeyboardInterrupt), files.replacing(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_killed_run_leaves_no_model(cli, tmp_path):
    inputs = classifier(tmp_path)
    before = files.sha256(*tmp_path.glob("net.*"))
    (tmp_path / "dying.py").write_text(DYING)
    done = cli(*inputs, "experiment=fast", "dump._target_=dying.Dump", "hydra.run.dir=out")
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert not left_in(tmp_path / "out") and files.sha256(*tmp_path.glob("net.*")) == before


def test_a_full_disk_leaves_no_model(cli, tmp_path):
    net = Net()
    inputs = net.save(tmp_path, net.dense(net.input(1, 512), 256))
    before = files.sha256(*tmp_path.glob("net.*"))

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))

    done = cli(*inputs, "experiment=fast", "hydra.run.dir=out", preexec_fn=limit)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "too large" in done.stderr and "model.tflite" in done.stderr
    assert not left_in(tmp_path / "out") and files.sha256(*tmp_path.glob("net.*")) == before


@pytest.mark.parametrize("given", ["model.tflite", "link.tflite"])
def test_a_run_does_not_overwrite_its_input(given, tmp_path):
    model, data = classifier(tmp_path)
    execute(compose_config([model, data, "experiment=fast"]), tmp_path)
    path = (tmp_path / "net.tflite").replace(tmp_path / "model.tflite")
    (tmp_path / "link.tflite").symlink_to(path)
    before = path.read_bytes()
    with pytest.raises(UserError, match="would overwrite"):
        execute(compose_config([f"model.path={tmp_path / given}", data]), tmp_path)
    assert path.read_bytes() == before
