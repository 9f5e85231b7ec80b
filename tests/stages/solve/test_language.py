"""experiment=llm from end to end, on a tiny model in the form of litert-torch's exports."""

from dataclasses import replace

import numpy as np
import pytest

from pipeline.config.tuning import TUNING
from pipeline.errors import UserError
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.graph import DType
from pipeline.language import rounding
from tests.support.language import TINY, divergence, saved

B32 = "solver.levels=[dynamic4_b32]"


@pytest.fixture
def files(tmp_path):
    return saved(tmp_path)


def unseen(outcome):
    return divergence(outcome.directory.parent / "lm.tflite", outcome.path)


def test_calibration_beats_the_nearest_rounding(run, files):
    nearest, rounded, full = (
        unseen(run(*files, B32, *keys)) for keys in (["refine=none"], ["refine.equalize=false"], [])
    )
    assert full < rounded < 0.5 * nearest


def test_a_budget_is_spent_and_each_weight_is_stored_once(run, files):
    with pytest.raises(UserError, match=r"out of reach.* takes (\d+) bytes") as refusal:
        run(*files, "solver.max_bytes=1000")
    least, errors = int(str(refusal.value).split()[-2]), []
    for budget in (least, least + 12_000, least + 28_000):
        made = run(*files, f"solver.max_bytes={budget}")
        assert budget - 5000 < made.path.stat().st_size <= budget
        errors.append(unseen(made))
    assert errors[2] < 0.6 * errors[0]
    weights = [op.weights for op in made.model.operators if op.has_weights]
    assert all(tensor.is_quantized for tensor in weights)
    assert len({id(tensor.data) for tensor in weights}) == 7 * TINY.layers + 1


def test_the_weights_that_matter_least_stay_narrow(run, tmp_path):
    model = TINY.with_cache()
    # With so little of it added to the hidden state, the first MLP hardly matters.
    quiet = [op.weights for op in model.operators if op.layout and op.weights.name == "down0"]
    files = saved(tmp_path, model.rewired({x: replace(x, data=x.data / 100) for x in quiet}))
    size = run(*files, "solver.levels=[dynamic8]").path.stat().st_size
    made = run(*files, "solver.levels=[dynamic4_b32,dynamic8]", f"solver.max_bytes={size - 15000}")
    narrow = {op.weights.name for op in made.model.operators if op.layout and op.weights.block}
    assert narrow == {"gate0", "up0", "down0"}


def test_the_figures_are_those_of_the_deployed_file(run, files, tmp_path):
    np.save(tmp_path / "held.npy", held := TINY.texts(6, seed=2))
    made = run(*files, f"data.validation_path={tmp_path / 'held.npy'}", "dump.report=true")
    error = made.result["error"]
    assert error["kl"] == pytest.approx(
        divergence(tmp_path / "lm.tflite", made.path, held), rel=0.05
    )
    assert (error["tokens"], error["split"]) == (6 * (TINY.length - 1), "held-back")
    assert 0.8 < error["agreement"] <= 1
    assert error["perplexity"] == pytest.approx(error["perplexity_float"], rel=0.1)
    assert made.result["latency"].keys() == {"prefill_ms", "decode_ms"}
    assert "KL divergence" in (made.directory / "report.html").read_text()
    scored = run(
        *("job=evaluate", files[1], f"data.path={tmp_path / 'held.npy'}"),
        f"job.quantized_path={made.path}",
    )
    assert scored.result["error"]["kl"] == pytest.approx(error["kl"], rel=1e-3)


def test_a_goal_is_met_with_few_bytes(run, files):
    small, large = (run(*files, f"solver.levels=[{x}]") for x in ("dynamic4_b64", "dynamic8"))
    goal = (unseen(small) * unseen(large)) ** 0.5
    made = run(*files, f"solver.max_kl={goal}")
    assert made.result["error"]["kl"] <= goal
    assert unseen(made) < 1.2 * goal
    assert small.path.stat().st_size < made.path.stat().st_size < large.path.stat().st_size
    with pytest.raises(UserError, match="max_kl=1e-06 is out of reach"):
        run(*files, "solver.max_kl=1e-6")
    wide = run(*files, "solver.max_kl=1e-6", "solver.levels=[dynamic8,weights8,weights16]")
    assert unseen(wide) < 2e-6


