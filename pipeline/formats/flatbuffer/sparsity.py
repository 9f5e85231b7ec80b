"""Expands sparse constants. Each dimension, or block's, is a level of a tree: dense or CSR."""

import math
from typing import Any

import numpy as np

from pipeline.graph import Array, Tensor

_CSR = 1


def densify(tensor: Tensor) -> Array:
    assert tensor.data is not None
    places, dense = positions(tensor), np.zeros(tensor.size, tensor.data.dtype)
    dense[places] = tensor.data[: len(places)]
    return dense.reshape(tensor.shape)


def layout_key(tensor: Tensor) -> tuple[object, ...]:
    """Return a key that is equal for sparse tensors that lay the same stored values out alike."""
    layout = tensor.extra["sparsity"]
    vectors = [layout.traversalOrder, layout.blockMap]
    for level in layout.dimMetadata:
        vectors += [level.format, level.denseSize], *_vectors(level)
    return tensor.shape, *(_integers(vector).tobytes() for vector in vectors)


def _integers(values: Any) -> Array:
    return np.asarray([] if values is None else values, np.int64)


def _vectors(level: Any) -> list[Array]:
    return [_integers(v and v.values) for v in (level.arraySegments, level.arrayIndices)]


def positions(tensor: Tensor) -> Array:
    """Index the stored values in the flattened dense tensor. A ValueError names any fault."""
    assert tensor.data is not None
    layout, shape, stored = tensor.extra["sparsity"], tensor.shape, tensor.data.size
    order, blocked = (_integers(v).tolist() for v in (layout.traversalOrder, layout.blockMap))
    levels, rank = layout.dimMetadata or [], len(shape)
    if sorted(order) != list(range(rank + len(blocked))) or len(levels) != len(order):
        raise ValueError(f"the traversal order {order}, which does not fit its shape")
    sizes, steps = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for block, axis in enumerate(blocked):
        size = levels[order.index(rank + block)].denseSize
        if not 0 <= axis < rank or size < 1 or sizes[axis] % size:
            raise ValueError(f"blocks of {size} along axis {axis}, which do not fit its shape")
        sizes.append(size)
        steps.append(steps[axis])
        sizes[axis] //= size
        steps[axis] *= size
    places = np.zeros(1, np.int64)
    for depth, (dimension, level) in enumerate(zip(order, levels, strict=True)):
        size, step = sizes[dimension], steps[dimension]
        if level.format == _CSR:
            segments, indices = _vectors(level)
            counts = np.diff(segments)
            if len(counts) != len(places) or segments[:1].any() or counts.min(initial=0) < 0:
                raise ValueError("segments that do not fit its rows")
            if counts.sum() != len(indices) or ((indices < 0) | (indices >= size)).any():
                raise ValueError("indices out of range")
            places = np.repeat(places, counts) + step * indices
        else:
            # Whatever lies below must account for each entry: this bounds the memory used here.
            below = (len(_vectors(x)[0]) for x in levels[depth:] if x.format == _CSR)
            if size != level.denseSize or len(places) * size > next(below, stored):
                raise ValueError(f"a dense dimension of {level.denseSize} that does not fit")
            places = (places[:, None] + step * np.arange(size if len(places) else 0)).reshape(-1)
    if len(places) > stored:
        raise ValueError(f"{len(places)} entries, but {stored} values")
    return places
