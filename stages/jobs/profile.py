"""job=profile times a model's operators on this machine, for `solver.cost_table`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import yaml

from pipeline.analysis.range_clamping import MASK_FACTOR
from pipeline.config import JobConfig, Propagation
from pipeline.engine.latency import least_seconds
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.formats.samples import Data
from pipeline.graph import FLOAT, Array, DType, Graph, Mode, Model, Operator, Tensor, Trait
from pipeline.graph.arithmetic import activation_grid
from pipeline.graph.builder import Builder
from pipeline.graph.mode import Compute, Level
from pipeline.plan.costs import shaped_name
from pipeline.plan.fill import touches_float
from pipeline.plan.ranges import Ranges
from pipeline.plan.recipe import Recipe
from pipeline.plan.scheme import Scheme
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from pipeline.targets import Target
from pipeline.util.progress import track

FILE = "cost_table.yaml"
_HEADER = (
    "# Microseconds on one thread, by operator, shapes and level. Give it as solver.cost_table.\n"
)
# Each form of an operator is timed for about this long.
_SECONDS = 0.004
Values = Mapping[Tensor, Array]


@dataclass
class Profile(JobConfig, Stage):
    """Runs each distinct operator alone, on the values that it gets from one sample."""

    checks = ("target",)
    needs = ("model", "target", "data")

    def check(self, target: Target) -> None:
        if target.times is None:
            raise UserError(f"target={target.name} has no runtime to time. Use target=litert.")

    def run(self, run: Run, model: Model, target: Target, data: Data) -> Artifacts:
        graph, random = model.main, np.random.default_rng(0)
        noise = (random.random(t.shape).astype(t.dtype.numpy) for t in graph.inputs)
        sample = data.scoring[0] if data.scoring else list(noise)
        tensors = tuple(t for t in graph.activations if t.dtype is not DType.other)
        session = Session.simulating(model, replace(graph, outputs=tensors))
        values = dict(zip(tensors, session.run(sample), strict=True))
        conversions = [
            Operator(code, (t,), (t,))
            for t in tensors
            if t.is_float
            for code in ("QUANTIZE", "DEQUANTIZE")
        ]
        usable = (op for op in graph.operators if touches_float(op) and not op.subgraphs)
        distinct = {shaped_name(op): op for op in (*usable, *conversions) if op.outputs}
        rows = {
            name: times
            for name, op in track(distinct.items(), "profile", len(distinct))
            if (times := time_operator(op, values, target))
        }
        run.write(FILE, _HEADER + yaml.safe_dump(rows, default_flow_style=None, sort_keys=False))
        run.record["profile"] = {"file": FILE, "rows": len(rows)}
        print(f"Timed {len(rows)} operators. Use solver.cost_table={run.directory / FILE}")
        return {}


def time_operator(op: Operator, values: Values, target: Target) -> dict[Level, float]:
    """Time an operator alone in each mode that has a kernel for it, in microseconds."""
    inputs = tuple(dict.fromkeys(t for t in op.operands if not (t.is_constant or t.is_variable)))
    if not values.keys() >= {*inputs, *op.outputs}:
        return {}
    target, calls = target.without_slow_kernels(integer=True), {}
    for level, mode in target.levels.items():
        with suppress(UserError):  # Such as a custom operator, or a mask that no scale holds.
            if model := _alone(op, inputs, values, target, mode):
                calls[level] = target.runtime.load(model).repeater([values[t] for t in inputs])
    *seconds, idle = least_seconds([*calls.values(), _idle_call(target)], _SECONDS)
    return {
        level: round(1e6 * max(x - idle, 0), 3) for level, x in zip(calls, seconds, strict=True)
    }


def _alone(
    op: Operator, inputs: tuple[Tensor, ...], values: Values, target: Target, mode: Mode
) -> Model | None:
    """A model of just this operator, with inputs and outputs in the types that it computes on."""
    spans = {
        t: (float(finite.min(initial=0)), float(finite.max(initial=0)))
        for t in (*inputs, *op.outputs)
        if t.is_float
        for finite in [values[t][np.abs(values[t]) < MASK_FACTOR]]
    }
    if op.has(Trait.CONVERTS):
        if mode not in target.integer_modes.values():
            return None
        real, grid = inputs[0].like(""), activation_grid(spans[inputs[0]], mode.activations)
        ends = real, real.like("", grid.dtype, grid)
        before, after = ends if op.code == "QUANTIZE" else reversed(ends)
        graph = Graph((before,), (after,), (Operator(op.code, (before,), (after,)),))
        return target.export(Model((graph,)))
    types = [
        tuple(mode.activations if t.is_float else t.dtype for t in side)
        for side in (inputs, op.outputs)
    ]
    scheme = Scheme(target, mode, {}, types[0], types[1], target.levels)
    model = Model((Graph(inputs, op.outputs, (op,)),))
    recipe = Recipe(model, scheme, Ranges(spans), Propagation.full)
    # Float arithmetic takes as long on any weights, so float32 stands for all of them.
    repeats = mode.compute is Compute.float and mode != FLOAT
    return None if repeats or recipe.resolve(op, mode) != mode else recipe.build({})


def _idle_call(target: Target) -> Callable[[], object]:
    """A call of a model that does next to nothing, whose time is the cost of any call."""
    b, x = Builder(), Tensor("", DType.float32, (1,))
    graph = Graph((x,), (b.map("ABS", x),), tuple(b.operators))
    return target.runtime.load(Model((graph,))).repeater([np.zeros(1, np.float32)])
