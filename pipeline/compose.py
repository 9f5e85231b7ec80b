"""Makes the bundled configs known to Hydra, and users' arguments fit for its parser."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config import schema
from pipeline.errors import UserError, suggestion
from pipeline.stage import config_error

_PACKAGE = Path(__file__).resolve().parent
# A wheel has the folder inside the package; a checkout has it beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
DEMO = _PACKAGE / "demo"

CONFIG_FAULTS = (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError)

_FILE_KEY = re.compile(r"\+*([\w.]*(path|_file|_table|\.dir|quant_config)|model\.data)")
_NAMES_KEY = re.compile(r"quantize\.\w*tensor_names")


@cache
def register() -> None:
    ConfigStore.instance().store("schema", schema())
    demo = str(DEMO / "model.circle")
    resolvers = {
        "not": lambda value: not value,
        "demo_model": lambda: demo,
        # The demo's samples fit no other model.
        "demo_samples": lambda path: str(DEMO / "samples.npz") if path == demo else None,
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)  # type: ignore[arg-type]
    OmegaConf.register_new_resolver(
        "nonce", lambda: os.urandom(3).hex(), replace=True, use_cache=True
    )


def user_conf() -> Path | None:
    """The working directory's own config folder."""
    folder = Path.cwd() / "conf"
    return folder if folder.is_dir() and folder.resolve() != CONF else None


def compose_config(overrides: Sequence[str]) -> DictConfig:
    """The config that the command line would make of these overrides."""
    register()
    folder = user_conf()
    search = [f"hydra.searchpath=[{_quoted(f'file://{folder}')}]"] if folder else []
    try:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            return hydra.compose("config", [*search, *map(as_typed, overrides)])
    except CONFIG_FAULTS as error:
        raise explain(error) from error


def _quoted(text: str) -> str:
    """In Hydra's quotes only the backslashes before a quote, or at the end, are escapes."""
    escaped = re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + (m[2] and r"\'"), text)
    return f"'{escaped}'"


def as_typed(override: str, *, sweep: bool = False) -> str:
    """Quote the paths and tensor names that Hydra's grammar would refuse or misread."""
    key, equals, value = override.partition("=")
    if not equals or value in ("", "null") or re.search("""^\\[?['"]""", value):
        return override
    if _NAMES_KEY.fullmatch(key):
        names = value[1:-1] if value[0] + value[-1] == "[]" else value
        return f"{key}=[{','.join(_quoted(name.strip()) for name in names.split(',') if name)}]"
    if not _FILE_KEY.fullmatch(key):
        return override
    if os.path.exists(value):  # noqa: PTH110 - also takes a name that is too long
        return f"{key}={_quoted(value.replace('${', chr(92) + '${'))}"
    return f"{key}={','.join(map(_quoted, value.split(',') if sweep else [value]))}"


def explain(error: Exception) -> UserError:
    """What went wrong while Hydra composed a config, with the allowed values."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        options = [option for option in error.options if not option.startswith("_")]
        return UserError(
            f"There is no {group}={name}.{suggestion(name, options)} Use one of "
            f"{', '.join(options)}, or write conf/{group}/{name}.yaml."
        )
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OmegaConfBaseException) and cause.full_key:
            return config_error(cause)
        cause = cause.__cause__ or cause.__context__
    text = str(error).split("\nConfig search path")[0].strip()
    return UserError(text if isinstance(error, HydraException) else f"The config is broken: {text}")
