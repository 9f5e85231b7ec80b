"""Arm's Ethos-U NPUs, through their compiler, Vela."""

from dataclasses import dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, installing, some
from pipeline.graph import DType, Model
from pipeline.rewrite.spelling import lookups_to_gathers
from pipeline.stage import Artifacts
from pipeline.targets.ethos_u import compiler
from pipeline.targets.ethos_u.compiler import Settings
from pipeline.targets.ethos_u.kernels import KERNELS
from pipeline.targets.ethos_u.rewrites import (
    blocks_to_transposes,
    channel_pads_to_convs,
    fold_wide_columns,
    reshape_means,
)
from pipeline.targets.ethos_u.runtime import Vela, mocked
from pipeline.targets.ethos_u.split_weights import SPLIT, split_weights
from pipeline.targets.litert.kernels import INT8, INT16
from pipeline.targets.tflm.embedded import Embedded
from pipeline.targets.tflm.expansions import expanding
from pipeline.targets.tflm.rewrites import drop_flattening, pad_before_batching
from pipeline.util.child import ChildFailure, in_child

# By family: the sizes that Arm offers, and the system of Vela's own file that is the default.
_FAMILIES = {
    "u55": ((32, 64, 128, 256), "Ethos_U55_High_End_Embedded"),
    "u65": ((256, 512), "Ethos_U65_Embedded"),
    "u85": ((128, 256, 512, 1024, 2048), "Ethos_U85_SYS_Flash_High"),
}
_ACCELERATORS = {f"ethos-{name}-{n}": name for name, (sizes, _) in _FAMILIES.items() for n in sizes}
_STRATEGIES = "Performance", "Size"


@dataclass(eq=False)
class EthosU(Embedded):
    """This target writes .tflite files that Vela compiles, and counts their cost in its cycles."""

    accelerator: str = "ethos-u55-128"
    system_config: str | None = None
    memory_mode: str = "Shared_Sram"
    config: str | None = None
    optimise: str = "Performance"
    arena_cache_size: int | None = None
    allow_cpu: bool = False

    name = "ethos_u"
    levels = {mode.level: mode for mode in (INT8, INT16, SPLIT)}
    accumulator_bits = {8: 32, 16: 40}
    io_type = DType.int8
    keeps_pools = True
    unkeyed = ("config",)
    # A float HARD_SWISH fails the whole compilation, and the CPU has no GELU.
    export_rewrites = (
        expanding(GELU=(DType.float32,), HARD_SWISH=(DType.float32,)),
        drop_flattening,
        fold_wide_columns,
        split_weights,
    )

    def __post_init__(self) -> None:
        accelerator, strategy = self.accelerator.lower(), self.optimise.title()
        if accelerator not in _ACCELERATORS:
            known = some(_ACCELERATORS, len(_ACCELERATORS))
            raise UserError(f"target.accelerator is {self.accelerator!r}. Use one of {known}.")
        if strategy not in _STRATEGIES:
            raise UserError(
                f"target.optimise is {self.optimise!r}. Use {' or '.join(_STRATEGIES)}."
            )
        family = _ACCELERATORS[accelerator]
        system = self.system_config or _FAMILIES[family][1]
        settings = Settings(
            accelerator, None, system, self.memory_mode, strategy, self.arena_cache_size
        )
        self.runtime = self.vela = Vela(settings, allow_cpu=self.allow_cpu)
        self.runtimes = f"{accelerator} ({system}, {self.memory_mode})"
        self.kernels, self.runs_float = KERNELS[family], self.allow_cpu
        self.rewrites = (
            *Embedded.rewrites,
            lookups_to_gathers,
            reshape_means,
            blocks_to_transposes,
            *(pad_before_batching,) * self.allow_cpu,
            self._refuse_cpu_operators,
            self._faster_pads,
        )

    def run(self, run: Any) -> Artifacts:
        if not find_spec("ethosu"):
            raise UserError(f"target=ethos_u needs Arm's Vela. {installing('ethos-u')}")
        run.depends_on(metadata.version("ethos-u-vela"))
        if self.config:
            if not (path := Path(self.config).expanduser()).is_file():
                raise UserError(f"target.config: there is no file {path}.")
            run.reads("target.config", path)
            text = path.read_text(encoding="utf-8-sig", errors="replace")
            self.vela.settings = replace(self.vela.settings, config=text)
        try:
            in_child(compiler.architecture, self.vela.settings)
        except ChildFailure as failure:
            raise UserError(f"Vela refuses the keys of target=ethos_u: {failure}") from failure
        return super().run(run)

    def _refuse_cpu_operators(self, model: Model) -> Model:
        """It comes after the rewrites, and spares the run its calibration."""
        if not self.allow_cpu and not any(tensor.is_quantized for tensor in model.activations):
            self.vela.require_npu(mocked(model))
        return model

    def _faster_pads(self, model: Model) -> Model:
        """Make a convolution of each PAD of channels for which Vela counts fewer cycles so."""
        if (changed := channel_pads_to_convs(model)) is model:
            return model
        pairs = zip(model.operators, changed.operators, strict=True)
        before, after = (self._cycles(x) for x in (model, changed))
        faster = {
            old: [new] for (old, new), a, b in zip(pairs, before, after, strict=True) if b < a
        }
        return model.replacing(faster)

    def _cycles(self, model: Model) -> list[float]:
        cycles = self.vela.cycles(stand_in := mocked(model))
        return [cycles.get(op, 0) for op in stand_in.operators]
