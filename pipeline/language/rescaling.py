"""Moves range between a product's inputs and its weights, which leaves its result as it is.

    x -> FULLY_CONNECTED(W)     =>     x -> MUL(1 / s) -> FULLY_CONNECTED(W * s)

A column with large inputs gets large weights, and so finer steps within its block. Its inputs
shrink, and no longer set the step to which the kernel rounds all the others. This is the idea of
AWQ (Lin et al., 2023) and SmoothQuant (Xiao et al., 2022). A norm's gain takes the MUL's place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from pipeline.analysis.weights import address
from pipeline.config.language import LANGUAGE
from pipeline.graph import Array, Graph, Mode, Model, Operator, Tensor, constant
from pipeline.graph.builder import Builder
from pipeline.graph.mode import Compute
from pipeline.graph.ops import COMPOSITE
from pipeline.language.estimates import input_error, some_rows, weight_error
from pipeline.language.interface import is_lookup
from pipeline.language.moments import moments_of
from pipeline.language.program import Program, Site, is_product
from pipeline.language.rounding import decoded
from pipeline.language.stream import Stream, advance
from pipeline.run.cache import Arrays
from pipeline.util.mapped import Store
from pipeline.util.progress import track
from pipeline.util.workers import each


def measure_factors(program: Program, texts: Sequence[Array], modes: Mapping[int, Mode]) -> Arrays:
    """The factors of each site that gains from them, by its number, for weights in these modes."""
    stream, factors, taken = Stream.of(program, texts, decoded), {}, set[int]()
    for number, site in enumerate(track(program.sites, "rescale", len(program.sites))):
        keys = [address(op.weights) for op in site.products]
        if taken.isdisjoint(keys) and all(key in modes for key in keys):
            taken.update(keys)
            advance([stream], site)
            if (best := _best_factors(site, stream, modes[keys[0]])) is not None:
                factors[str(number)] = best
    return factors


def _best_factors(site: Site, stream: Stream, mode: Mode) -> Array | None:
    moments = moments_of(site, stream)
    importance = moments.compensator().importance[0]
    rows = np.concatenate([some_rows(op.weights.values) for op in site.products])
    inputs = some_rows(np.concatenate([stream.inputs(i, site) for i in range(len(stream.states))]))
    columns = np.square(rows).mean(0)
    balance = np.sqrt(importance / (columns + 1e-3 * columns.mean() + 1e-20))
    balance /= np.median(balance)
    most = LANGUAGE.most_factor
    options = [np.clip(balance**x, 1 / most, most).astype("f4") for x in (0, *LANGUAGE.exponents)]

    def error(factors: Array) -> float:
        scaled = rows * factors
        rounds = (
            mode.compute is Compute.dynamic and stream.program.model.format.rounds_hybrid_inputs
        )
        own = weight_error(scaled, mode, importance / np.square(factors))
        return own + rounds * input_error(scaled, inputs / factors)

    errors = list(each(error, options))
    best = int(np.argmin(errors))
    return options[best] if errors[best] < LANGUAGE.rescale_gain * errors[0] else None


def rescaled(model: Model, program: Program, factors: Arrays) -> Model:
    """Apply the factors of `measure_factors` to each use of their weights, in all graphs."""
    by_weight = {
        address(op.weights): values
        for number, values in factors.items()
        for op in program.sites[int(number)].products
    }
    store = Store()
    scaled = {key: store.product(program.weights[key].values, x) for key, x in by_weight.items()}
    return model.with_graphs(_rescaled(model, graph, by_weight, scaled) for graph in model.graphs)


def _rescaled(
    model: Model, graph: Graph, factors: Mapping[int, Array], scaled: Mapping[int, Array]
) -> Graph:
    def own(op: Operator) -> Array | None:
        return factors.get(address(op.weights)) if is_product(op) or is_lookup(op) else None

    changes: dict[Operator, list[Operator]] = {}
    inputs: dict[tuple[Tensor, int], Tensor] = {}
    for op in graph.operators:
        if (values := own(op)) is None:
            continue
        b, name = Builder(f"{op.layer}/rescaled"), f"{op.name}/rescaled"
        made = op.with_weights(replace(op.weights, data=scaled[address(op.weights)]))
        undo = constant(f"{name}_factors", 1 / values)
        if is_lookup(op):
            rows = op.outputs[0].like(name)
            b.map("MUL", rows, undo, into=op.outputs[0])
            changes[op] = [replace(made, outputs=(rows,)), *b.operators]
            continue
        x = op.data_input
        if (key := (x, id(values))) not in inputs:
            alone = x not in graph.outputs and all(own(r) is values for r in graph.consumers[x])
            maker = graph.producer.get(x)
            if alone and maker and maker not in changes and (at := _gain(model, maker)) is not None:
                gain = maker.operands[at]
                changes[maker] = [maker.with_inputs({at: replace(gain, data=gain.values / values)})]
                inputs[key] = x
            else:
                flat = x if x.shape[-1:] == values.shape else b.reshape(x, (-1, len(values)))
                inputs[key] = b.map("MUL", flat, undo, into=flat.like(name))
        changes[op] = [*b.operators, made.with_inputs({0: inputs[key]})]
    return graph.replacing(changes)


def _gain(model: Model, op: Operator) -> int | None:
    """The position of the constant by which an operator ends up multiplying each channel."""
    last, operands = op, op.operands
    if op.code == COMPOSITE and len(op.outputs) == 1:
        body = model.graphs[op.subgraphs[0]]
        last = body.producer.get(body.outputs[0], op)
        operands = [t if body.sole_consumer(t) is last else body.outputs[0] for t in body.inputs]
    if last.code != "MUL" or last.activation:
        return None
    for at, (given, inner) in enumerate(zip(op.operands, operands, strict=True)):
        by_channel = given.shape[-1:] == op.outputs[0].shape[-1:] == (given.size,)
        if given.is_constant and by_channel and last.operands.count(inner) == 1:
            return at
    return None
