import inspect
import json
import os
import typing
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from enum import Enum
from multiprocessing import get_context

import numpy as np
import pytest
from omegaconf import OmegaConf

from pipeline.compose.loader import CONF, compose_config
from pipeline.config import CacheConfig
from pipeline.errors import UserError
from pipeline.run.cache import Cache
from pipeline.run.context import Run
from pipeline.run.inputs import Input
from pipeline.run.runner import execute, resolve, stages_of
from tests.support.nets import Net, classifier

VALUES = {"rows": np.arange(1000, dtype=np.float32), "count": np.array(3)}
SEARCH = "solver=bisection", "solver.side=front", "dump.report=false"
SEARCHED = "quantize", "solver"


def cache_in(folder, **options):
    return Cache(CacheConfig(dir=str(folder), **options))


def fetch(cache, number=0):
    found = cache.memo(lambda: f"{number:064x}", lambda: VALUES)
    assert found.keys() == VALUES.keys()
    assert all(np.array_equal(found[name], VALUES[name]) for name in VALUES)


def figures(directory):
    """All that a run found out."""
    result = json.loads((directory / "result.json").read_text())
    return {key: result.get(key) for key in ("reason", "model", "error", "solver", "layers")}


def test_it_lives_in_the_users_cache_folder_and_can_be_switched_off(run, tmp_path):
    net = classifier(tmp_path)
    assert run(*net, "cache.enabled=false").result["cache"] == {"hits": 0, "misses": 0}
    assert not (tmp_path / "cache").exists()
    misses = run(*net).result["cache"]["misses"]
    assert len(list(tmp_path.glob("cache/circle-quant/*.entry"))) == misses > 0
    assert run(*net, "cache.enabled=false").result["cache"]["hits"] == 0


@pytest.mark.parametrize("solver", sorted({x.stem for x in CONF.glob("solver/*.yaml")} - {"llm"}))
@pytest.mark.parametrize("target", ["circle", "litert"])
def test_a_hit_gives_the_bytes_of_a_miss(run, tmp_path, solver, target):
    overrides = *classifier(tmp_path), f"solver={solver}", f"target={target}"
    overrides += ("solver.qerror_ratio=0.5",) * (solver == "sensitivity")
    off, miss, hit = run(*overrides, "cache.enabled=false"), run(*overrides), run(*overrides)
    assert hit.result["cache"]["hits"] > 0 == hit.result["cache"]["misses"]
    assert figures(off.directory) == figures(miss.directory) == figures(hit.directory)
    assert off.path.read_bytes() == hit.path.read_bytes()


