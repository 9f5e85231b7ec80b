"""The operators that TFLM has at all, and the methods that add them to its resolver."""

from pipeline.errors import UserError, some
from pipeline.graph import DType, Model, Operator

_BUILTIN = """ABS ADD ADD_N ARG_MAX ARG_MIN ASSIGN_VARIABLE AVERAGE_POOL_2D
    BATCH_TO_SPACE_ND BROADCAST_ARGS BROADCAST_TO CALL_ONCE CAST CEIL CONCATENATION CONV_2D COS
    DEPTH_TO_SPACE DEPTHWISE_CONV_2D DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL
    EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GATHER_ND GREATER
    GREATER_EQUAL HARD_SWISH IF L2_NORMALIZATION L2_POOL_2D LEAKY_RELU LESS LESS_EQUAL LOG
    LOG_SOFTMAX LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM
    MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PRELU QUANTIZE READ_VARIABLE REDUCE_ALL REDUCE_MAX
    REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT
    SELECT_V2 SHAPE SIN SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE
    SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM SVDF TANH TRANSPOSE TRANSPOSE_CONV UNPACK
    VAR_HANDLE WHILE ZEROS_LIKE"""

METHODS = {
    **{code: f"Add{code.title().replace('_', '')}" for code in _BUILTIN.split()},
    "BATCH_MATMUL": "AddBatchMatMul",
    "CUMSUM": "AddCumSum",
    "PADV2": "AddPadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "AddUnidirectionalSequenceLSTM",
    "CUSTOM(TFLite_Detection_PostProcess)": "AddDetectionPostprocess",
    "CUSTOM(ethos-u)": "AddEthosU",
}
"""By `Operator.label`, the method of `tflite::MicroMutableOpResolver`."""

_MOST_AXES = {"L2_NORMALIZATION": 4, "STRIDED_SLICE": 4}
_MOST_AXES |= dict.fromkeys(("BROADCAST_TO", "PAD", "PADV2", "SLICE", "TRANSPOSE"), 5)
_MOST_AXES_OF_ANY = 6
MOST_JOINED = 10
"""The inputs of a CONCATENATION."""


def resolver_methods(model: Model) -> list[str]:
    """The methods that a model's resolver must call. Raises a `UserError` if one is missing."""
    refuse_missing(model.operators)
    return sorted({METHODS[op.label] for op in model.operators})


def refuse_missing(operators: list[Operator]) -> None:
    """Raise a `UserError` if TFLM cannot run one of the operators, however it is quantized."""
    if missing := [op for op in operators if op.label not in METHODS]:
        raise UserError(
            f"TFLM has no kernel of any type for {some(missing, 4)}. Replace that in the model, "
            "or leave it to the application."
        )
    for op in operators:
        if form := _missing_form(op):
            raise UserError(f"TFLM cannot run {op} {form}. Replace that in the model.")


def _missing_form(op: Operator) -> str | None:
    most = _MOST_AXES.get(op.code, _MOST_AXES_OF_ANY)
    if any(len(tensor.shape) > most for tensor in (*op.operands, *op.outputs)):
        return f"on more than {most} axes"
    if op.info.table is not None and op.weights.dtype not in (DType.float32, DType.int8):
        return f"on {op.weights.dtype} values"
    if op.code == "CONCATENATION" and len(op.operands) > MOST_JOINED:
        return f"on more than {MOST_JOINED} tensors"
    amounts = op.operands[2] if op.code == "SPACE_TO_BATCH_ND" else None
    return "with padding" if amounts and (amounts.data is None or amounts.data.any()) else None
