"""What the targets' kernels for weights in blocks have in common."""

from collections.abc import Callable

from pipeline.graph import Operator
from pipeline.graph.mode import Q4_0, Q8_0
from pipeline.targets.kernel import Kernel, merged, rows


def rows_divide(block: int) -> Callable[[Operator], bool]:
    """Accept an operator that reads whole rows of a matrix, where they divide into such blocks."""

    def accepts(op: Operator) -> bool:
        shape, plain = op.weights.shape, not (op.option("axis") or op.option("batchDims"))
        return plain and len(shape) == 2 and shape[1] % block == 0

    return accepts


GGML_KERNELS = merged(rows("FULLY_CONNECTED GATHER", Kernel(accepts=rows_divide(32)), Q4_0, Q8_0))
"""A Circle file holds weights in blocks as GGML does."""