@pytest.mark.parametrize("name", ["net.tflite", "net.npz"])
def test_a_file_counts_by_content_not_by_path_or_date(run, tmp_path, name):
    def save(folder, seed):
        folder.mkdir()
        net = Net(seed)
        return net.save(folder, net.dense(net.input(1, 8), 4))

    overrides = save(tmp_path / "a", 0)
    first = run(*overrides)
    assert run(*save(tmp_path / "same", 0)).result["cache"]["misses"] == 0
    save(tmp_path / "other", 1)
    path, before = tmp_path / "a" / name, (tmp_path / "a" / name).stat()
    (tmp_path / "other" / name).replace(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = run(*overrides)
    assert changed.result["cache"]["hits"] == run(*save(tmp_path / "b", 2)).result["cache"]["hits"]
    assert changed.result["model"] != first.result["model"]


def test_moving_a_photo_to_another_class_changes_its_folders_hash(tmp_path):
    def digest(root, *names):
        files = [tmp_path / root / name for name in names]
        for file in files:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(file.name)
        return Input(tmp_path / root, files).digest()

    assert digest("a", "cat/1", "cat/2", "dog/3") == digest("b", "cat/1", "cat/2", "dog/3")
    assert digest("a", "cat/1", "cat/2", "dog/3") != digest("c", "cat/1", "dog/2", "dog/3")


def test_an_input_that_is_rewritten_during_a_run_leaves_no_entry(tmp_path):
    path, run = tmp_path / "data", Run(tmp_path / "run", cache_in(tmp_path / "entries"))
    path.write_text("old")
    run.reads("data.path", path)
    run.memo(lambda: VALUES)
    assert list(run.cache.folder.iterdir())
    path.write_text("newer")
    with pytest.raises(UserError, match=r"data\.path changed during the run"):
        run.check_inputs()
    assert not list(run.cache.folder.iterdir())


SCALING = """
import os
from dataclasses import replace
from pipeline.stage import Stage

class Scale(Stage):
    needs = makes = ("ranges",)
    cacheable = {cacheable}

    def run(self, run, ranges):
        wider = {{t: (a * {factor}, b * {factor}) for t, (a, b) in ranges.observed.items()}}
        return {{"ranges": replace(ranges, observed=wider)}}
"""


@pytest.mark.parametrize("cacheable", [False, True])
def test_a_users_stage_never_gets_stale_scores(run, tmp_path, monkeypatch, cacheable):
    """One that is not `cacheable` may depend on anything; for the others the source counts."""
    monkeypatch.syspath_prepend(tmp_path)
    net = *classifier(tmp_path), *SEARCH, "refine=none"

    def scaled(factor, *more):
        module = f"scale_{factor}" if cacheable else "scale_by_environment"
        written = factor if cacheable else "float(os.environ['FACTOR'])"
        monkeypatch.setenv("FACTOR", str(factor))
        (tmp_path / f"{module}.py").write_text(SCALING.format(cacheable=cacheable, factor=written))
        monkeypatch.syspath_prepend(tmp_path)
        return run(*net, f"+scale._target_={module}.Scale", *more)

    once, twice = scaled(1), scaled(2)
    assert figures(twice.directory) == figures(scaled(2, "cache.enabled=false").directory)
    assert twice.result["solver"]["narrow_mae"] != once.result["solver"]["narrow_mae"]
    hits = scaled(2).result["cache"]["hits"]
    assert (hits > twice.result["cache"]["hits"]) == cacheable


def test_every_damage_to_an_entry_is_a_miss_that_mends_it(tmp_path):
    fetch(cache_in(tmp_path), 1)
    [other] = tmp_path.glob("*.entry")
    fetch(cache_in(tmp_path))
    [path] = set(tmp_path.glob("*.entry")) - {other}
    whole = path.read_bytes()
    for damaged in (b"", whole[:100], whole[:-1], bytes(len(whole)), other.read_bytes()):
        path.write_bytes(damaged)
        fetch(cache := cache_in(tmp_path))
        fetch(cache)
        assert (cache.misses, cache.hits) == (1, 1)
    for at in [*range(200), *range(len(whole) - 500, len(whole))]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 8]) + whole[at + 1 :])
        fetch(cache_in(tmp_path))


def test_the_limit_removes_the_entries_used_longest_ago_and_nothing_else(tmp_path):
    cache = cache_in(tmp_path, max_bytes=10_000)
    kept = ["app.entry.js", "notes.entry", ".notes.partial"]
    abandoned = ".circle-quant-ab.partial"
    for name in (*kept, abandoned):
        (tmp_path / name).write_bytes(bytes(50_000))
    os.utime(tmp_path / abandoned, (0, 0))
    for number in range(4):
        fetch(cache, number)
        os.utime(tmp_path / f"{number:064x}.entry", (number, number))
    fetch(cache, 0)
    cache.memo(lambda: f"{7:064x}", lambda: {"too large": np.zeros(10_000)})
    cache.trim()
    expected = {*kept, f"{0:064x}.entry", f"{3:064x}.entry"}
    assert {path.name for path in tmp_path.iterdir()} == expected


def test_a_cache_that_cannot_be_written_only_costs_time(run, tmp_path):
    (tmp_path / "file").touch()
    assert run(*classifier(tmp_path), f"cache.dir={tmp_path}/file/cache").result["status"] == "ok"


def crowd(folder):
    for number in range(100):
        fetch(cache := cache_in(folder, max_bytes=14_000), number % 5)
        cache.trim()


def test_parallel_jobs_read_write_and_trim_one_folder(tmp_path):
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        list(pool.map(crowd, [tmp_path] * 3))
    assert 0 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 14_000


