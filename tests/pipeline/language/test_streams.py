"""A language model that runs a layer at a time gives what its signatures do."""

from dataclasses import replace

import numpy as np
import pytest

from pipeline.config.language import LANGUAGE
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.formats.flatbuffer.reader import parse_model
from pipeline.formats.flatbuffer.writer import serialize, write_model
from pipeline.graph import DType, Graph, Model, Tensor
from pipeline.graph.mode import Q4_0
from pipeline.language import stream as streams
from pipeline.language.interface import interface_of
from pipeline.language.program import Program
from pipeline.language.rescaling import measure_factors, rescaled
from pipeline.language.stream import Stream, logits_of
from pipeline.util.mapped import Store
from tests.support.language import TINY, decoded_logits
from tests.support.nets import Net

TEXTS = TINY.texts(3)


def loaded(model):
    return parse_model(serialize(model))


def streamed(model, texts=TEXTS):
    program = Program(loaded(model), TINY.length)
    hidden = Stream.of(program, [*texts], lambda count: np.arange(1, count)).hidden()
    return logits_of(program, np.concatenate(hidden))


@pytest.mark.parametrize(
    "sizes",
    [TINY, replace(TINY, layers=1, tied=False, softcap=3.0), replace(TINY, prefill_logits=True)],
)
@pytest.mark.parametrize("length", [TINY.length, 5])
def test_streams_give_what_decoding_does(tmp_path, sizes, length):
    write_model(sizes.with_cache(), tmp_path / "lm.tflite")
    expected = decoded_logits(tmp_path / "lm.tflite", TEXTS[:, :length])
    for model in (sizes.with_cache(), sizes.plain(), sizes.plain("GATHER", DType.int64)):
        np.testing.assert_allclose(streamed(model, TEXTS[:, :length]), expected, atol=1e-3)


def test_only_what_the_prefill_lacks_is_decoded():
    program = Program(loaded(TINY.with_cache()), TINY.length)
    late = [s for s in program.sites if program.is_decoded(s.cut)]
    assert [op.weights.name for s in late for op in s.products] == [
        *("o1", "gate1", "up1", "down1", "embedding")
    ]
    decoded = program.graph.operators[program.handover :]
    assert not any(op.weights.name.endswith("0") for op in decoded if op.has_weights)
    assert [s.products[0].weights.name for s in program.sites if s.residual] == [
        *("o0", "down0", "o1", "down1")
    ]


def test_activations_on_disk_give_the_same(monkeypatch):
    expected = streamed(TINY.with_cache())
    monkeypatch.setattr(streams, "LANGUAGE", replace(LANGUAGE, held_bytes=0))
    monkeypatch.setattr("pipeline.util.mapped._LEAST_SPILLED_BYTES", 0)
    assert np.array_equal(streamed(TINY.with_cache()), expected)


def test_a_store_moves_to_disk_when_it_is_full(monkeypatch):
    monkeypatch.setattr("pipeline.util.mapped._FILE_BYTES", 2**17)
    arrays = [np.full((100, 100), at, np.float32).T for at in range(8)]
    store = Store(50_000)
    kept = list(map(store.keep, arrays))
    assert np.array_equal(store.product(arrays[3], arrays[2][0]), 6 + arrays[0])
    del store
    assert [x is y for x, y in zip(arrays, kept, strict=True)] == [True] + [False] * 7
    assert np.array_equal(kept, arrays)


@pytest.mark.parametrize("form", ["with_cache", "plain"])
def test_rescaling_keeps_the_function_and_the_tied_table(tmp_path, form):
    model = loaded(getattr(TINY, form)())
    program = Program(model, TINY.length)
    measured = measure_factors(program, [*TINY.texts(40)], dict.fromkeys(program.weights, Q4_0))
    assert measured
    random = np.random.default_rng(0)
    factors = {
        str(at): random.uniform(0.2, 5, site.depth).astype("f4")
        for at, site in enumerate(program.sites)
    }
    changed = rescaled(model, program, factors)
    np.testing.assert_allclose(streamed(changed), streamed(model), atol=2e-3)
    assert len(serialize(changed)) < 1.03 * len(serialize(model))
    # The norms take the factors of the products after them, so only the others need a MUL.
    added = len(changed.graphs[-1 if form == "plain" else 1].operators)
    assert added - len(model.graphs[-1 if form == "plain" else 1].operators) == 2 * TINY.layers + 1
    if form == "plain":
        ids = [TEXTS[:1].astype(np.int32)]
        np.testing.assert_allclose(*(Session(x).run(ids)[0] for x in (changed, model)), atol=2e-3)


def test_other_models_are_refused():
    net, graph = Net(), TINY.plain().main
    extra = replace(graph, inputs=(*graph.inputs, Tensor("pixels", DType.float32, (1, 8))))
    features = Graph(graph.inputs, (graph.operators[-1].data_input,), graph.operators[:-1])
    for model, words in (
        (net.model(net.dense(net.input(1, 8), 4)), "looks no input up"),
        (Model((extra,)), "the input 'pixels'"),
        (Model((features,)), "not logits for each token"),
    ):
        with pytest.raises(UserError, match=words):
            interface_of(model)
