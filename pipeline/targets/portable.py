"""The default form of `target=circle`: ONE's scheme, as far as onert computes it rightly.

onert ignores all scales but the first in FULLY_CONNECTED, and the output's scale in several other
operators, without an error. tests/pipeline/targets/test_portable.py runs every operator on it.
"""

from collections.abc import Container, Mapping
from pathlib import Path

import numpy as np

from pipeline.analysis.shapes import computed_shapes
from pipeline.engine.score import Score, Scorer, decibels
from pipeline.errors import UserError, some
from pipeline.formats.samples import Sample, Samples
from pipeline.graph import FLOAT, Array, DType, Granularity, Mode, Model, Operator
from pipeline.graph.mode import UINT8
from pipeline.rewrite import spelling
from pipeline.rewrite.base import until_settled
from pipeline.rewrite.dense import dense_to_pointwise, with_layer_names
from pipeline.rewrite.shapes import merge_reshapes, share_reshapes
from pipeline.targets.circle import INT16, Circle
from pipeline.targets.kernel import merged
from pipeline.targets.onert import support
from pipeline.targets.onert.rewrites import LAST_TOUCHES
from pipeline.targets.onert.runtime import OnertRuntime
from pipeline.targets.runtime import Latency, Runtime
from pipeline.targets.target import Target

# onert's per-channel kernels are plain loops, so a result is tried on about this much work.
_TRIED_MACS = 2e9
# onert rounds differently, which moves a figure by a few decibels; a good one may move more.
_WORSE_BY_DB, _GOOD_DB = 10.0, 30.0
_ADVICE = "For ONE's NPU back ends alone, use experiment=npu or quantize.portable=false."

# These do not rescale on onert, or have a fixed output there.
_ONERT_ROWS = {
    code: row
    for code, row in support.KERNELS.items()
    if (row[UINT8].strict and code != "CONCATENATION") or code == "L2_NORMALIZATION"
}


class _TriedOnOnert(Runtime):
    """Scores by simulation, as any back end would compute, and tries the result on onert."""

    onert = OnertRuntime()
    name = f"simulation, then {onert.name}"

    def check(
        self, path: Path, result: Model, reference: Model, samples: Samples | None
    ) -> str | None:
        if support.refusal(result):
            return None
        if misread := [f"{op} ({why})" for op in result.operators if (why := _misreading(op))]:
            raise UserError(f"onert would miscompute {some(misread, 4)}. {_ADVICE}")
        if self.onert.is_simulated or not samples:
            return None
        macs = sum(op.macs for op in result.operators) + 1
        for tried in (samples.spread(max(int(_TRIED_MACS // macs), 1)), samples):
            scorer = Scorer(reference, tried)
            try:
                real = scorer.score(self.onert.load(result))
            except UserError as error:
                return " ".join(str(error).split())
            simulated = np.array(scorer.score(self.load(result)).part_sqnr_db)
            verdict = f"On onert the worst output has {real.worst_sqnr_db:.1f} dB"
            least = np.minimum(simulated - _WORSE_BY_DB, _GOOD_DB)
            if np.all((_usual_sqnr_db(real) >= least) | (least < 0)):
                return f"{verdict}, over {len(tried)} sample(s)."
        raise UserError(f"{verdict}, but {simulated.min():.1f} dB in the simulation. {_ADVICE}")

    def latency(self, result: Model, source: Model, sample: Sample) -> Latency | None:
        return self.onert.latency(result, source, sample)


def _usual_sqnr_db(score: Score) -> Array:
    """Leave out the noisiest tenth of the samples. Near a tie, another rounding moves one far."""
    kept = np.argsort(score.noise, 0)[: len(score.noise) - len(score.noise) // 10]
    signal, noise = (np.take_along_axis(x, kept, 0).sum(0) for x in (score.signal, score.noise))
    return np.asarray(decibels(signal, noise))


def _misreading(op: Operator) -> str | None:
    grid = op.weights.grid if op.code == "FULLY_CONNECTED" and not op.weights.block else None
    return "a scale for each channel" if grid and len(grid.scale) > 1 else support.obstacle(op)


class Portable(Circle):
    """Writes Circle files that onert either computes rightly or refuses."""

    kernels = merged(Circle.kernels, _ONERT_ROWS)
    runtime = _TriedOnOnert()
    keeps_pools = widens_pools = True  # circle-interpreter crashes on a uint8 MEAN.
    rewrites = (
        spelling.ungroup_convs,
        spelling.uneven_splits_to_slices,
        spelling.flatten_slices,
        spelling.keep_reduced_axes,
        spelling.unfuse_rare_activations,
        spelling.spell_out_ropes,
    )
    export_rewrites = (
        dense_to_pointwise,
        share_reshapes,
        until_settled(merge_reshapes),
        with_layer_names,
        *LAST_TOUCHES,
    )

    def runs_on(self, result: Model) -> str:
        if lacking := support.refusal(result):
            return f"NPU back ends of Samsung ONE (onert refuses it, as it has no {lacking})"
        floats = any(
            t.is_float for op in result.operators if op.code != "DEQUANTIZE" for t in op.outputs
        )
        return "onert, where target=onert is faster" + (
            "; experiment=npu is for hardware without float"
            if floats
            else ", and NPU back ends of Samsung ONE"
        )

    def revised(
        self,
        model: Model,
        modes: Mapping[Operator, Mode],
        *,
        pinned: Container[str],
        spare: Container[str],
        allow_float: bool,
    ) -> Mapping[Operator, Mode]:
        """Where nothing needs 16 bits, run in float what onert has no integer kernel for."""
        wide = [op for op, mode in modes.items() if mode.activations is DType.int16]
        narrow = [op for op, mode in modes.items() if mode.activations is DType.uint8]
        needed = [op for op in wide if op.layer not in spare or not allow_float]
        if needed or not all(map(support.has_kernel, modes)):
            return {}
        late = set[Operator]().union(*map(computed_shapes, model.graphs))
        one_scale = UINT8._replace(granularity=Granularity.layer)
        lacking = [op for op in narrow if op.code in support.FLOAT_ONLY]
        floats = [*wide, *lacking] * (allow_float and not any(op.layer in pinned for op in lacking))
        return {
            # onert's per-channel kernels prepare their scales early, and crash on these shapes.
            **{op: one_scale for op in narrow if op.layout and op in late},
            # Its uint8 SUM is wrong, and it refuses the int16 one.
            **{op: INT16 for op in lacking if op.code == "SUM"},
            **dict.fromkeys(floats, FLOAT),
        }


def portable(target: Target) -> Target:
    """The portable form of `target=circle`. Any other target, derived ones too, is its own."""
    return Portable() if type(target) is Circle else target
