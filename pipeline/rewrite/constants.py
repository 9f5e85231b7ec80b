"""Turns the ways in which files store weights into plain float32 constants."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pipeline.errors import UserError
from pipeline.formats.flatbuffer.sparsity import densify, layout_key
from pipeline.graph import Array, DType, Format, Graph, Operator, Tensor, Trait
from pipeline.util.mapped import Store, release

# Circle's FULLY_CONNECTED weights format SHUFFLED16x1FLOAT32, and the rows that it interleaves.
_SHUFFLED, _SHUFFLED_ROWS = 127, 16


class Folder:
    """Folds the constants of one model. A buffer that is folded twice gives one array."""

    def __init__(self, file_format: Format) -> None:
        self.format, self.store = file_format, Store()
        self.arrays: dict[tuple[object, ...], tuple[Array | None, Array]] = {}
        self.tensors: dict[tuple[Tensor, int], Tensor] = {}

    def fold(
        self, original: Tensor, into: Tensor, compute: Callable[[], Array], *how: object
    ) -> Tensor:
        """Make `into` a constant, computed once for each buffer of `original` and each `how`."""
        key = id(original.data), *how
        if key not in self.arrays:
            # Holding the original's array keeps its id from being used again.
            self.arrays[key] = original.data, compute()
        data = self.arrays[key][1]
        if (into, id(data)) not in self.tensors:
            made = Tensor(into.name, into.dtype, data.shape, data, into.grid)
            if data.dtype == np.float32:
                made = replace(made, dtype=DType.float32, grid=None)
            self.tensors[into, id(data)] = made
        return self.tensors[into, id(data)]

    def dense(self, tensor: Tensor) -> Tensor:
        return self.fold(tensor, tensor, lambda: densify(tensor), "dense", layout_key(tensor))

    def real(self, packed: Tensor, into: Tensor) -> Tensor:
        def widened() -> Array:
            release()
            return self.store.keep(np.asarray(packed.values, "f4"))

        return self.fold(packed, into, widened, "real", packed.grid)

    def decoded(self, graph: Graph) -> Graph:
        """sparse float16 -> DENSIFY -> DEQUANTIZE -> CONV     =>     float32 -> CONV"""
        folded = {t: self.dense(t) for t in graph.tensors if t.is_sparse}
        kept = []
        for op in graph.operators:
            decodes = op.code in ("DENSIFY", "DEQUANTIZE")
            original = folded.get(op.operands[0], op.operands[0]) if decodes else None
            if original is None or not original.is_constant or original.dtype is DType.other:
                kept.append(op)
            elif op.code == "DENSIFY":
                made = op.outputs[0]
                folded[made] = replace(original, name=made.name, grid=original.grid or made.grid)
            else:
                folded[op.outputs[0]] = self.real(original, op.outputs[0])
        return graph.with_operators(kept).rewired(folded) if folded else graph

    def without_hybrids(self, graph: Graph) -> Graph:
        """int8 weights -> CONV(float)                   =>     float32 weights -> CONV
        int8 table -> GATHER -> DEQUANTIZE -> rows    =>     float32 table -> GATHER -> rows
        """
        changes: dict[Operator, list[Operator]] = {}
        for op in graph.operators:
            stored = {i: t for i, t in enumerate(op.inputs) if t and t.is_quantized}
            if not stored or op.code == "CUSTOM" or not all(t.is_constant for t in stored.values()):
                continue
            if op.code == "GATHER" and not op.weights.block:
                after = graph.sole_consumer(op.outputs[0])
                if after and after.code == "DEQUANTIZE" and 0 in stored:
                    table = self.real(stored[0], stored[0])
                    changes[op] = [replace(op.with_inputs({0: table}), outputs=after.outputs)]
                    changes[after] = []
            elif op.outputs and all(tensor.is_float for tensor in op.outputs):
                plain = op.with_inputs({i: self.hybrid(t) for i, t in stored.items()})
                if op.option("asymmetricQuantizeInputs"):
                    plain = plain.with_options(asymmetricQuantizeInputs=False)
                changes[op] = [plain]
        return graph.replacing(changes)

    def hybrid(self, weights: Tensor) -> Tensor:
        data, grid = weights.data, weights.grid
        assert data is not None and grid is not None
        # LiteRT's hybrid kernels take the symmetric uint8 of old converters as int8.
        symmetric_bytes = weights.dtype is DType.uint8 and not grid.zero_point.any()
        if symmetric_bytes and self.format.signs_hybrid_bytes:
            return self.fold(weights, weights, lambda: grid.real(data.view("i1")), "signed", grid)
        return self.real(weights, weights)

    def with_direct_weights(self, graph: Graph) -> Graph:
        """constant -> TRANSPOSE -> RESHAPE -> weights or bias     =>     constant"""
        moves: dict[Tensor, Operator] = {}
        known: dict[Tensor, Tensor] = {}

        def value(tensor: Tensor) -> Tensor:
            chain, start = [], tensor
            while start in moves and start not in known:
                chain.append(moves[start])
                start = moves[start].operands[0]
            for move in reversed(chain):
                original = move.operands[0]
                known[move.outputs[0]] = self.moved(move, known.get(original, original))
            return known[tensor]

        changes = {}
        for op in graph.operators:
            if op.has(Trait.REARRANGES):
                original, *settings = op.operands
                fixed = original.is_constant or original in moves
                if fixed and original.is_float and all(t.is_constant for t in settings):
                    moves[op.outputs[0]] = op
            elif layout := op.layout:
                given = {i: op.input(i) for i in (layout.weights, layout.bias)}
                direct = {i: value(t) for i, t in given.items() if t and t in moves}
                plain = self.unshuffled(op.with_inputs(direct) if direct else op)
                if plain is not op:
                    changes[op] = [plain]
        return graph.replacing(changes)

    def moved(self, op: Operator, original: Tensor) -> Tensor:
        made, data = op.outputs[0], original.values
        try:
            if op.code != "TRANSPOSE":
                return self.fold(original, made, lambda: data.reshape(made.shape), made.shape)
            axes = op.operands[1].values.reshape(-1).tolist()
            return self.fold(
                original, made, lambda: data.transpose(axes).copy(), "transpose", *axes
            )
        except (ValueError, TypeError) as error:
            raise UserError(f"The model is corrupt: {op} does not fit {original}.") from error

    def unshuffled(self, op: Operator) -> Operator:
        weights = op.operands[1]
        if op.option("weightsFormat") != _SHUFFLED or not weights.is_constant:
            return op
        rows, columns = weights.shape
        if rows % _SHUFFLED_ROWS:
            raise UserError(f"The model is corrupt: {op} has {rows} shuffled rows.")
        groups = weights.values.reshape(rows // _SHUFFLED_ROWS, columns, _SHUFFLED_ROWS)
        plain = self.fold(
            weights, weights, lambda: groups.transpose(0, 2, 1).reshape(rows, columns), "unshuffle"
        )
        return op.with_inputs({1: plain}).with_options(weightsFormat=0)
