"""Judges results for an Ethos-U: their error on reference kernels, and their cost by Vela.

Vela computes no outputs. It builds the NPU's arithmetic to match LiteRT's reference kernels.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from pipeline.config.tuning import TUNING
from pipeline.engine.remote import refusal
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.formats.flatbuffer.writer import serialize
from pipeline.formats.samples import Samples
from pipeline.graph import DType, Graph, Grid, Model, Operator, Tensor
from pipeline.targets.ethos_u import compiler
from pipeline.targets.ethos_u.compiler import Compiled, Settings
from pipeline.targets.runtime import Firmware, Runtime
from pipeline.targets.tflm import Tflm, arena
from pipeline.targets.tflm.operators import METHODS, refuse_missing
from pipeline.targets.tflm.runtime import ReferenceSession
from pipeline.targets.verify import verify
from pipeline.util.child import ChildFailure, in_child

FILE = "model_vela.tflite"
_NPU = "CUSTOM(ethos-u)"
_REASON = re.compile(r"ofm: '([^\n]*)'\s+Reason: ([^\n]*)")
_SHOWN_OPERATORS = 4
# A rough figure for a Cortex-M, which only steers the search away from it.
_CPU_CYCLES_AN_ELEMENT, _CPU_CYCLES_A_MAC = 20, 2


@lru_cache(4)
def _compiled(settings: Settings, content: bytes) -> tuple[Compiled, str]:
    return in_child(compiler.compiled, settings, content)


class Vela(Runtime):
    """This runtime compiles each result for one NPU and its memories."""

    name = "LiteRT's reference kernels"
    is_simulated = False
    # The NPU reads compressed weights. With this, rounding never makes them larger to read.
    weight_headroom = 1.02 / TUNING.int8_clip
    measures = "cycles", "sram_bytes"

    def __init__(self, settings: Settings, *, allow_cpu: bool) -> None:
        self.settings, self.allow_cpu = settings, allow_cpu

    def load(self, model: Model) -> Session:
        return ReferenceSession(model)

    def check(
        self, path: Path, result: Model, reference: Model, samples: Samples | None
    ) -> str | None:
        if not (left := self.require_npu(result)):
            return None
        verify(
            left,
            Tflm(),
            "The CPU runs these operators. Keep them float32 with quantize.layer_params.",
        )
        return f"The CPU runs {len(left)} operator(s), which the cycles leave out:{_listed(left)}"

    def footprint(self, result: Model) -> dict[str, int]:
        made = self.compiled(result)
        return {"cycles": made.cycles, "sram_bytes": made.sram_bytes}

    def cycles(self, result: Model) -> Mapping[Operator, float]:
        counted = self.compiled(result).operator_cycles
        cycles = {op: counted.get(at, 0) for at, op in enumerate(result.graphs[0].operators)}
        for op in self.on_cpu(result):
            elements = sum(tensor.size for tensor in op.outputs)
            cycles[op] = _CPU_CYCLES_AN_ELEMENT * elements + _CPU_CYCLES_A_MAC * op.macs
        return cycles

    def firmware(self, result: Model) -> Firmware:
        made, left = self.compiled(result), tuple(self.on_cpu(result))
        kernels = sorted({METHODS[label] for label, _ in made.operators})
        rest = Model((Graph(result.main.inputs, result.main.outputs, left),))
        size = arena.aligned(made.head_bytes) + arena.overhead_bytes(rest, len(made.operators))
        return Firmware(FILE, made.content, kernels, size, arena_is_estimate=True)

    def compiled(self, model: Model) -> Compiled:
        """Compile a model, or raise a `UserError` that names the operators that Vela fails on."""
        try:
            return _compiled(self.settings, serialize(model))[0]
        except ChildFailure as failure:
            verdict = f"Vela cannot compile the model for {self.settings.accelerator}"
            if culprits := self._failing(model):
                raise UserError(
                    f"{verdict}:{_listed(culprits)}\nReplace that in the model."
                ) from failure
            raise refusal(verdict, failure) from failure

    def _failing(self, model: Model) -> dict[Operator, str]:
        """Compile each operator alone, as a failure does not say which one caused it."""
        failing = {}
        for op in (op for op in model.operators if not op.subgraphs):
            inputs = tuple(dict.fromkeys(t for t in op.operands if not t.is_constant))
            try:
                _compiled(self.settings, serialize(Model((Graph(inputs, op.outputs, (op,)),))))
            except ChildFailure as failure:
                reasons = [reason for _, reason in _REASON.findall(failure.output)]
                failing[op] = "; ".join([*reasons[:1], str(failure)])
        return failing

    def on_cpu(self, model: Model) -> dict[Operator, str]:
        """The operators that Vela leaves to the CPU, each with its reason."""
        if all(label == _NPU for label, _ in self.compiled(model).operators):
            return {}
        # Vela names an operator by its output, and names may repeat.
        numbers = {tensor: str(number) for number, tensor in enumerate(model.tensors)}
        numbered = model.rewired({t: replace(t, name=name) for t, name in numbers.items()})
        made, said = _compiled(self.settings, serialize(numbered))
        left, reasons = {x for x in made.operators if x[0] != _NPU}, dict(_REASON.findall(said))
        keys = {
            op: (op.label, numbers[op.outputs[0]] if op.outputs else "") for op in model.operators
        }
        # Where Vela has renamed an output, each operator of that type may be the one.
        renamed = {label for label, _ in left - set(keys.values())}
        return {
            op: reasons.get(name, "no reason given").strip()
            for op, (label, name) in keys.items()
            if (label, name) in left or label in renamed
        }

    def require_npu(self, model: Model) -> dict[Operator, str]:
        """Return the CPU's operators, or raise a `UserError` if it may not have any."""
        left = self.on_cpu(model)
        if left and not self.allow_cpu:
            raise UserError(
                f"Vela leaves {len(left)} operator(s) to the CPU on {self.settings.accelerator}:"
                f"{_listed(left)}\nReplace that in the model, or set target.allow_cpu=true."
            )
        refuse_missing([*left])
        return left


def _listed(reasons: Mapping[Operator, str]) -> str:
    """One line for each type of operator and reason."""
    kinds: dict[tuple[str, str], list[Operator]] = {}
    for op, reason in reasons.items():
        kinds.setdefault((op.label, reason), []).append(op)
    lines = [
        f"\n  {first}{f' and {len(others)} more' * bool(others)}: {reason}"
        for (_, reason), (first, *others) in kinds.items()
    ]
    return "".join(lines[:_SHOWN_OPERATORS]) + "\n  ..." * (len(lines) > _SHOWN_OPERATORS)


def mocked(model: Model) -> Model:
    """A float model in int8 with made-up values, to ask Vela about its forms before calibration."""
    biases = {op.bias for op in model.operators}

    def integer(tensor: Tensor) -> Tensor:
        dtype, scale = (DType.int32, 2**-8) if tensor in biases else (DType.int8, 2**-4)
        data = (tensor.values != 0).astype(dtype.numpy) if tensor.is_constant else None
        return replace(tensor, dtype=dtype, data=data, grid=Grid.of(dtype, scale), recorded=None)

    return Model(model.rewired({t: integer(t) for t in model.tensors if t.is_float}).graphs)
