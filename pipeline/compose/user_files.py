"""Reads users' own config files for Hydra, as editors save them."""

import io
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config import schema
from pipeline.config.migration import migrated_group
from pipeline.errors import UserError


def read_yaml(path: Path, *, is_global: bool) -> tuple[DictConfig, dict[str, str | None]]:
    """A config file's keys, and its header. Those of a global one start at the root."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        config = OmegaConf.load(io.StringIO(text))
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        reason = " ".join(str(error).replace('"<file>", ', "").split())
        raise UserError(f"{path} is not valid YAML: {reason}") from error
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror or error}.") from error
    if not isinstance(config, DictConfig):
        raise UserError(f"{path} holds a list. Write `key: value` lines.")
    header = FileConfigSource._get_header_dict(text)
    header["package"] = header["package"] or ("_global_" if is_global else None)
    keys: Any = OmegaConf.to_container(config)
    if header["package"] != "_global_":
        return OmegaConf.create(migrated_group(path.parent.name, keys)), header
    _refuse_overrides(path, config)
    return OmegaConf.create({key: migrated_group(key, keys[key]) for key in keys}), header


def _refuse_overrides(path: Path, config: DictConfig) -> None:
    """What is written as on the command line means something else in a file."""
    groups = [key for key, blank in schema().items() if isinstance(blank, dict | type)]
    for key, value in config.items_ex(resolve=False):
        group, dot, rest = str(key).partition(".")
        if dot and group in groups:
            raise UserError(
                f"{path}: write {group}.{rest} as `{rest}:`, indented under `{group}:`."
            )
        if key in groups and not isinstance(value, DictConfig) and "${" not in str(value):
            option = value if isinstance(value, str) else "NAME"
            raise UserError(
                f"{path}: `{group}:` takes keys. To choose an option, write "
                f"`- override /{group}: {option}` under `defaults:`."
            )


class UserSource(FileConfigSource):
    """A conf folder of the user's.

    Its experiments need no `# @package _global_` line, and a model's `data` can hold `data.*` keys.
    """

    @staticmethod
    def scheme() -> str:
        return "user"

    def is_config(self, config_path: str) -> bool:
        # A root config here belongs to an app of the user's own.
        root = self._normalize_file_name(config_path) in ("config.yaml", "schema.yaml")
        return not root and super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        config, header = read_yaml(path, is_global=config_path.startswith("experiment/"))
        if config_path.startswith("model/") and not header["package"]:
            keys = dict(config.items_ex(resolve=False))
            if isinstance(data := keys.get("data"), DictConfig):
                # Images need keys beside their path, and `model=NAME` is to be enough.
                others = dict(data.items_ex(resolve=False))
                keys["data"] = others.pop("path", None)
                config = OmegaConf.create({"model": keys, "data": others})
                header["package"] = "_global_"
        return ConfigResult(self.provider, self.full_path(), config, header)
