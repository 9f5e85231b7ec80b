"""What the targets' kernels for weights in blocks have in common."""

from collections.abc import Callable

from pipeline.graph import Operator, constant
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, require
from pipeline.graph.mode import Q4_0, Q8_0
from pipeline.rewrite.base import Changes, each_match
from pipeline.targets.kernel import Kernel, rows

_OPTIONS = "FullyConnectedOptions"


def rows_divide(block: int) -> Callable[[Operator], bool]:
    """Accept an operator that reads whole rows of a matrix, where they divide into such blocks."""

    def accepts(op: Operator) -> bool:
        shape, plain = op.weights.shape, not (op.option("axis") or op.option("batchDims"))
        return plain and len(shape) == 2 and shape[1] % block == 0

    return accepts


GGML_KERNELS = {
    **rows("FULLY_CONNECTED", Kernel(accepts=rows_divide(32)), Q4_0, Q8_0),
    **rows("GATHER", Kernel(accepts=rows_divide(32)), Q4_0),
}
"""A Circle file holds weights in blocks as GGML does. These are the forms that onert runs."""
GGML_LEVELS = {mode.level: mode for mode in (Q4_0, Q8_0)}


@each_match
def bare_ggml_products(_: Matcher, op: Operator) -> Changes:
    """FULLY_CONNECTED in blocks     =>     RESHAPE -> FULLY_CONNECTED -> ADD -> RESHAPE

    onert's kernel only multiplies two matrices: it has no bias, activation or other rank.
    """
    require(op.code == "FULLY_CONNECTED" and op.weights.block)
    x, output, (width, depth) = op.data_input, op.outputs[0], op.weights.shape
    flattens, adds = x.shape[1:] != (depth,), bool(op.bias or op.activation)
    require(flattens or adds or len(output.shape) != 2)
    b, shape = Builder(op.layer), output.shape
    x = b.reshape(x, (-1, depth)) if flattens else x
    product = b.add(op.code, (x, op.weights, None), (x.shape[0], width), _OPTIONS)
    if adds:
        inputs = product, op.bias or constant(f"{op.name}_bias", 0)
        made = output if product.shape == shape else product.shape
        product = b.add("ADD", inputs, made, fusedActivationFunction=int(op.activation))
    if product is not output:
        b.reshape(product, output.shape_signature or shape, output)
    return {op: b.operators}
