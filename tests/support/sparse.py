"""Sparse constants, encoded by a plain walk that shares nothing with the decoder."""

import numpy as np
from ai_edge_litert import schema_py_generated as fb

from pipeline.graph import DType, Tensor


def sparse(values, block=None, name="sparse"):
    """The last dimension is CSR; `block` gives a block size for the first and last."""
    rank, tree, blocked = values.ndim, values, []
    if block:
        first, *middle, last = values.shape
        tree = values.reshape(first // block[0], block[0], *middle, last // block[1], block[1])
        tree, blocked = np.moveaxis(tree, 1, -2), [0, rank - 1]
        if block[0] == 1:
            tree, blocked = tree[..., 0, :], [rank - 1]
    segments, indices, stored = [0], [], []
    for row in np.ndindex(tree.shape[: rank - 1]):
        for column, entry in enumerate(tree[row]):
            if entry.any():
                indices.append(column)
                stored.append(entry)
        segments.append(len(indices))
    levels = [fb.DimensionMetadataT(denseSize=size) for size in tree.shape]
    vectors = fb.Int32VectorT(segments), fb.Int32VectorT(indices)
    levels[rank - 1] = fb.DimensionMetadataT(1, 0, 1, vectors[0], 1, vectors[1])
    layout = fb.SparsityParametersT(list(range(tree.ndim)), blocked, levels)
    data = np.array(stored, values.dtype).reshape(-1)
    return Tensor(name, DType[values.dtype.name], values.shape, data, extra={"sparsity": layout})
