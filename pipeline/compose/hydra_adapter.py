"""This module alone uses Hydra's internals, which are why its version has an upper bound."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, RunMode, TaskFunction
from omegaconf import DictConfig, OmegaConf

from pipeline.compose.user_files import read_config
from pipeline.errors import UserError

__all__ = ["Loader", "create_config_search_path", "get_args_parser"]

_composing = threading.RLock()
parse_header = FileConfigSource._get_header_dict


class UserSource(FileConfigSource):
    """Reads a conf folder of the user's, which a search path names as `user://FOLDER`."""

    @staticmethod
    def scheme() -> str:
        return "user"

    def is_config(self, config_path: str) -> bool:
        # A root config here belongs to an app of the user's own.
        root = self._normalize_file_name(config_path) in ("config.yaml", "schema.yaml")
        return not root and super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        config, header = read_config(path, config_path.rpartition("/")[0], parse_header)
        return ConfigResult(self.provider, self.full_path(), config, header)


class Loader(ConfigLoaderImpl):
    """Composes configs, and refuses a list of algorithms, of which Hydra would keep the last."""

    def load_configuration(self, *arguments: Any, **options: Any) -> DictConfig:
        try:
            config = super().load_configuration(*arguments, **options)
        except RecursionError:
            raise UserError("The config or an override is nested too deeply.") from None
        # Hydra would write into a job's directory before the job can check whose that is.
        config.hydra.output_subdir = None
        if OmegaConf.select(config, "hydra.job_logging.handlers.file"):
            OmegaConf.update(config, "hydra.job_logging.handlers.file.delay", True, force_add=True)
        return config

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: Any
    ) -> DictConfig:
        paths = [str(entry.config_path) for entry in defaults if entry.parent == "config"]
        chosen = [path.removeprefix("quantize/") for path in paths if path.startswith("quantize/")]
        if len(chosen) > 1:
            raise UserError(
                f"quantize takes one algorithm. Chain them as quantize={chosen[0]} "
                f"quantize.then=[{','.join(chosen[1:])}]."
            )
        return super()._compose_config_from_defaults_list(defaults, repo)

    def start(self, name: str, overrides: list[str], mode: RunMode) -> tuple[Any, HydraContext]:
        """Become the process's Hydra app, and compose its config. `hydra.main` would do so twice.

        An experiment file may ask for a sweep, so the overrides are judged after composing.
        """
        version.setbase("1.3")
        GlobalHydra.instance().initialize(Hydra("circle-quant", self))
        config = self.load_configuration(name, overrides, mode, validate_sweep_overrides=False)
        if config.hydra.mode is not RunMode.MULTIRUN:
            config.hydra.mode = mode
        parsed = OverridesParser.create(self).parse_overrides(overrides)
        self.validate_sweep_overrides_legal(parsed, config.hydra.mode, from_shell=True)
        return config, HydraContext(self, Callbacks(config))


@contextmanager
def private_store() -> Iterator[ConfigStore]:
    """Set aside Hydra's global schemas and version, which a user's own app may be using."""
    with _composing:
        store, base = ConfigStore.instance(), version.VersionBase.instance()
        theirs = store.repo, base.version_base
        store.repo = {name: store.repo[name] for name in ("hydra", "_dummy_empty_config_.yaml")}
        try:
            version.setbase("1.3")
            yield store
        finally:
            store.repo, base.version_base = theirs


def make_sweeper(
    config: DictConfig, context: HydraContext, launcher: Launcher, task: TaskFunction
) -> Sweeper:
    """Make the config's sweeper with this launcher, for which Hydra has no argument."""
    plugins: Any = Plugins.instance()
    plugins.instantiate_launcher = lambda *_, **__: launcher
    try:
        sweeper: Sweeper = plugins.instantiate_sweeper(
            hydra_context=context, task_function=task, config=config
        )
    finally:
        del plugins.instantiate_launcher
    # The sweeper would refuse every job for the sake of one that does not compose.
    sweeper.validate_batch_is_legal = lambda batch: None  # type: ignore[method-assign]
    return sweeper
