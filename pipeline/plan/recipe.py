"""A recipe: everything from which the plan for any choice of modes follows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from pipeline.analysis.fed_back import state_path
from pipeline.analysis.range_clamping import ClampedRanges
from pipeline.analysis.weights import Weight, weights_of
from pipeline.analysis.whole_numbers import whole_number_operators
from pipeline.config import Propagation
from pipeline.graph import FLOAT, DType, Granularity, Mode, Model, Operator, Tensor
from pipeline.graph.mode import Encoding
from pipeline.plan.apply import apply
from pipeline.plan.fill import fill, touches_float
from pipeline.plan.joins import wide_joins
from pipeline.plan.plan import Plan, Value
from pipeline.plan.ranges import Ranges
from pipeline.plan.scheme import Scheme
from pipeline.plan.ties import tie
from pipeline.plan.weights import RoundedWeights, constant_bias, kept_in, round_weights
from pipeline.util.mapped import Store

Layers = Mapping[str, Mode]
"""Modes by `Operator.layer`. The other layers have the scheme's default."""


@dataclass(frozen=True)
class Rounding:
    """The weights that were rounded to suit the calibration samples, and how that was done."""

    compensate: bool = False
    """Whether rounding errors are made to cancel, as in GPTQ."""
    correct_bias: bool = False
    """Whether the mean error of the weights is taken out in the bias."""
    seed: int = 0
    encodings: frozenset[Encoding] = frozenset()
    """The encodings for which the model has been rounded so far."""
    weights: Mapping[tuple[Operator, Encoding], RoundedWeights] = field(default_factory=dict)
    """An operator that is not here has its weights rounded to the nearest."""


@dataclass(frozen=True, eq=False)
class Recipe:
    """A recipe is a float model with its ranges and settings. It leaves only the modes open."""

    model: Model
    scheme: Scheme
    ranges: Ranges
    propagation: Propagation = Propagation.none
    rounding: Rounding = Rounding()
    widened: Layers = field(default_factory=dict)
    """The layers that refinement keeps wide."""
    refined: bool = False
    trained: bool = False
    """Whether training chose the grids, which refinement must then leave alone."""
    state: Mapping[int, int] = field(default_factory=dict)
    """For each output that callers feed back, its input."""
    constants: dict[tuple[Operator, int, Mode], Value] = field(default_factory=dict, init=False)
    """The constants other than weights that plans have rounded so far, by use."""
    _nearest: dict[tuple[object, ...], Tensor] = field(default_factory=dict)
    """The weights that were rounded to the nearest, which every changed copy shares."""
    _store: Store = field(default_factory=Store)
    _clamped: dict[int, ClampedRanges] = field(default_factory=dict, init=False)

    def layers(self, chosen: Layers) -> dict[str, Mode]:
        """Merge a solver's choice with the widened layers. The user's settings override both."""
        return {**self.widened, **self.joined, **chosen, **self.pins}

    def plan(self, chosen: Layers) -> Plan:
        return self._plan(self.layers(chosen), final=True)

    def uniform_plan(self, mode: Mode) -> Plan:
        """The plan with the layers in one mode, whatever the user set for them."""
        layers = {op.layer: mode for op in self.model.operators}
        return self._plan({**layers, **self.widened, **self.joined}, final=False)

    def _plan(self, layers: Layers, *, final: bool) -> Plan:
        plan = fill(self, layers, final=final)
        tie(plan, self.propagation)
        return plan

    def without_extras(self) -> "Recipe":
        """Return the recipe in which neither refinement nor the target makes a layer wide."""
        default, modes = self.scheme.default, self.plan({}).modes
        floats = [op for op, mode in modes.items() if op.macs and mode == FLOAT]
        revised = [op.layer for op in floats if self.resolve(op, default).is_integer]
        extras = [layer for layer in (*self.widened, *revised) if layer not in self.pins]
        return replace(self, widened=dict.fromkeys(extras, default)) if extras else self

    def build(self, chosen: Layers) -> Model:
        return apply(self.plan(chosen))

    def resolve(self, op: Operator, wanted: Mode) -> Mode:
        """The mode in which an operator runs. One that calibration never reached stays float."""
        flowing = (t for t in (*op.operands, *op.outputs) if t.is_float and not t.is_constant)
        if op in self.exact:
            possible = False
        elif wanted.is_integer:
            possible = touches_float(op) and all(t in self.ranges.observed for t in flowing)
        else:
            possible = op in self.weights
        return self.scheme.target.resolve(op, wanted) if possible else FLOAT

    def clamped(self, dtype: DType) -> ClampedRanges:
        """The ranges for tensors of this type, clamped to what their readers can tell apart."""
        bits, one = dtype.bits, self.scheme.one_compatible
        if bits not in self._clamped:
            self._clamped[bits] = self.ranges.clamped(self.model, bits, one_compatible=one)
        return self._clamped[bits]

    def rounded(self, op: Operator, mode: Mode) -> RoundedWeights:
        """An operator's weights in a mode. Each buffer is rounded once for each encoding."""
        return self.rounding.weights.get((op, mode.encoding)) or self.nearest(op, mode.encoding)

    def nearest(self, op: Operator, encoding: Encoding) -> RoundedWeights:
        """A weighted operator's weights rounded to the nearest, with its own bias."""
        return RoundedWeights(self.matrices(op, encoding)[op.weights_index], constant_bias(op))

    def matrices(self, op: Operator, encoding: Encoding) -> dict[int, Tensor]:
        """Each of an operator's weights or tables rounded to the nearest, by position."""
        known, rounded = self._nearest, {}
        for index, axis in op.matrices.items():
            tensor = op.inputs[index]
            assert tensor is not None
            if (chosen := self.rounding.weights.get((op, encoding))) and not op.layout:
                return {index: chosen.weights}  # A table that is another layer's weights too.
            form = (encoding, axis) if axis is not None else ((encoding[0], Granularity.layer), 0)
            relative = not self.scheme.one_compatible
            own = tensor, form, relative
            buffer = tensor.values.ctypes.data, tensor.shape, form, relative
            if buffer not in known:
                made = round_weights(tensor, *form, relative=relative)
                known[buffer] = kept_in(self._store, made)
            if own not in known:
                known[own] = replace(known[buffer], name=tensor.name)
            rounded[index] = known[own]
        return rounded

    @cached_property
    def exact(self) -> set[Operator]:
        """The operators that stay float in any choice: those on whole numbers, and on a state."""
        if self.scheme.one_compatible:
            return set()
        state = self.state if self.scheme.float_as_last_resort else {}
        whole = map(whole_number_operators, self.model.graphs)
        return state_path(self.model.main, state).union(*whole)

    @cached_property
    def weights(self) -> dict[Operator, Weight]:
        return weights_of(self.model)

    @cached_property
    def pins(self) -> Layers:
        """The user's layer settings, in which merged layers take the widest of their modes."""
        given, pins = self.scheme.pins, dict(self.scheme.pins)
        for op in self.model.operators:
            if modes := [
                given[name] for name in (x.layer for x in (op, *op.originals)) if name in given
            ]:
                pins[op.layer] = max(modes, key=lambda mode: mode.bits)
        present = {op.layer for op in self.model.operators}
        return {layer: mode for layer, mode in pins.items() if layer in present}

    @cached_property
    def joined(self) -> Layers:
        """The layers that are wide because they join an output from parts of unlike range."""
        if self.scheme.one_compatible or not self.ranges.observed:
            return {}
        return wide_joins(self.model, self.scheme, self.ranges.observed)
