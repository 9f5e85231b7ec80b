"""TFLM's kernels: those of LiteRT, less what it lacks, and with what `expansions` makes up for.

tests/pipeline/targets/test_tflm_kernels.py runs every row on the real interpreter.
"""

from dataclasses import replace

from pipeline.graph import Mode
from pipeline.targets.kernel import Kernel, KernelTable, merged, rows
from pipeline.targets.litert import limits
from pipeline.targets.litert.kernels import INT8, INT8_W4, INT16
from pipeline.targets.litert.kernels import KERNELS as LITERT_KERNELS
from pipeline.targets.tflm.operators import METHODS

_FLOAT_ONLY = "EXP LOG SQRT"
_NOT_WIDE = """BATCH_TO_SPACE_ND DIV EMBEDDING_LOOKUP FILL GATHER GATHER_ND MIRROR_PAD REDUCE_MAX
    REDUCE_MIN RESIZE_BILINEAR SPACE_TO_BATCH_ND"""


def litert_rows(codes: str, *modes: Mode) -> KernelTable:
    """LiteRT's kernels for some operators in some modes, less its speeds and its hybrid lookup."""
    return {
        code: {
            m: replace(k, slow=False, by_row=False)
            for m, k in LITERT_KERNELS[code].items()
            if m in modes
        }
        for code in codes.split()
    }


def _having(mode: Mode, *, but: str = "") -> KernelTable:
    codes = (code for code, row in LITERT_KERNELS.items() if mode in row and code in METHODS)
    return litert_rows(" ".join(code for code in codes if code not in but.split()), mode)


KERNELS = merged(
    _having(INT8, but=_FLOAT_ONLY),
    _having(INT16, but=f"{_FLOAT_ONLY} {_NOT_WIDE}"),
    _having(INT8_W4),
    # A 16-bit lookup keeps its 8-bit table, and TFLM misreads one with a scale for each row.
    rows(
        "EMBEDDING_LOOKUP GATHER GATHER_ND",
        replace(LITERT_KERNELS["GATHER_ND"][INT8], accepts=lambda op: op.has_weights),
        INT16,
    ),
    # Its table is far off near zero, but less so than the only other integer kernel.
    rows("RSQRT", Kernel(3), INT16),
    rows("GELU", Kernel(finest=limits.rescaled), INT8, INT16),
    rows("HARD_SWISH", Kernel(finest=limits.rescaled), INT16),
    rows("SQUARED_DIFFERENCE", Kernel(finest=limits.shifted_square), INT16),
)
