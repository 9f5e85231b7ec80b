"""A setting takes effect, or is refused."""

import json
from copy import deepcopy
from dataclasses import fields

import numpy as np
import pytest
from omegaconf import OmegaConf

from pipeline import config
from pipeline.compose.loader import compose_config
from pipeline.errors import UserError
from pipeline.graph import DType
from pipeline.run.runner import execute
from tests.support.nets import RELU, Net, classifier

GROUPS = {
    "calibrate": config.CalibrateConfig,
    "quantize": config.QuantizeConfig,
    "propagate": config.PropagateConfig,
    "refine": config.RefineConfig,
    "solver": config.SolverConfig,
}
# These choose the stage, and are set by a group's option.
CHOICES = "_target_", "enabled", "algorithm", "searches"
PLAIN, SEARCH = "experiment=fast", "refine=none target=circle"
PERCENTILE, AVERAGE = f"{PLAIN} calibrate=percentile", f"{PLAIN} calibrate=moving_average"
REFINE, BISECT = "solver=none target=circle", f"{SEARCH} solver=bisection solver.qerror_ratio=0.5"
# For each key: another value, and a run that reads it.
KEYS = {
    "calibrate.mode": ("percentile", PLAIN),
    "calibrate.min_percentile": (30, PERCENTILE),
    "calibrate.max_percentile": (70, PERCENTILE),
    "calibrate.moving_avg_batch": (2, AVERAGE),
    "calibrate.moving_avg_const": (0.9, AVERAGE),
    "calibrate.rounded_weights": (True, PLAIN),
    "quantize.then": (["ConvertToFakeQuantizedModel"], PLAIN),
    "quantize.input_model_dtype": ("int8", PLAIN),
    "quantize.output_model_dtype": ("int16", PLAIN),
    "quantize.granularity": ("layer", PLAIN),
    "quantize.tensor_names": (["stem"], PLAIN),
    "quantize.scales": ([1], PLAIN),
    "quantize.zero_points": ([1], PLAIN),
    "quantize.src_tensor_names": (["stem"], PLAIN),
    "quantize.dst_tensor_names": (["stem"], PLAIN),
    "quantize.layer_params": ([{"name": "stem", "dtype": "int16"}], PLAIN),
    "quantize.quant_config": ("layers.json", PLAIN),
    "quantize.input_type": ("uint8", PLAIN),
    "quantize.output_type": ("uint8", PLAIN),
    "quantize.TF_style_maxpool": (True, "experiment=one"),
    "quantize.save_min_max": (True, PLAIN),
    "quantize.weight_bits": (4, PLAIN),
    "quantize.hybrid": (True, PLAIN),
    "quantize.allow_float": (False, f"{PLAIN} solver.levels=[weights8]"),
    "quantize.portable": (False, "target=circle"),
    "quantize.guards": (False, PLAIN),
    "propagate.mode": ("none", "experiment=one quantize.TF_style_maxpool=true"),
    "refine.equalize": (False, REFINE),
    "refine.ranges": ("calibrated", REFINE),
    "refine.percentile": (99.0, f"{REFINE} refine.ranges=percentile"),
    "refine.rounding": (False, REFINE),
    "refine.bias_correction": (False, REFINE),
    "solver.qerror_ratio": (1, SEARCH),
    "solver.max_error": (1e-3, SEARCH),
    "solver.min_sqnr_db": (60, SEARCH),
    "solver.min_agreement": (2, SEARCH),
    "solver.max_top1_drop": (0.1, SEARCH),
    "solver.metric": ("math.hypot", SEARCH),
    "solver.max_metric_drop": (0.1, SEARCH),
    "solver.max_kl": (0.1, SEARCH),
    "solver.max_wide_share": (0, SEARCH),
    "solver.max_bytes": (100, SEARCH),
    "solver.max_activation_bytes": (10, SEARCH),
    "solver.max_arena_bytes": (10, SEARCH),
    "solver.max_cycles": (10, SEARCH),
    "solver.max_sram_bytes": (10, SEARCH),
    "solver.min_speedup": (100, SEARCH),
    "solver.levels": ([8], SEARCH),
    "solver.side": ("back", f"{BISECT} solver.side=front"),
    "solver.visq_file": ("layers.json", BISECT),
    "solver.cost_table": ("layers.json", SEARCH),
    # These act on layers or metadata that this model lacks, and have tests of their own.
    "quantize.follow_metadata": (False, None),
    "refine.fuse": (False, None),
    "refine.gates": (True, None),
    "refine.wide_tensors": (False, None),
}
# The seed only matters where samples are drawn.
UNWALKED = {"refine.seed"}
# Without samples, the guards change only weights that are tiny or already rounded.
# experiment=one sets both, whatever the algorithm.
GUARDS = "quantize.guards", "quantize.portable"


