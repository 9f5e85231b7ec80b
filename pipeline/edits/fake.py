"""ConvertToFakeQuantizedModel: a float model that rounds wherever the integer one does.

uint8 CONV -> t    =>    float CONV -> t -> QUANTIZE -> DEQUANTIZE
"""

from collections.abc import Callable
from dataclasses import replace

from pipeline.edits.edit import Edit
from pipeline.errors import UserError
from pipeline.graph import DType, Graph, Model, Operator, Tensor
from pipeline.graph.operator import Activation
from pipeline.targets import Target

# ONE's list of the operators that round only where their output has a grid of its own.
_MOVING = frozenset(
    """CAST CONCATENATION DEPTH_TO_SPACE GATHER PACK RESHAPE SLICE SPACE_TO_DEPTH SPLIT SPLIT_V
    STRIDED_SLICE TRANSPOSE UNPACK""".split()  # noqa: SIM905
)


class ConvertToFakeQuantizedModel(Edit):
    """This edit makes every operator float, and rounds its outputs on their old grids."""

    def apply(self, model: Model, target: Target, note: Callable[[str], None]) -> Model:
        types = {t.dtype for t in model.activations if t.is_quantized}
        if not any(tensor.is_quantized for tensor in model.tensors):
            raise UserError(
                "ConvertToFakeQuantizedModel needs a quantized model, but this one is float. Use "
                "quantize=QuantizeWithMinMax quantize.then=[ConvertToFakeQuantizedModel]."
            )
        if DType.int16 in types.difference(target.io_types):
            raise UserError(f"target={target.name} cannot round to int16. Use circle or litert.")
        return model.with_graphs(_Faking().graph(graph) for graph in model.graphs)


class _Faking:
    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self.seen: dict[Tensor, Tensor] = {}
        """What the readers of each tensor get."""

    def graph(self, graph: Graph) -> Graph:
        inputs = tuple(map(self.read, graph.inputs))
        for tensor in graph.inputs:
            self.round(tensor)
        for op in graph.operators:
            self.operator(op)
        outputs = tuple(map(self.read, graph.outputs))
        return Graph(inputs, outputs, tuple(self.operators), graph.name)

    def read(self, tensor: Tensor) -> Tensor:
        if tensor.grid and (tensor.is_quantized or tensor.is_float) and tensor not in self.seen:
            self.seen[tensor] = (
                replace(tensor.like(f"{tensor.name}_DQ"), data=tensor.values)
                if tensor.is_quantized and tensor.is_constant
                else replace(tensor, dtype=DType.float32, grid=None, recorded=None)
            )
        return self.seen.get(tensor, tensor)

    def operator(self, op: Operator) -> None:
        if op.code == "DEQUANTIZE" and op.operands[0].is_quantized:
            self.seen[op.outputs[0]] = self.read(op.operands[0])
        elif op.code == "QUANTIZE":
            self.pair(self.read(op.operands[0]), op.outputs[0], op.outputs[0].name)
        else:
            made = op.rewired({t: self.read(t) for t in (*op.operands, *op.outputs)})
            self.operators.append(made.with_cast_types())
            grids = {t.grid for t in op.operands if t.is_quantized or t.is_float}
            moves = op.code in _MOVING and op.activation is Activation.NONE
            for tensor in op.outputs:
                if not (moves and grids == {tensor.grid}):
                    self.round(tensor)

    def round(self, tensor: Tensor) -> None:
        if tensor.is_quantized:
            self.pair(self.read(tensor), tensor, f"{tensor.name}_FQ_Quantize")

    def pair(self, unrounded: Tensor, tensor: Tensor, name: str) -> None:
        integers = replace(tensor, name=name)
        self.seen[tensor] = real = tensor.like(f"{name}_FQ_Dequantize")
        self.operators.append(Operator("QUANTIZE", (unrounded,), (integers,)))
        self.operators.append(Operator("DEQUANTIZE", (integers,), (real,)))