# Other values for the keys whose type does not give one. A key without any is listed with ().
OTHER_VALUES = {
    "data.holdout": [0.5],
    **dict.fromkeys(("data.format", "data.validation_format"), ("npz", "random")),
    "calibrate.min_percentile": [30.0],
    "calibrate.max_percentile": [70.0],
    "quantize.output_model_dtype": ["int16"],
    "quantize.input_model_dtype": ["int8"],
    "quantize.weight_bits": [4],
    "quantize.layer_params": [[{"name": "first", "dtype": "int16"}]],
    "quantize.input_type": ["uint8"],
    "quantize.output_type": ["int16"],
    "quantize.then": [["ConvertToFakeQuantizedModel"]],
    "solver.levels": [[16], [8, 16], [4, 8, 32]],
    "solver.max_bytes": [2600, 3000, 4000],
    "solver.max_activation_bytes": [200, 300],
    "dump.visq": [["MSE"]],
    # These only name things in the C sources.
    **dict.fromkeys(("dump.c_symbol", "dump.c_section"), ()),
    # Files count by their content, which has its own tests.
    **dict.fromkeys(("data.path", "data.validation_path", "quantize.quant_config"), ()),
    **dict.fromkeys(("data.labels_file", "data.validation_labels_file"), ()),
    **dict.fromkeys(("solver.visq_file", "solver.cost_table"), ()),
    # The report only shows the result, and is slow to draw.
    "dump.report": (),
    # A user's function is never cached.
    "solver.metric": (),
    # Only algorithms that cache nothing read these.
    **{
        f"quantize.{key}": ()
        for key in ("tensor_names", "scales", "zero_points", "src_tensor_names", "dst_tensor_names")
    },
}


def other_values(key, kind, value):
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    kinds = typing.get_args(kind) if type(None) in typing.get_args(kind) else (kind,)
    if isinstance(kinds[0], type) and issubclass(kinds[0], Enum):
        return [member.name for member in kinds[0] if member is not value]
    if kinds[0] is bool:
        return [not value]
    if kinds[0] in (int, float):
        return (
            [value // 2 + 3 if value else 3] if kinds[0] is int else [value / 2 if value else 0.3]
        )
    return None


@pytest.mark.parametrize("solver", ["bisection", "sensitivity"])
def test_every_config_key_that_changes_a_result_changes_the_key(tmp_path, monkeypatch, solver):
    """After one run has filled the cache, a change of any key gives what it gives without one."""
    net = Net()
    x = net.pool(net.conv(net.input(1, 4, 4, 2), 4, name="first"))
    overrides = net.save(tmp_path, net.dense(net.reshape(x, [1, 16]), 3), count=12)
    overrides += (*SEARCH, "calibrate=percentile", "threads=1")
    # The groups before the solver reach both solvers' keys in the same way.
    everything = solver == "bisection"
    base = compose_config(
        [*overrides, "target=circle"]
        if everything
        else [*overrides[:2], "solver=sensitivity", "refine=none", "dump.report=false"]
    )
    monkeypatch.setattr("stages.solve.sensitivity.DEFAULT_SQNR_DB", 46.0)  # So that it searches.

    def outcome(changes):
        config = deepcopy(base)
        for key, value in changes.items():
            OmegaConf.update(config, key, value, force_add=True)
        try:
            execute(config, tmp_path / "run")
        except UserError as error:
            return str(error)
        return figures(tmp_path / "run")

    first, unlisted, effective = outcome({}), [], set()
    for group, stage in stages_of(resolve(base)).items():
        hints = typing.get_type_hints(type(stage))
        for name in list(inspect.signature(type(stage)).parameters):
            key = f"{group}.{name}"
            if name in ("_target_", "enabled") or not (everything or group in SEARCHED):
                continue
            values = other_values(key, hints[name], getattr(stage, name))
            if values is None and OmegaConf.is_interpolation(base[group], name):
                continue  # It repeats another key, which is varied.
            # The data stage caches nothing itself, and all its other keys are in the key.
            if values is None and (group != "data" or name in stage.unkeyed):
                unlisted.append(key)
            for value in values or ():
                cached = outcome({key: value})
                assert cached == outcome({key: value, "cache.enabled": False}), (key, value)
                if cached != first and isinstance(cached, dict):
                    effective.add(key)
    assert unlisted == [], "Give these keys a line in OTHER_VALUES."
    assert first["solver"]["steps"]
    assert effective >= (
        {"data.seed", "calibrate.mode", "quantize.granularity", "solver.side"}
        if everything
        else {"solver.qerror_ratio", "solver.max_wide_share", "solver.max_bytes", "solver.levels"}
    )


def test_a_layer_config_counts_by_its_content(run, tmp_path):
    path = tmp_path / "layers.json"
    overrides = *classifier(tmp_path), *SEARCH, f"quantize.quant_config={path}"
    overrides += ("calibrate.rounded_weights=true",)
    for name in ("stem", "logits"):
        path.write_text(json.dumps({"layers": [{"name": name, "dtype": "int16"}]}))
        cached, plain = run(*overrides), run(*overrides, "cache.enabled=false")
        assert figures(cached.directory) == figures(plain.directory)
