"""A language model's samples, as token ids and as text, and its `.litertlm` bundle."""

import io
import json

import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.formats.flatbuffer.reader import parse_model
from pipeline.formats.flatbuffer.writer import serialize
from pipeline.run.context import Run
from stages.load.tokens import LanguageData
from tests.support.language import TINY, saved

MODEL = parse_model(serialize(TINY.with_cache()))
IDS = np.maximum(TINY.texts(12), 2)
WORDS = " ".join(f"w{token}" for token in IDS.flat)


def opened(path, **keys):
    stage = LanguageData(path=str(path), seed=0, holdout=0, **keys)
    return np.array(stage.run(Run(path.parent), MODEL)["data"].fitted)


def tokenizer(folder, opening=False):
    """Words w0, w1 and so on, with their numbers as ids. w1 may open each sequence."""
    pytest.importorskip("tokenizers", reason="the extra tokenizers is not installed")
    vocabulary = {f"w{token}": token for token in range(TINY.vocabulary)}
    single = [{"SpecialToken": {"id": "w1", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {"w1": {"id": "w1", "ids": [1], "tokens": ["w1"]}}
    template = {"type": "TemplateProcessing", "single": single, "special_tokens": special}
    template["pair"] = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "truncation": {
            "max_length": 8,
            "strategy": "LongestFirst",
            "stride": 0,
            "direction": "Right",
        },
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": template if opening else None,
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder / "tokenizer.json"


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(">u2"),
        lambda x: x.reshape(-1),
        lambda x: x.reshape(3, -1),
        lambda x: x[:, None],
        lambda x: np.pad(x, ((0, 0), (0, 1))),
        lambda x: np.asfortranarray(np.vstack([x, x])),
    ],
)
def test_arrays_of_any_form_give_the_same_sequences(tmp_path, form):
    np.save(tmp_path / "ids.npy", form(IDS))
    assert np.array_equal(opened(tmp_path / "ids.npy"), IDS)


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        (IDS.astype("f4"), "as integers"),
        (IDS[:0], "as integers"),
        (IDS.reshape(2, 6, -1), "as integers"),
        (IDS[:, :1], "two tokens"),
        (IDS + 200, "knows 0 to 255"),
        (IDS - 100, "the token id -"),
    ],
)
def test_other_arrays_are_refused(tmp_path, ids, words):
    np.save(tmp_path / "ids.npy", ids)
    with pytest.raises(UserError, match=words):
        opened(tmp_path / "ids.npy")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_tokenized_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes(WORDS.replace(" ", "\r\n").encode(encoding))
    assert np.array_equal(
        opened(tmp_path / "a.txt", tokenizer=str(tokenizer(tmp_path).parent)), IDS
    )


def test_each_sequence_opens_as_the_tokenizer_opens_one(tmp_path):
    (tmp_path / "a.txt").write_text(WORDS)
    rows = LanguageData(
        path=str(tmp_path / "a.txt"), tokenizer=str(tokenizer(tmp_path, True)), holdout=0
    ).run(Run(tmp_path), MODEL)["data"].fitted  # fmt: skip
    assert {row[0] for row in rows} == {1}
    assert np.array_equal(np.concatenate([row[1:] for row in rows]), IDS.reshape(-1))


@pytest.mark.parametrize(
    ("content", "given", "words"),
    [
        (b"w5 w6", None, "needs data.tokenizer"),
        (b"w5 w6", "a.txt", "no tokenizer.json"),
        (b"w5 w6", "missing.json", "there is no file"),
        (b"caf\xe9", "tokenizer.json", "not UTF-8"),
        (b" \n", "tokenizer.json", "two tokens"),
    ],
)
def test_bad_text_is_refused(tmp_path, content, given, words):
    tokenizer(tmp_path)
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UserError, match=words):
        opened(tmp_path / "a.txt", tokenizer=given and str(tmp_path / given))


class TestBundle:
    @pytest.fixture
    def bundle(self, tmp_path):
        reason = "the extra litertlm is not installed"
        library = pytest.importorskip("litert_lm_builder.litertlm_builder", reason=reason)
        saved(tmp_path)
        (tmp_path / "notes.bin").write_bytes(bytes(range(256)) * 9)
        builder = library.LitertLmFileBuilder()
        builder.add_system_metadata(library.Metadata("author", "someone", library.DType.STRING))
        builder.add_hf_tokenizer(str(tokenizer(tmp_path)))
        for kind in ("VISION_ENCODER", "PREFILL_DECODE"):
            builder.add_tflite_model(str(tmp_path / "lm.tflite"), library.TfLiteModelType[kind])
        builder.add_generic_binary_data(str(tmp_path / "notes.bin"))
        with (tmp_path / "lm.litertlm").open("wb") as file:
            builder.build(file)
        return tmp_path / "lm.litertlm"

    @staticmethod
    def unpacked(path):
        """By the library's own reader: the bundle's keys, and each section's with its bytes."""
        from litert_lm_builder.litertlm_peek import kvp_to_dict, read_litertlm_header

        header, content = read_litertlm_header(str(path), io.StringIO()), path.read_bytes()
        system, listed = header.SystemMetadata(), header.SectionMetadata()
        keys = [kvp_to_dict(system.Entries(i)) for i in range(system.EntriesLength())]
        sections = []
        for x in map(listed.Objects, range(listed.ObjectsLength())):
            assert x.BeginOffset() % 2**14 == 0
            items = [kvp_to_dict(x.Items(i)) for i in range(x.ItemsLength())]
            sections.append((x.DataType(), items, content[x.BeginOffset() : x.EndOffset()]))
        return {key["key"]: key["value"] for key in keys}, sections

    @pytest.mark.parametrize("method", ["experiment=llm", "quantize=QuantizeWeights"])
    def test_only_the_model_changes(self, run, tmp_path, bundle, method):
        (tmp_path / "a.txt").write_text(WORDS)
        budget = bundle.stat().st_size - 250_000
        keys = f"data.path={tmp_path / 'a.txt'}", f"solver.max_bytes={budget}"
        made = run(f"model.path={bundle}", method, *keys * ("llm" in method))
        assert made.path.name == "model.litertlm"
        assert made.result["model"]["bytes"] == made.path.stat().st_size
        assert made.path.stat().st_size <= budget or "llm" not in method
        (old_keys, old), (new_keys, new) = map(self.unpacked, (bundle, made.path))
        old[2] = *old[2][:2], (made.directory / "model.tflite").read_bytes()
        assert new == old
        assert new_keys.pop("uuid") != old_keys.pop("uuid")
        assert new_keys == old_keys
        assert all(
            op.weights.is_quantized for op in made.model.operators if op.code == "EMBEDDING_LOOKUP"
        )

    @pytest.mark.parametrize("size", [10, 40, 200, 20_000, -1])
    def test_a_cut_bundle_is_refused(self, bundle, size):
        with pytest.raises(UserError, match="truncated or corrupt"):
            parse_model(bundle.read_bytes()[:size])
