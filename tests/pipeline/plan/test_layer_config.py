"""ONE's layer config JSON."""

import json

import pytest

from pipeline.config import QuantizeConfig
from pipeline.errors import UserError
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.graph import DType, Granularity
from pipeline.plan.scheme import Scheme
from pipeline.targets.circle import Circle
from tests.support.nets import Net, classifier

WIDE = {"dtype": "int16", "granularity": "channel"}


@pytest.fixture
def scheme(tmp_path):
    classifier(tmp_path)

    def scheme(content, model=None, encoding="utf-8", **keys):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "layers.json").write_text(text, encoding=encoding)
        config = QuantizeConfig(quant_config=str(tmp_path / "layers.json"), **keys)
        return Scheme.of(config, model or read_model(tmp_path / "net.tflite"), Circle())

    return scheme


def types(resolved):
    return {name: str(mode.activations) for name, mode in resolved.pins.items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_name_and_names(scheme, encoding):
    layers = [{"name": "stem", **WIDE}, {"names": ["sum", "pool"], "dtype": "INT16"}]
    resolved = scheme({"layers": layers}, encoding=encoding)
    assert types(resolved) == dict.fromkeys(["stem", "sum", "pool"], "int16")


def test_defaults_yield_to_the_keys(scheme):
    content = {
        "default_quantization_dtype": "uint8",
        "default_granularity": "layer",
        "layers": None,
    }
    assert scheme(content).default.granularity is Granularity.layer
    assert (
        scheme(content, granularity=Granularity.channel).default.granularity is Granularity.channel
    )
    wide = {"default_quantization_dtype": "int16"}
    assert scheme(wide).default.activations is DType.int16
    assert scheme(wide, output_model_dtype=DType.uint8).default.activations is DType.uint8


@pytest.mark.parametrize(
    ("names", "alternate", "expected"),
    [(["stem"], ["sum", "gone"], ["stem"]), (["stem", "gone"], ["sum", "pool"], ["sum", "pool"])],
)
def test_the_one_whole_set_of_names_applies(scheme, names, alternate, expected):
    resolved = scheme({"layers": [{"names": names, "alternate": {"v2": alternate}, **WIDE}]})
    assert list(resolved.pins) == expected


def test_any_output_of_a_split_names_it(scheme):
    net = Net()
    parts = net.split(net.input(1, 4), 1, 2)
    model = net.model(*parts)
    first, second = model.main.outputs
    model = model.rewired({first: first.like("a"), second: second.like("b")})
    assert list(types(scheme({"layers": [{"name": "b", **WIDE}]}, model)).values()) == ["int16"]
    with pytest.raises(UserError, match="disagree"):
        scheme({"layers": [{"name": "b", **WIDE}, {"name": "a", "dtype": "uint8"}]}, model)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([{"name": "stme", **WIDE}], "Did you mean 'stem'"),
        ([{"name": "x0", **WIDE}], "inputs and constants are not layers"),
        ([{"names": ["sum", "sum"], **WIDE}], "two settings"),
        ([{"name": "sum", "dtype": "int16", "granularity": "layer"}], "Use channel"),
        ([{"name": "sum", "dtype": "int8"}], "uint8 or int16"),
        ([{"name": "sum", "type": "int16"}], "unknown key type"),
        ([{"name": "sum"}], "sets nothing"),
        ([{"name": None, **WIDE}], "selects nothing"),
        ([{"name": "sum", "alternate": {"a": ["pool"]}, **WIDE}], "has 2 of"),
        ([{"name": "gone", "alternate": {"a": ["lost"]}, **WIDE}], "has 0 of"),
        ({"name": "sum"}, "must be a list"),
    ],
)
def test_bad_entries_are_refused(scheme, layers, message):
    with pytest.raises(UserError, match=message):
        scheme({"layers": layers})


@pytest.mark.parametrize(
    "text", ["", '{"layers": [,]}', '{"layers": [], "layers": []}', "[" * 10**5]
)
def test_broken_json_is_refused(scheme, text):
    with pytest.raises(UserError, match="not valid JSON"):
        scheme(text)
