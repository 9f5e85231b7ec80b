"""A recipe: everything from which the plan for any choice of precisions follows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pipeline.config import Propagation
from pipeline.graph import DType, Model, Operator
from pipeline.plan.apply import apply
from pipeline.plan.fill import fill, touches_float
from pipeline.plan.joins import wide_joins
from pipeline.plan.limits import Limits
from pipeline.plan.plan import Plan, Value
from pipeline.plan.ranges import Ranges
from pipeline.plan.scheme import Scheme
from pipeline.plan.ties import tie
from pipeline.plan.weights import Fit, round_weights
from pipeline.targets import FLOAT, Precision
from pipeline.targets.rule import LAYERS

Layers = Mapping[str, Precision]
"""Precisions by `Operator.layer`. The other layers have the scheme's default."""


@dataclass(frozen=True, eq=False)
class Recipe:
    model: Model
    scheme: Scheme
    ranges: Ranges
    propagation: Propagation = Propagation.none
    fitter: Callable[[Operator, Precision], Fit | None] | None = None
    """Gives weights that are better than the nearest rounding, where it has them."""
    widened: Layers = field(default_factory=dict)
    """Layers that refinement keeps wide."""

    def layers(self, chosen: Layers) -> dict[str, Precision]:
        """A solver's choice, under the user's pins."""
        return {**self.widened, **self.joined, **chosen, **self.scheme.pins}

    def plan(self, chosen: Layers) -> Plan:
        plan = fill(self, self.layers(chosen))
        tie(plan, self.propagation)
        return plan

    def uniform_plan(self, precision: Precision) -> Plan:
        """With the layers in one precision, whatever the user pinned."""
        layers = {op.layer: precision for op in self.model.operators}
        plan = fill(self, {**layers, **self.widened, **self.joined})
        tie(plan, self.propagation)
        return plan

    def build(self, chosen: Layers) -> Model:
        return apply(self.plan(chosen))

    def nearest(self, op: Operator, wanted: Precision) -> Precision:
        """What an operator runs in. One that calibration never reached stays float."""
        flowing = (t for t in (*op.sources, *op.outputs) if t.is_float and not t.is_constant)
        if not touches_float(op) or any(t not in self.ranges.observed for t in flowing):
            return FLOAT
        return self.scheme.target.nearest(op, wanted)

    def limits(self, dtype: DType) -> Limits:
        if dtype.bits not in self._limits:
            found = self.ranges.limits(self.model, dtype.bits, guarded=self.scheme.guarded)
            self._limits[dtype.bits] = found
        return self._limits[dtype.bits]

    def fit(self, op: Operator, precision: Precision) -> Fit:
        """A layer's weights, rounded once for each precision."""
        if (op, precision) not in self._fits:
            better = self.fitter and self.fitter(op, precision)
            self._fits[op, precision] = better or self._nearest_fit(op, precision)
        return self._fits[op, precision]

    def _nearest_fit(self, op: Operator, precision: Precision) -> Fit:
        layer = LAYERS[op.code]
        weights = round_weights(
            op.sources[layer.weights],
            precision.weights,
            precision.granularity,
            layer.axis,
            relative=self.scheme.guarded,
        )
        bias, channels = op.input(layer.bias), weights.shape[layer.axis]
        if bias is not None and bias.size != channels:
            return Fit(weights, np.full(channels, bias.values.item(), np.float32))
        return Fit(weights, None if bias is None else bias.values)

    @cached_property
    def joined(self) -> Layers:
        """Layers that are wide because they join an output from parts of very different range."""
        guarded = self.scheme.guarded
        return wide_joins(self.model, self.scheme, self.ranges.observed) if guarded else {}

    @cached_property
    def constants(self) -> dict[tuple[Operator, int, Precision], Value]:
        """The other constants that plans have rounded so far, by use."""
        return {}

    @cached_property
    def _fits(self) -> dict[tuple[Operator, Precision], Fit]:
        return {}

    @cached_property
    def _limits(self) -> dict[int, Limits]:
        return {}
