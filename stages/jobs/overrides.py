"""The command line's own overrides, which a job applies to each config file that it is given."""

import re
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from pipeline.run.context import Run


def typed_overrides(run: Run) -> list[str]:
    if not HydraConfig.initialized() or Path(HydraConfig.get().runtime.output_dir) != run.directory:
        return []
    return [text for text in HydraConfig.get().overrides.task if not re.match(r"\+*job[.=]", text)]
