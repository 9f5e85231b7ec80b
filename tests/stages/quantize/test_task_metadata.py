"""A model with MediaPipe's metadata stays fit for its tasks."""

from dataclasses import replace

import flatbuffers
import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.formats.flatbuffer.task_metadata import NAME, normalizations
from pipeline.graph import DType, Grid
from tests.support.nets import Net, save
from tests.support.shared import SHARED, needs_shared


def metadata(mean, std):
    b = flatbuffers.Builder()

    def table(children, options_type=0):
        b.StartObject(8)
        for slot, child in children.items():
            b.PrependUOffsetTRelativeSlot(slot, child, 0)
        b.PrependUint8Slot(0, options_type, 0)
        return b.EndObject()

    def listed(child):
        b.StartVector(4, 1, 4)
        b.PrependUOffsetTRelative(child)
        return b.EndVector()

    options = table({i: b.CreateNumpyVector(np.float32(x)) for i, x in enumerate((mean, std))})
    tensor = table({4: listed(table({1: options}, options_type=1))})
    b.Finish(table({3: listed(table({2: listed(tensor)}))}), b"M001")
    return bytes(b.Output())


def with_metadata(folder, content):
    n = Net()
    model = n.model(n.conv(n.input(1, 4, 4, 3), 4))
    dim = n.random.uniform(-0.3, 0.7, (12, 1, 4, 4, 3))
    return save(folder, replace(model, metadata=((NAME, content),)), {"x0": dim})


@pytest.mark.parametrize("keys", ["experiment=fast", "refine=full", "solver.levels=[weights8]"])
def test_a_uint8_input_takes_plain_pixels(run, tmp_path, keys):
    files = with_metadata(tmp_path, metadata([127.5] * 3, [127.5]))
    outcome = run(*files, keys, "quantize.input_type=uint8")
    assert outcome.model.main.inputs[0].grid == Grid.of(DType.uint8, 1 / 127.5, 128)
    assert outcome.sqnr > 25


@pytest.mark.parametrize(
    ("content", "key"),
    [
        (metadata([0], [255]), "input_type=int8"),
        (metadata([0], [255]), "output_type=uint8"),
        (metadata([124, 116, 104], [58]), "input_type=uint8"),
        (metadata([0], [0]), "input_type=uint8"),
        (metadata([0], [255])[:30], "input_type=uint8"),
    ],
    ids=["int8", "output", "by channel", "no deviation", "damaged"],
)
def test_types_that_tasks_reject_are_refused(run, tmp_path, content, key):
    files = *with_metadata(tmp_path, content), "experiment=fast", f"quantize.{key}"
    with pytest.raises(UserError, match=r"MediaPipe.*follow_metadata=false"):
        run(*files)
    assert run(*files, "quantize.follow_metadata=false").sqnr > 25


@pytest.mark.parametrize("name", ["microcontroller", "npu", "one"])
def test_results_for_other_runtimes_are_not_held_to_it(run, tmp_path, name):
    assert run(*with_metadata(tmp_path, metadata([0], [255])), f"experiment={name}").sqnr > 20


@needs_shared
@pytest.mark.parametrize(
    ("name", "stated"),
    [("face_detection", ([127.5], [127.5])), ("selfie_segmentation", ([0], [255]))],
)
def test_the_metadata_of_real_models_is_read(name, stated):
    assert normalizations(read_model(SHARED / "corpus" / name / "model.tflite")) == {0: stated}
