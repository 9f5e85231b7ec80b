"""Makes the bundled configs known to Hydra, and users' arguments fit for its parser."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from pipeline.compose import hydra_adapter
from pipeline.compose.user_files import read_config
from pipeline.config import schema
from pipeline.errors import UserError, installing, suggestion
from pipeline.stage import config_error

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has the folder inside the package; a checkout has it beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
DEMO = _PACKAGE / "demo"

CONFIG_FAULTS = (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError)

_FILE_KEY = re.compile(r"\+*([\w.]*(path|_file|_table|\.dir|quant_config)|model\.data)")
_NAMES_KEY = re.compile(r"quantize\.\w*tensor_names|job\.paths")
_LIST_KEY = re.compile(r"solver\.levels|quantize\.(then|scales|zero_points)|dump\.visq")


class _UserConfFirst(SearchPathPlugin):
    """Lets a user's edited copy of a bundled file win. Other Hydra apps are left alone."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        ours = any(Path(element.path) == CONF for element in search_path.get_path())
        folder = Path.cwd() / "conf"
        if ours and folder.is_dir() and folder.resolve() != CONF:
            search_path.prepend("user", f"user://{folder}")


def register() -> None:
    """Give Hydra the schema, the resolvers and the working directory's conf folder."""
    _register_extensions()
    ConfigStore.instance().store("schema", schema())


@cache
def _register_extensions() -> None:
    Plugins.instance().register(hydra_adapter.UserSource)
    Plugins.instance().register(_UserConfFirst)
    setup_globals()
    demo = str(DEMO / "model.circle")
    resolvers: dict[str, Any] = {
        "not": lambda value: not value,
        "demo_model": lambda: demo,
        # The demo's samples fit no other model.
        "demo_samples": lambda path: str(DEMO / "samples.npz") if path == demo else None,
        "nonce": lambda: os.urandom(3).hex(),
    }
    for name, resolver in resolvers.items():
        if not OmegaConf.has_resolver(name):
            OmegaConf.register_new_resolver(name, resolver, use_cache=name == "nonce")


@contextmanager
def _composing() -> Iterator[ConfigStore]:
    """Prepare Hydra without disturbing a user's own app, and word its faults as a `UserError`."""
    with hydra_adapter.private_store() as store:
        register()
        try:
            yield store
        except CONFIG_FAULTS as error:
            raise explain(error) from error


def compose_config(overrides: Sequence[str]) -> DictConfig:
    """Compose the config that the command line would make of these overrides."""
    with _composing():
        return _compose(overrides)


def compose_file(path: Path, overrides: Sequence[str] = ()) -> DictConfig:
    """Compose with this file as its group's option. A file outside a group is an experiment."""
    path = path.absolute()
    group = next((p for p in path.parents[:2] if p.name and (CONF / p.name).is_dir()), None)
    bundled = group is not None
    group = group or (path.parent if path.parent.parent.name == "conf" else None)
    with _composing() as store:
        if group and path.suffix == ".yaml" and path.is_file():
            name = path.relative_to(group).with_suffix("").as_posix()
            choice = f"{'' if bundled else '+'}{group.name}={quoted(name)}"
            return _compose([*overrides, choice], group.parent)
        keys, _ = read_config(path, "experiment", hydra_adapter.parse_header)
        store.store("_file", keys, "experiment", "_global_")
        return _compose([*overrides, "experiment=_file"])


def _compose(overrides: Sequence[str], folder: Path | None = None) -> DictConfig:
    search_path = hydra_adapter.create_config_search_path(str(CONF))
    if folder:
        search_path.prepend("user", f"user://{folder}")
    loader = hydra_adapter.Loader(search_path)
    config = loader.load_configuration("config", list(map(as_typed, overrides)), RunMode.RUN, False)
    with open_dict(config):
        del config["hydra"]
    return config


def typed_overrides(directory: Path) -> list[str]:
    """Return the overrides other than `job.*`, if the command line started the run there."""
    if not HydraConfig.initialized() or Path(HydraConfig.get().runtime.output_dir) != directory:
        return []
    return [text for text in HydraConfig.get().overrides.task if not re.match(r"\+*job[.=]", text)]


def quoted(text: str, mark: str = "'") -> str:
    """Quote text for Hydra, where only backslashes before a quote or at the end are escapes."""
    escaped = re.sub(rf"(\\*)({mark}|\Z)", lambda m: 2 * m[1] + (m[2] and f"\\{mark}"), text)
    return f"{mark}{escaped}{mark}"


def as_typed(override: str, *, sweep: bool = False) -> str:
    """Quote the paths and names that Hydra's grammar would misread, and bracket bare lists."""
    key, equals, value = override.partition("=")
    if not equals or value in ("", "null") or re.match("""\\[?['"]""", value):
        return override
    items = value.split(",") if sweep else [value]
    if _LIST_KEY.fullmatch(key) and re.fullmatch(r"[\w.,+ -]+", value):
        return f"{key}={','.join(item if item == 'null' else f'[{item}]' for item in items)}"
    if _NAMES_KEY.fullmatch(key):
        names = value[1:-1] if value[0] + value[-1] == "[]" else value
        return f"{key}=[{','.join(quoted(name.strip()) for name in names.split(',') if name)}]"
    return f"{key}={','.join(map(quoted, items))}" if _FILE_KEY.fullmatch(key) else override


def _missing_option(error: MissingConfigException) -> str | None:
    missing = str(error.missing_cfg_file)
    (top, _, given), (group, _, name) = missing.partition("/"), missing.rpartition("/")
    if name.endswith(".yaml") and "/" in given:
        return f"{top}= takes a name, not a path: {top}=NAME reads conf/{top}/NAME.yaml."
    if top in ("model", "data") and "." in name:
        return f"{top}= names a config. For a file, write {top}.path=FILE."
    if top == "experiment" and (meant := group.removeprefix("experiment/")) in schema():
        return f"Under an experiment's `defaults:`, write `- override /{meant}: {name}`."
    if group == "hydra/launcher" and name in ("joblib", "ray"):
        return f"{group}={name} needs an extra. {installing(name)}"
    if not error.options:
        return None
    options = [option for option in error.options if not option.startswith("_")]
    return (
        f"There is no {group}={name}.{suggestion(name, options)} Use one of "
        f"{', '.join(options)}, or write conf/{group}/{name}.yaml."
    )


def explain(error: Exception) -> UserError:
    """Say what went wrong while Hydra composed a config, and which values are allowed."""
    if isinstance(error, OverrideParseException):
        return UserError(
            f"Cannot read the argument {error.override!r}. Write key=value, such as "
            "model.path=net.tflite, and quote a value with special characters: \"key='a b'\"."
        )
    if isinstance(error, MissingConfigException) and (advice := _missing_option(error)):
        return UserError(advice)
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OmegaConfBaseException) and cause.full_key:
            return config_error(cause)
        cause = cause.__cause__ or cause.__context__
    text = str(error).split("\nConfig search path")[0].strip()
    return UserError(text if isinstance(error, HydraException) else f"The config is broken: {text}")