def test_a_result_under_the_floor_is_refused(run, files, tmp_path):
    with pytest.raises(UserError, match=r"under dump\.min_sqnr_db=60"):
        run(*files, "dump.min_sqnr_db=60")
    assert not list(tmp_path.glob("run*/model.*"))


def test_layer_settings_hold_in_every_signature_and_repeat_a_result(run, files):
    made = run(*files, "quantize.layer_params=[{name:tokens1/down0,dtype:float32}]")
    kept = [op.weights for op in made.model.operators if op.layout and op.weights.is_float]
    assert [tensor.name for tensor in kept] == ["down0"] * 2
    config = made.directory / "solver/FinalConfiguration.mpq.json"
    assert run(*files, f"quantize.quant_config={config}").result["layers"] == made.result["layers"]


def test_an_interrupted_run_resumes_with_the_same_bytes(run, files, monkeypatch):
    whole = run(*files, "cache.enabled=false", "threads=1").path.read_bytes()
    calls, summed = [], rounding.moments_of

    def counted(site, seen, exact=None):
        calls.extend([site] * bool(exact))
        if len(calls) == 5:
            calls.append(None)
            raise KeyboardInterrupt
        return summed(site, seen, exact)

    monkeypatch.setattr(rounding, "moments_of", counted)
    with pytest.raises(KeyboardInterrupt):
        run(*files, "threads=3")
    assert run(*files, "threads=3").path.read_bytes() == whole
    assert len(calls) - 6 == 8 - 4  # Four of the eight sites came from the cache.


@pytest.mark.parametrize(
    "model",
    [
        replace(TINY, tied=False, softcap=5.0).plain(),
        TINY.plain("GATHER", DType.int64),
    ],
)
def test_a_plain_model(run, tmp_path, model):
    made = run(*saved(tmp_path, model), B32)
    assert made.result["error"]["kl"] < 0.02
    assert {op.weights.block for op in made.model.operators if op.has_weights} == {32}
    assert made.model.main.inputs[0].dtype is model.main.inputs[0].dtype


def test_wide_layers_are_rounded_in_spans(run, files, monkeypatch):
    nearest = unseen(run(*files, B32, "refine=none"))
    monkeypatch.setattr("pipeline.rounding.gptq.TUNING", replace(TUNING, max_depth=48))
    assert unseen(run(*files, B32)) < 0.6 * nearest


@pytest.mark.parametrize(("target", "form"), [("circle", "with_cache"), ("onert", "plain")])
def test_circle_files_get_ggml_weights(run, tmp_path, target, form):
    made = run(*saved(tmp_path, getattr(TINY, form)()), f"target={target}")
    weights = [op.weights for op in read_model(made.path).operators if op.has_weights]
    assert {(x.dtype, x.block) for x in weights} == {(DType.int4, 32), (DType.int8, 32)}
    assert made.path.suffix == ".circle"
    assert made.result["error"]["kl"] < 0.02


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("solver.max_kl=0", "more than 0"),
        ("solver.min_sqnr_db=20", "no effect on a language model"),
        ("solver=bisection", "solver stage of its own"),
        ("solver.levels=[8]", "keeps the activations float"),
        ("quantize.weight_bits=4", "no effect on a language model"),
        ("dump.c_array=true", "no effect on a language model"),
        ("data.resize=8", "no effect on a language model"),
        ("data.path=null", "needs data.path"),
        ("data.count=5 solver.max_kl=0.1", "cannot be confirmed"),
    ],
)
def test_settings_that_do_not_apply_are_refused(run, files, key, words):
    with pytest.raises(UserError, match=words):
        run(*files, *key.split())


def test_tokens_without_the_experiment_get_advice(run, files):
    with pytest.raises(UserError, match="Add experiment=llm"):
        run(*files[1:])


@pytest.mark.parametrize("group", ["data", "refine", "solver", "quantize", "dump"])
def test_one_stage_of_the_preset_alone_is_refused(run, group):
    with pytest.raises(UserError, match="experiment=llm"):
        run(f"{group}=llm")
