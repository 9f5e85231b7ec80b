"""Counts work in multiply-accumulates, so that what a run can afford depends on no clock."""

from collections.abc import Sequence

from pipeline.config.tuning import TUNING
from pipeline.formats.samples import Samples
from pipeline.graph import Model, Operator


def run_work(op: Operator) -> int:
    """The work to run one operator on one sample."""
    return op.macs + TUNING.element_work * sum(t.size for t in op.outputs) + TUNING.operator_work


def sample_work(operators: Sequence[Operator]) -> int:
    return sum(map(run_work, operators)) + TUNING.piece_work


def work_of(operators: Sequence[Operator], samples: int) -> int:
    """The work to build operators and run them on samples."""
    return TUNING.build_work * len(operators) + samples * sample_work(operators)


def within(work: float, model: Model, samples: Samples, fewest: int) -> Samples:
    """As many of the samples as the model can run with this much work, but at least `fewest`."""
    return samples.spread(max(int(work // sample_work(model.main.operators)), fewest))
