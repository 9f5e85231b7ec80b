"""QuantizeWeights: symmetric per-channel integer weights under float activations."""

from dataclasses import replace

import numpy as np

from pipeline.engine.lower import with_bias
from pipeline.engine.workers import each
from pipeline.errors import UserError
from pipeline.graph import Array, DType, Graph, Grid, Model, Operator, Tensor
from pipeline.plan.arithmetic import round_within, symmetric
from pipeline.plan.weights import require_finite, stored
from pipeline.targets import Granularity, onert
from pipeline.targets.rule import LAYERS
from stages.quantize.step import Step

# The temporaries of a block of this many values stay in a core's cache.
BLOCK = 2**17
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
# The input of each lookup that holds its table.
_TABLES = {"EMBEDDING_LOOKUP": 1, "GATHER": 0}
# The versions from which LiteRT's float operators read per-channel weights, by their width.
_HYBRID = {
    "CONV_2D": {8: 5, 4: 7},
    "DEPTHWISE_CONV_2D": {8: 6},
    "FULLY_CONNECTED": {8: 12, 4: 12},
    "EMBEDDING_LOOKUP": {8: 4, 4: 4},
    "DEQUANTIZE": {8: 5, 4: 6},
}

Channels = tuple[Tensor, int]
"""A float constant and the axis of its channels."""


class QuantizeWeights(Step):
    keys = ("input_model_dtype", "output_model_dtype", "granularity", "weight_bits", "hybrid")
    takes_float = True

    @property
    def dtype(self) -> DType:
        bits = self.config.weight_bits
        if bits not in (4, 8):
            raise UserError(f"quantize.weight_bits is {bits}. Use 8 or 4.")
        # LiteRT's convolutions read int16 weights as floats, with no error.
        wide = [] if self.target.native else [DType.int16]
        allowed = [DType.int8, DType.int4, *wide] if bits == 8 else [DType.int4]
        return self.conversion(DType.float32, *allowed)

    def check(self, model: Model, *, first: bool) -> None:
        self.require_float(model)
        if self.target is onert.TARGET:
            raise UserError(
                "target=onert cannot run per-channel weights under float activations. "
                "Use quantize=QuantizeWithMinMax, target=circle or target=litert."
            )
        if self.config.granularity is Granularity.layer:
            raise UserError(
                f"quantize=QuantizeWeights has no {self.dtype} with granularity layer. Use channel."
            )
        if self.config.hybrid and not self.target.native:
            raise UserError("quantize.hybrid chooses LiteRT's kernels. Use it with target=litert.")
        _ = self.dtype

    def __call__(self, model: Model) -> Model:
        uses = {op: use for op in model.operators if (use := self.weights_of(op))}
        if not uses:
            self.note("The model has no float weights, so QuantizeWeights changed nothing.")
        wanted = list(dict.fromkeys(channels for _, channels in uses.values()))
        rounded = round_channels(wanted, self.dtype, relative=self.config.guards)
        integers = {op: (index, rounded[channels]) for op, (index, channels) in uses.items()}
        if self.target.native:
            hybrid = self.config.hybrid
            return model.with_graphs(_on_litert(g, integers, hybrid=hybrid) for g in model.graphs)
        return model.replacing({op: [op.with_inputs(dict([new]))] for op, new in integers.items()})

    def weights_of(self, op: Operator) -> tuple[int, Channels] | None:
        """The input that holds an operator's float weights, if it has any."""
        if op.code in _LAYERS:
            index, axis = LAYERS[op.code].weights, LAYERS[op.code].axis
        elif op.code in _TABLES and self.target.native and _reads_rows(op):
            index, axis = _TABLES[op.code], 0
        else:
            return None
        tensor = op.sources[index]
        return (index, (tensor, axis)) if tensor.is_float and tensor.is_constant else None


def _reads_rows(op: Operator) -> bool:
    return len(op.sources[_TABLES[op.code]].shape) == 2 and not op.option("axis")


def round_channels(
    wanted: list[Channels], dtype: DType, *, relative: bool
) -> dict[Channels, Tensor]:
    """Round in blocks of channels, on all cores. Tensors that share a buffer are rounded once."""

    def identity(tensor: Tensor, axis: int) -> tuple[object, ...]:
        return tensor.values.ctypes.data, tensor.values.strides, tensor.shape, axis

    distinct = {identity(*channels): channels for channels in wanted}
    made = {
        key: (np.empty(tensor.shape, dtype.numpy), np.empty(tensor.shape[axis], np.float32))
        for key, (tensor, axis) in distinct.items()
    }

    def round_block(block: tuple[tuple[object, ...], slice]) -> None:
        key, rows = block
        (tensor, axis), (integers, scales) = distinct[key], made[key]
        values: Array = np.moveaxis(tensor.values, axis, 0)[rows]
        others = tuple(range(1, values.ndim))
        extremes = np.array([values.min(others), values.max(others)])
        require_finite(tensor, extremes)
        grid, low, high = symmetric(extremes[0], extremes[1], dtype, relative=relative)
        np.moveaxis(integers, axis, 0)[rows] = round_within(values, grid, low, high, centred=True)
        scales[rows] = grid.scale

    blocks = []
    for key, (tensor, axis) in distinct.items():
        count = max(BLOCK * tensor.shape[axis] // tensor.size, 1)
        blocks += [(key, slice(at, at + count)) for at in range(0, tensor.shape[axis], count)]
    for _ in each(round_block, blocks):
        pass
    return {
        (tensor, axis): stored(tensor, integers, Grid.of(dtype, scales, 0, axis))
        for tensor, axis in wanted
        for integers, scales in [made[identity(tensor, axis)]]
    }


def _on_litert(
    graph: Graph, integers: dict[Operator, tuple[int, Tensor]], *, hybrid: bool
) -> Graph:
    """Layers get their weights through a DEQUANTIZE: a hybrid kernel also rounds its input."""
    operators, floats = [], {}
    for op in graph.operators:
        if op in integers:
            index, weights = integers[op]
            bits = weights.dtype.bits
            version = _HYBRID.get(op.code, {}).get(bits)
            # The lookup kernel is exact, but starts each row on a whole byte.
            if version and (weights.shape[1] * bits % 8 == 0 if op.code in _TABLES else hybrid):
                op = replace(op, version=max(op.version, version))
                if op.code == "FULLY_CONNECTED" and op.options:
                    op = op.with_options(asymmetricQuantizeInputs=True)
            else:
                if weights not in floats:
                    floats[weights] = made = weights.like(f"{weights.name}_Dequantize")
                    version = _HYBRID["DEQUANTIZE"][bits]
                    operators.append(Operator("DEQUANTIZE", (weights,), (made,), version=version))
                weights = floats[weights]
            op = op.with_inputs({index: weights})
            op = with_bias(op) if op.code in LAYERS else op
        operators.append(op)
    return graph.with_operators(operators)
