"""The base class of the targets."""

import copy
import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Self

from pipeline.errors import UserError
from pipeline.graph import FLOAT, DType, Format, Granularity, Mode, Model, Operator
from pipeline.graph.mode import BLOCKS, Q8_0, Compute, Level, in_blocks, level_named, weights_only
from pipeline.graph.operator import Activation
from pipeline.rewrite.base import Rewrite, rewritten
from pipeline.stage import Artifacts, Stage
from pipeline.targets.kernel import Kernel, KernelTable, Tie, merged
from pipeline.targets.runtime import Runtime
from pipeline.targets.times import TimeTable
from pipeline.targets.verify import verify


class Target(Stage):
    """A target is a family of runtimes, with the kernels they have and the file they read.

    A subclass sets the class attributes. Its config group names it by `_target_`, and it is the
    stage that makes itself the artifact `target`.
    """

    makes = ("target",)

    name: str
    format: Format
    runtimes: str
    """Says where its results run."""
    kernels: KernelTable
    levels: Mapping[Level, Mode]
    """The modes that a solver may choose from, by name. Level 8 is the default."""
    granularities: Mapping[DType, tuple[Granularity, ...]]
    """The weight granularities that each integer activation type allows, the default first."""
    io_types: tuple[DType, ...]
    """The types that the model's float inputs and outputs may take."""
    io_type = DType.float32
    """The type that they take where the user sets none."""
    runs_float = True
    """Whether an operator may stay float. If not, `quantize.allow_float` counts as false."""
    keeps_pools = False
    """Whether refinement leaves a global AVERAGE_POOL_2D alone, because a MEAN costs more."""
    widens_pools = False
    """Whether refinement may run such a pool wide, to give its output a grid of its own."""
    runtime = Runtime()
    rewrites: tuple[Rewrite, ...] = ()
    """These rewrites run on the float model, after its clean-up and before calibration."""
    speed_rewrites: tuple[Rewrite, ...] = ()
    """They run after those, unless `quantize.allow_float=false` asks for other hardware."""
    export_rewrites: tuple[Rewrite, ...] = ()
    """These rewrites run on every result. Running one twice must change nothing."""
    accumulator_bits: Mapping[int, int] = {8: 32, 16: 64}
    """The usable width of a weighted operator's sums, by that of its activations, in bits."""
    most_quantize_steps = math.inf
    """QUANTIZE overflows on a value that is more steps than this from zero."""
    keeps_output_names = False
    """Whether a converted output takes the name that the source's output has."""
    serves_tasks = False
    """Whether MediaPipe's tasks load its results, and go by the metadata in them."""

    times: TimeTable | None = None
    """Predicts how long its runtime takes. Without it, solvers minimize a count of the work."""
    for_speed = False
    """Whether this copy of the target leaves out the kernels that are slower than float."""
    mixed_conversions = True
    """Whether a QUANTIZE goes from one integer type to another, where float could lie between."""

    def run(self, run: object) -> Artifacts:
        return {"target": self}

    def check_model(self, model: Model) -> None:
        """Raise a `UserError` if the target cannot run a float model in any mode."""

    def check_requantized(self, model: Model) -> None:
        """Raise a `UserError` if the target cannot run a model that Requantize made unsigned."""
        verify(
            model.operators, self, "Quantize the float original, or use target=circle for an NPU."
        )

    def runs_on(self, result: Model) -> str:
        """Says, for the summary, where this result runs."""
        return self.runtimes

    def revised(
        self,
        model: Model,
        modes: Mapping[Operator, Mode],
        *,
        pinned: Container[str],
        spare: Container[str],
        allow_float: bool,
    ) -> Mapping[Operator, Mode]:
        """The modes to change, given those of all the operators of a result.

        The `pinned` layers were given their mode. The `spare` ones are wide as that is cheap.
        """
        return {}

    def faults(self, op: Operator) -> Iterator[str]:
        """What is wrong with a quantized operator beyond what its kernel's row can say."""
        return iter(())

    def configured(self, *, one_compatible: bool, tied_max_pool: bool) -> Self:
        """This target as `quantize.guards` and `quantize.TF_style_maxpool` change it."""
        pools = self.kernels.get("MAX_POOL_2D", {}) if tied_max_pool else {}
        tied = {mode: Kernel(tie=Tie.FORWARD) for mode, kernel in pools.items() if not kernel.tie}
        return self.with_kernels({"MAX_POOL_2D": tied}) if tied else self

    def without_slow_kernels(self, *, integer: bool) -> Self:
        """A copy without the slow kernels of float activations and, if `integer`, without any."""
        changed = copy.copy(self)
        changed.for_speed = integer and self.times is not None
        changed.kernels = {
            code: {m: k for m, k in row.items() if not k.slow or (m.is_integer and not integer)}
            for code, row in self.kernels.items()
        }
        return changed

    @property
    def default_levels(self) -> list[Level]:
        """The levels of a run that lists none. 16 bits are slower than float where speed counts."""
        if self.for_speed:
            return [n for n, mode in self.levels.items() if n != 16 and mode.block <= 32]
        return [level for level, mode in self.levels.items() if mode.is_integer or mode == FLOAT]

    def with_kernels(self, kernels: KernelTable) -> Self:
        """A copy of this target in which these kernels are added, or replace its own."""
        changed = copy.copy(self)
        changed.kernels = merged(self.kernels, kernels)
        return changed

    def export(self, model: Model) -> Model:
        """A result in the form in which the target's runtimes read it."""
        return rewritten(replace(model, format=self.format), *self.export_rewrites)

    @property
    def narrow(self) -> DType:
        """The 8-bit activation type."""
        return self.levels[8].activations

    @property
    def modes(self) -> set[Mode]:
        """Every mode in which some operator has a kernel."""
        return {mode for row in self.kernels.values() for mode in row}

    @property
    def integer_modes(self) -> dict[DType, Mode]:
        """The plain mode of each activation type that users can ask for."""
        return {mode.activations: mode for level, mode in self.levels.items() if level in (8, 16)}

    def level(self, name: object) -> Mode | None:
        """The mode that a user's spelling names, such as `dynamic8`, if it has a name."""
        level = level_named(name)
        return self.levels.get(level) if isinstance(level, str) else None

    def blockwise(self, dtype: DType, granularity: Granularity) -> Mode:
        """The mode with weights of this type in such blocks. Raises a `UserError` without one."""
        if (mode := in_blocks(dtype, granularity.block)) not in self.modes:
            known = (f"{m.weights} with {m.granularity}" for m in self.levels.values() if m.block)
            raise UserError(
                f"target={self.name} has no {dtype} weights with granularity {granularity}. "
                f"In blocks it has {', '.join(known) or 'none'}."
            )
        return mode

    def mode(
        self, dtype: DType, granularity: Granularity | None = None, weight_bits: int = 8
    ) -> Mode:
        """The mode that a user's settings stand for. Raises a `UserError` if there is none."""
        if dtype is DType.float32:
            return FLOAT
        if dtype not in self.integer_modes:
            raise UserError(
                f"target={self.name} has no {dtype} activations. "
                f"Use {' or '.join(map(str, self.integer_modes))}."
            )
        mode, allowed = self.integer_modes[dtype], self.granularities[dtype]
        if granularity and granularity.block:
            raise UserError(
                f"Weights in blocks go under float activations, not {dtype}. Name the mode, such "
                f"as dynamic4_b{granularity.block}, in solver.levels or as a layer's dtype."
            )
        if granularity not in (None, *allowed):
            raise UserError(
                f"target={self.name} has no {dtype} with granularity {granularity}. "
                f"Use {' or '.join(map(str, allowed))}."
            )
        if weight_bits not in (4, 8):
            raise UserError(f"weight_bits is {weight_bits}. Use 8 or 4.")
        if weight_bits == 4:
            narrow = {m.activations: m for m in self.modes if m.is_integer and m.bits[1] == 4}
            if dtype not in narrow:
                others = "".join(f" or quantize.output_model_dtype={other}" for other in narrow)
                raise UserError(
                    f"target={self.name} cannot run 4-bit weights under {dtype} activations. "
                    f"Use weight_bits=8{others}."
                )
            mode = narrow[dtype]
        return mode._replace(granularity=granularity or allowed[0])

    def levels_like(self, default: Mode) -> dict[Level, Mode]:
        """The target's levels, with the granularity of a run's default mode where they allow it."""
        levels = dict(self.levels)
        for level, mode in levels.items():
            if mode.is_integer:
                allowed = self.granularities[mode.activations]
                granularity = default.granularity if default.granularity in allowed else allowed[0]
                levels[level] = mode._replace(granularity=granularity)
        return levels | {default.level: default}

    def kernel(self, op: Operator, mode: Mode) -> Kernel | None:
        """The kernel that computes an operator rightly in exactly this mode, if there is one."""
        kernel = self.kernels.get(op.code, {}).get(mode.row)
        if kernel is None or (kernel.accepts and not kernel.accepts(op)):
            return None
        if not mode.is_integer:
            return kernel if op.has_weights else None
        stored = (op.weights, op.bias) if op.layout else map(op.input, kernel.affine)
        if any(tensor and not tensor.is_constant for tensor in stored):
            return None
        return self.with_fused_tanh(kernel, mode) if op.activation is Activation.TANH else kernel

    def with_fused_tanh(self, kernel: Kernel, mode: Mode) -> Kernel | None:
        """Return the integer kernel for an operator with a fused TANH. Most targets have none."""
        return None

    def resolve(self, op: Operator, wanted: Mode) -> Mode:
        """The mode in which an operator runs when `wanted` is asked for. It has no fewer bits."""
        usable = (mode for mode in _substitutes(wanted, self.for_speed) if self.kernel(op, mode))
        return next(usable, FLOAT)

    def mode_of(self, op: Operator) -> Mode:
        """The mode that the tensors of an operator in a result show."""
        data = (t for t in (*op.operands, *op.outputs) if t.is_quantized and not t.is_constant)
        if (tensor := next(data, None)) is not None:
            plain = self.integer_modes.get(tensor.dtype, Mode(tensor.dtype, tensor.dtype))
            return plain._replace(weights=op.weights.dtype) if op.layout else plain
        weights = op.input(min(op.matrices, default=None))
        if weights is None or not weights.is_quantized:
            return FLOAT
        if weights.block:
            return in_blocks(weights.dtype, weights.block)
        dynamic = weights_only(weights.dtype, Compute.dynamic)
        return dynamic if self.kernel(op, dynamic) else weights_only(weights.dtype)


_WIDER = {DType.int4: DType.int8, DType.uint4: DType.int16}


@cache
def _substitutes(wanted: Mode, for_speed: bool) -> list[Mode]:
    """The modes that may stand in for one, the nearest first, short of float32 weights."""
    if wanted.block:
        sizes = [size.block for size in reversed(BLOCKS) if size.block <= wanted.block]
        by_channel = _substitutes(weights_only(DType.int8, Compute.dynamic), for_speed)
        return [*(in_blocks(wanted.weights, size) for size in sizes), Q8_0, *by_channel]
    wider = wanted._replace(weights=_WIDER.get(wanted.weights, wanted.weights))
    if not wanted.is_integer:
        narrow = [wanted._replace(compute=c) for c in (Compute.dynamic, Compute.float)]
        return [wanted, *narrow * (wider != wanted), wider, wider._replace(compute=Compute.float)]
    floats = [weights_only(DType.int8, Compute.dynamic), weights_only(DType.int8)]
    return [wanted, wider, *floats[wanted.activations.bits > 8 :] * for_speed]
