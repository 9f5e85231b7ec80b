"""The integer kernels of an Ethos-U, and those of TFLM for what falls to the CPU.

Vela decides which operators the NPU takes. So this table has every int8 kernel that either has,
and leaves out only the int16 ones that would move an operator from the NPU to the CPU.
tests/pipeline/targets/test_ethos_u.py compiles every row.
"""

import math
from dataclasses import replace

from pipeline.graph.ops import OPS, UNKNOWN
from pipeline.targets.ethos_u.split_weights import SPLIT, finest_sum
from pipeline.targets.kernel import KernelTable, merged, rows
from pipeline.targets.litert.kernels import INT8, INT16
from pipeline.targets.tflm import kernels as tflm
from pipeline.targets.tflm.kernels import litert_rows

# The 16-bit SOFTMAX counts each element as at least exp(-10). Over this many, that is 2%.
_LONGEST_SOFTMAX = 512

_ANY_NPU = merged(
    {
        code: {mode: kernel for mode, kernel in row.items() if mode in (INT8, INT16)}
        for code, row in tflm.KERNELS.items()
    },
    litert_rows("GELU LOG RELU_0_TO_1 RELU_N1_TO_1", INT8),
    litert_rows("EXP MIRROR_PAD REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR TILE", INT8, INT16),
    rows(
        "SOFTMAX",
        replace(
            tflm.KERNELS["SOFTMAX"][INT16],
            accepts=lambda op: math.prod(op.operands[0].shape[-1:]) <= _LONGEST_SOFTMAX,
        ),
        INT16,
    ),
)
_U55 = {**_ANY_NPU, **litert_rows("BATCH_MATMUL", INT8)}


def _with_split_weights(table: KernelTable) -> KernelTable:
    """An operator without weights runs in that mode as it does in int16."""
    wide = {code: row[INT16] for code, row in table.items() if INT16 in row}
    wide |= {
        c: replace(k, finest=finest_sum) for c, k in wide.items() if OPS.get(c, UNKNOWN).layout
    }
    return merged(table, {code: {SPLIT: kernel} for code, kernel in wide.items()})


KERNELS = {
    **dict.fromkeys(("u55", "u65"), _with_split_weights(_U55)),
    "u85": _with_split_weights(merged(_ANY_NPU, litert_rows("GATHER", INT16))),
}
"""By the NPU's family."""