@pytest.fixture
def outcome(tmp_path, monkeypatch):
    """Gives the hash of the model that a run writes, or None if it is refused."""
    n = Net()
    uneven = n.normal(4, 1, 1, 2) * np.float32([1, 30, 0.1, 1]).reshape(4, 1, 1, 1)
    x = n.conv(n.input(1, 4, 4, 2), 4, act=RELU, weights=uneven, name="stem")
    x = n.pool(n.conv(x, 4, weights=n.normal(4, 1, 1, 4) / np.float32([1, 30, 0.1, 1])))
    files = n.save(tmp_path, n.dense(n.reshape(x, [1, 16]), 3), count=40)
    quick = "dump.report=false", "dump.latency=false", "dump.min_sqnr_db=null", "threads=1"
    (tmp_path / "layers.json").write_text(json.dumps({"default_quantization_dtype": "int16"}))
    monkeypatch.chdir(tmp_path)
    composed, hashes = {}, {}

    def outcome(base, key=None):
        if base not in composed:
            composed[base] = compose_config([*files, *quick, *base.split()])
        if (base, key) not in hashes:
            changed = deepcopy(composed[base])
            if key:
                OmegaConf.update(changed, key, KEYS[key][0])
            (directory := tmp_path / f"run{len(hashes)}").mkdir()
            try:
                record = execute(changed, directory).record
            except UserError:
                record = {}
            hashes[base, key] = record.get("model", {}).get("sha256")
        return hashes[base, key]

    return outcome


def test_every_key_changes_the_model_or_is_refused(outcome):
    known = {f"{g}.{f.name}" for g, c in GROUPS.items() for f in fields(c) if f.name not in CHOICES}
    assert known == {*KEYS, *UNWALKED}, "Give each new key a line in KEYS."
    cases = [(base, key) for key, (_, base) in KEYS.items() if base]
    cases += [("quantize=QuantizeWeights", key) for key in KEYS if key not in GUARDS]
    assert {base for base, _ in cases if not outcome(base)} == set()
    assert [(base, key) for base, key in cases if outcome(base, key) == outcome(base)] == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("experiment=microcontroller quantize.weight_bits=4", r"Set solver.levels=\[4\]"),
        ("experiment=microcontroller quantize.output_model_dtype=int16", r"levels=\[16\]"),
        ("experiment=transformer quantize.weight_bits=4", "asks for level 4"),
        ("experiment=transformer quantize.granularity=layer", "granularity=layer asks"),
        ("quantize=QuantizeWeights refine=full", "Use refine=none"),
        ("quantize=QuantizeWeights calibrate=percentile", "calibrate.mode has no effect"),
        ("quantize.layer_params=[{name:stem,dtype:float32,weight_bits:4}]", "dynamic4"),
        ("quantize.layer_params=[{name:stem,dtype:float32,weight_bits:8}]", "weights8"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(run, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        run(*classifier(tmp_path), *overrides.split())


def test_a_key_of_a_rule_that_is_not_chosen_is_noted(run, tmp_path):
    keys = "experiment=fast", "calibrate.min_percentile=5", "refine.ranges=mse"
    assert run(*classifier(tmp_path), *keys).result["notes"][:2] == [
        "calibrate.min_percentile has no effect without calibrate.mode=percentile.",
        "refine.ranges has no effect since the refine stage does not run.",
    ]


def test_a_search_that_may_go_below_the_asked_type_is_noted(run, tmp_path):
    keys = "experiment=npu", "refine=none", "quantize.output_model_dtype=int16"
    assert "solver.levels=[16] keeps" in run(*classifier(tmp_path), *keys).result["notes"][0]


def test_the_advised_levels_give_four_bits(run, tmp_path):
    keys = "experiment=microcontroller", "quantize.weight_bits=4", "solver.levels=[4]"
    model = run(*classifier(tmp_path), *keys, "solver.min_sqnr_db=5").model
    assert DType.int4 in {tensor.dtype for tensor in model.tensors}


@pytest.mark.parametrize(("first", "refused"), [(0, False), (1, True)])
def test_labels_that_are_not_the_classes_meet_no_top1_goal(run, tmp_path, first, refused):
    files = classifier(tmp_path, labels=first + np.arange(40) % 10)
    result = run(*files, "experiment=fast").result
    assert ("top1" not in result["error"]) == refused
    if refused:
        assert any("from 1 to 10" in note and "Subtract 1" in note for note in result["notes"])
        with pytest.raises(UserError, match="class label"):
            run(*files, "refine=none", "solver.max_top1_drop=0.01")
