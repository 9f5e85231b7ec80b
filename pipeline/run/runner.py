"""Orders the stages of a config by what they need and make, and runs them."""

import inspect
import time
from collections.abc import Mapping
from contextlib import suppress
from graphlib import CycleError
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config import CacheConfig, schema
from pipeline.config.migration import migrated_config
from pipeline.errors import UserError, suggestion
from pipeline.run.cache import Cache
from pipeline.run.context import Key, Run, log
from pipeline.run.directory import claimed, named_in
from pipeline.run.record import MIRROR
from pipeline.stage import Stage, config_error, literal, make_stage, unknown_key
from pipeline.util.files import sha256
from pipeline.util.mapped import use_scratch
from pipeline.util.ordering import stable_order
from pipeline.util.workers import quick_turns, use_threads

Settings = dict[str, Any]


def resolve(config: DictConfig) -> Settings:
    """Turn a config into plain values, and check its top-level keys."""
    try:
        plain = OmegaConf.to_container(
            config, resolve=True, throw_on_missing=True, enum_to_str=True
        )
    except OmegaConfBaseException as error:
        raise config_error(error) from error
    assert isinstance(plain, dict)
    settings, known = {str(key): value for key, value in plain.items()}, list(schema())
    for key, value in settings.items():
        if key not in known and not (isinstance(value, dict) and "_target_" in value):
            raise unknown_key(key, known)
    for group, blank in schema().items():
        if group not in settings or (
            isinstance(blank, dict | type) and not isinstance(settings[group], dict)
        ):
            raise UserError(f"The config has no group {group}. Choose one with {group}=NAME.")
    threads, seed = settings["threads"], settings["seed"]
    if threads is not None and not (isinstance(threads, int) and threads > 0):
        raise UserError(f"threads is {threads!r}. Give a positive number, or null for every core.")
    if not isinstance(seed, int):
        raise UserError(f"seed is {seed!r}. Give a whole number.")
    return settings


def frozen(config: DictConfig, settings: Settings) -> Settings:
    """Resolve what a config leaves to the environment. Keys that repeat others still do."""

    def freeze(written: Any, value: Any) -> Any:
        if isinstance(written, dict):
            return {key: freeze(written[key], value[key]) for key in written}
        return written if isinstance(written, str) and MIRROR.fullmatch(written) else literal(value)

    return cast(Settings, freeze(OmegaConf.to_container(config, enum_to_str=True), settings))


def stage_groups(settings: Settings) -> list[str]:
    """List the groups whose stages the job runs, in config order."""
    wanted = settings["job"]["stages"]
    if not isinstance(wanted, list | None):
        raise UserError(f"job.stages is {wanted!r}. Give a list of groups, or null for all.")
    groups = [group for group, values in settings.items() if isinstance(values, dict)]
    for name in wanted or ():
        if name not in groups:
            raise UserError(f"job.stages: there is no {name!r}.{suggestion(str(name), groups)}")
    return [
        group
        for group in groups
        if settings[group].get("_target_") and settings[group].get("enabled", True)
        if wanted is None or group in wanted
    ]


def stages_of(settings: Settings) -> dict[str, Stage]:
    """Make the stages that the job runs, by group, in running order."""
    stages = {group: make_stage(group, settings) for group in stage_groups(settings)}
    return {group: stages[group] for group in order(stages)}


def order(stages: Mapping[str, Stage]) -> list[str]:
    """Sort the stages: an artifact's maker, its revisers in config order, then its readers."""
    before: dict[str, set[str]] = {name: set() for name in stages}
    for artifact in dict.fromkeys(a for s in stages.values() for a in (*s.needs, *s.makes)):
        needing = [name for name, stage in stages.items() if artifact in stage.needs]
        making = [name for name, stage in stages.items() if artifact in stage.makes]
        chain = [name for name in making if name not in needing]
        if not chain:
            raise UserError(f"The stage {needing[0]} needs {artifact!r}, which no stage makes.")
        if len(chain) > 1:
            raise UserError(f"The stages {' and '.join(chain)} both make {artifact!r}.")
        chain += [name for name in making if name in needing]
        for name in needing:
            before[name].add(chain[chain.index(name) - 1] if name in chain else chain[-1])
    try:
        return stable_order(before)
    except CycleError as error:
        raise UserError(f"The stages form a cycle: {' -> '.join(error.args[1])}.") from None


def execute(config: DictConfig, directory: Path) -> Run:
    """Run a config. result.json is written either way, and a fault is raised after it."""
    with claimed(directory, named_in(config)), quick_turns():
        return _recorded(config, directory)


def _recorded(config: DictConfig, directory: Path) -> Run:
    started, run = time.perf_counter(), Run(directory)
    try:
        config = OmegaConf.create(
            migrated_config(cast(Any, OmegaConf.to_container(config, enum_to_str=True)))
        )
        settings = resolve(config)
        run.cache = Cache(CacheConfig(**settings["cache"]))
        use_threads(settings["threads"])
        use_scratch(run.directory)
        try:
            run_stages(config, settings, run)
        finally:  # A changed input is also the likely cause of any other fault.
            run.check_inputs()
        run.record["status"] = "ok"
    except OSError as error:
        run.record["reason"] = f"{error.strerror or error}: {error.filename or directory}"
        raise UserError(run.record["reason"]) from error
    except MemoryError as error:
        run.record["reason"] = f"There is not enough memory. Set threads=1. {error}"
        raise UserError(run.record["reason"]) from error
    except BaseException as error:
        kind = [] if isinstance(error, UserError) else [type(error).__name__]
        run.record["reason"] = ": ".join(filter(None, [*kind, str(error)]))
        raise
    finally:
        use_scratch(None)
        run.record["seconds"] = round(time.perf_counter() - started, 3)
        run.finish()
    return run


def _stage_key(stage: Stage, values: Settings, needs: Key) -> Key:
    own = {k: v for k, v in {**values, **stage.borrowed}.items() if k not in stage.unkeyed}
    if type(stage).__module__.startswith(("stages.", "pipeline.")):  # Its code is in every key.
        return Key(needs, own)
    # A class from a notebook has no file.
    with suppress(TypeError, OSError):
        lineage = [kind for kind in type(stage).__mro__ if issubclass(kind, Stage)]
        code = sha256(*(Path(inspect.getfile(kind)) for kind in lineage))
        return Key(needs, own, code, known=stage.cacheable)
    return Key(known=False)


def run_stages(config: DictConfig, settings: Settings, run: Run) -> None:
    run.config = frozen(config, settings)
    run.record |= {"config": run.config, "working_directory": str(Path.cwd())}
    stages = stages_of(settings)
    unchecked = list(stages.values())
    artifacts: dict[str, Any] = {}
    keys: dict[str, Key] = {}
    times = run.record["stage_seconds"] = {}
    for group, stage in stages.items():
        for waiting in [s for s in unchecked if artifacts.keys() >= set(s.checks)]:
            unchecked = [s for s in unchecked if s is not waiting]
            waiting.check(**{name: artifacts[name] for name in waiting.checks})
        log.debug("Stage %s", group)
        run.needs_key = Key(*(keys[name] for name in stage.needs))
        run.stage_key = _stage_key(stage, settings[group], run.needs_key)
        started = time.perf_counter()
        made = stage.run(run, **{name: artifacts[name] for name in stage.needs})
        times[group] = round(time.perf_counter() - started, 3)
        if not isinstance(made, Mapping) or made.keys() != set(stage.makes):
            raise UserError(f"The stage {group} must return a dict of {stage.makes}, no more.")
        artifacts |= made
        keys |= dict.fromkeys(made, run.stage_key)
