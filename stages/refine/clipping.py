"""Chooses each activation's 8-bit range by what rounding and clipping it do to the outputs.

The two are measured apart, as they differ: rounding noise averages out in later operators, while
clipping removes the strongest features. Their ratio then weighs the histogram's two errors.
"""

import numpy as np

from pipeline.analysis.proxy_outputs import with_proxy_outputs
from pipeline.config.tuning import TUNING
from pipeline.engine.probe import Change, Probe
from pipeline.formats.samples import Samples
from pipeline.graph import DType, Grid, Model, Range
from pipeline.graph.operator import Activation
from pipeline.plan.groups import Group
from stages.refine.histograms import Histogram, counted_samples, histograms


def by_output(model: Model, groups: list[Group], samples: Samples) -> dict[Group, Range]:
    probe = Probe(with_proxy_outputs(model))
    rounding = {
        g: Change(dict.fromkeys(g.tensors, Grid.of(DType.int32, g.grid.scale))) for g in groups
    }
    work, fewest = TUNING.clipping_work, TUNING.min_clipping_samples
    probed = groups[:: int(probe.work([*rounding.values()], fewest) // work) + 1]
    changes = [rounding[group] for group in probed]
    samples = counted_samples(model, samples)
    few = samples.spread(probe.affordable(changes, work / 2, fewest))
    probe.load(few)
    noises = dict(zip(probed, probe.noises(changes, "try rounding").mean(1), strict=True))
    minor = TUNING.minor_noise * float(np.mean([*noises.values()]))
    spans = {g: _roomy(model, g, minor / (n + 1e-300)) for g, n in noises.items() if n <= minor}
    major = [group for group in groups if group not in spans]
    of_all, of_few = histograms(model, major, samples, few)
    trials = {
        (group, side): trial
        for group, histogram in zip(major, of_few, strict=True)
        if group in noises
        for side in (0, 1)
        if (trial := _trial(histogram, side))
    }
    changes = [Change(dict.fromkeys(g.tensors, grid)) for (g, _), (grid, _) in trials.items()]
    clipped = zip(trials.items(), probe.noises(changes, "try clipping").mean(1), strict=True)
    gains = {key: noise / noises[key[0]] / ratio for (key, (_, ratio)), noise in clipped}
    usual = float(np.median([*gains.values()])) if gains else 1.0
    for group, histogram in zip(major, of_all, strict=True):
        harms = [gains.get((group, side), usual) for side in (0, 1)]
        sides = [TUNING.clipping_caution * (x + TUNING.clipping_prior * usual) for x in harms]
        spans[group] = _bounded(model, group, histogram.best(sides))
    return spans


def _roomy(model: Model, group: Group, price: float) -> Range:
    """Widen a range for `price` times its noise. An input keeps its grid, which may be exact."""
    (low, high), fed = group.grid.span, group.tensors[0] in model.main.inputs
    factor = 1 if fed else min(np.sqrt(1 + price), TUNING.max_range_growth)
    return _bounded(model, group, (low * factor, high * factor))


def _bounded(model: Model, group: Group, span: Range) -> Range:
    ops = [model.main.producer.get(tensor) for tensor in group.tensors]
    capped = any(op and (op.code == "RELU6" or op.activation is Activation.RELU6) for op in ops)
    return span[0], min(span[1], max(6, group.grid.span[1])) if capped else span[1]


def _trial(histogram: Histogram, side: int) -> tuple[Grid, float] | None:
    """Find a fine grid that clips one side, and its squared error over that of rounding."""
    width = histogram.span[1] - histogram.span[0]
    limits = histogram.span[side] * np.linspace(0.98, 0.05, 32)
    ratios = histogram.clipping(side, limits, unseen=False) / max(histogram.rounding(width), 1e-300)
    if ratios[-1] < TUNING.clipping_trial:
        return None
    at, scale = int(np.argmax(ratios >= TUNING.clipping_trial)), width / 2**20
    # The other end lies 2**32 steps away, so it clips nothing.
    zero = DType.int32.limits[side] - round(limits[at] / scale)
    return Grid.of(DType.int32, scale, zero), ratios[at]
