"""Opens samples that no file holds: arrays in memory, those of a Python function, and noise."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from pipeline.errors import UserError
from pipeline.formats.datasets.binding import bind, labels_key
from pipeline.formats.datasets.dataset import Dataset, Rows, blaming, stacked
from pipeline.formats.datasets.inputs import Input, Inputs, Unfit
from pipeline.formats.datasets.storage import Spill
from pipeline.graph import Array

# Past these an iterator is taken to be endless, unless the number of samples is given.
MOST_SAMPLES, MOST_BYTES = 100_000, 8 << 30


def open_memory(
    given: Any, labels: Any, inputs: Inputs, where: str, most: int | None = None
) -> Dataset:
    """Open whole arrays (one, one for each input, or a mapping), or an iterable of samples."""
    try:
        if (columns := _columns(given, inputs)) is None:
            dataset = _collected(given, inputs, where, most)
        else:
            arrays = {str(key): _array(values) for key, values in columns.items()}
            shapes = {key: values.shape for key, values in arrays.items()}
            keys = list(arrays) if isinstance(given, list | tuple) else None
            dataset = stacked(shapes, lambda key: _rows(arrays[key]), inputs, where, keys)
        if labels is not None:
            dataset = replace(dataset, labels=_rows(np.atleast_1d(_array(labels))))
    except Unfit as fault:
        raise UserError(f"{where} {fault}") from fault
    return replace(dataset, digest=_digest(dataset))


def _digest(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    arrays = (values for index in range(dataset.count) for values in dataset.read(index))
    for values in chain(arrays, () if dataset.labels is None else dataset.labels):
        digest.update(f"{values.dtype.str}{values.shape}".encode())
        digest.update(values.tobytes())
    return digest.hexdigest()


def _rows(values: Array) -> Rows:
    return Rows(values.shape, lambda index: values[index, ...])


def _array(values: Any) -> Array:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Unfit(f"holds a {type(values).__name__} that is no array: {error}") from error
    if array.dtype.hasobject:
        raise Unfit(f"holds a {type(values).__name__} where an array of numbers belongs.")
    return array


def _columns(given: Any, inputs: Inputs) -> Mapping[Any, Any] | None:
    """Return whole arrays by name, or None if `given` lists samples."""
    if isinstance(given, Mapping):
        return given
    if hasattr(given, "__array__"):
        return {"array": given}
    if not isinstance(given, list | tuple) or len(given) != len(inputs):
        return None
    if not all(hasattr(values, "__array__") for values in given):
        return None
    shape = np.shape(given[0])
    if inputs.one_each and inputs[0].fits(shape) and not inputs[0].fits(shape[1:]):
        return None
    return {f"array {position}": values for position, values in enumerate(given)}


def _collected(given: Any, inputs: Inputs, where: str, most: int | None) -> Dataset:
    """Copy each sample as it comes, since an iterator may reuse its buffers."""
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        raise Unfit(f"gave a {type(given).__name__}. Give arrays, or an iterable of samples.")
    spill, samples, labels = Spill(), [], []
    for index, item in enumerate(islice(given, most)):
        if most is None and (index >= MOST_SAMPLES or spill.size > MOST_BYTES):
            raise Unfit(f"has not ended after {index:,} samples. Set data.count to take fewer.")
        with blaming(where, index):
            arrays, label = unpacked(item, inputs, where)
        samples.append(list(map(spill.add, arrays)))
        if label is not None:
            labels.append(spill.add(label))
    rows = Rows((len(labels),), lambda index: labels[index].read()) if labels else None
    return Dataset(where, len(samples), lambda i: [stored.read() for stored in samples[i]], rows)


def unpacked(sample: Any, inputs: Inputs, where: str) -> tuple[list[Array], Array | None]:
    """Split a sample into the array for each input, and the label if there is one."""
    label = None
    if isinstance(sample, tuple) and len(sample) == 2:
        first = sample[0]
        listed = isinstance(first, list | tuple) and all(hasattr(x, "__array__") for x in first)
        if len(inputs) == 1 or isinstance(first, Mapping) or listed:
            sample, label = first, _array(sample[1])
    if isinstance(sample, Mapping):
        named = {str(key): _array(values) for key, values in sample.items()}
        keys = bind({key: values.shape for key, values in named.items()}, inputs, where)
        key = labels_key(named, inputs)
        return [named[name] for name in keys], label if key is None else named[key]
    if isinstance(sample, list | tuple) and len(sample) == len(inputs):
        return list(map(_array, sample)), label
    if not inputs.one_each:
        raise Unfit(
            f"does not have an array for each of the model's {len(inputs)} inputs. "
            "Give a list in their order, or a dict by name."
        )
    return [_array(sample)] * len(inputs), label


def open_noise(inputs: Inputs, number: int, seed: int) -> Dataset:
    size = number * sum(item.tensor.size * item.dtype.numpy.itemsize for item in inputs)
    if number > MOST_SAMPLES or size > MOST_BYTES:
        raise UserError(
            f"data=random would make {number:,} samples, {size / 2**30:,.1f} GiB in all, and the "
            f"limit is {MOST_SAMPLES:,} samples or {MOST_BYTES >> 30} GiB. Lower data.count."
        )

    def read(index: int) -> list[Array]:
        random = np.random.default_rng([seed % 2**64, index])
        return [_noise(item, random) for item in inputs]

    return Dataset("data=random", number, read, slow=True, digest=f"noise {number} {seed}")


def _noise(item: Input, random: np.random.Generator) -> Array:
    tensor, dtype = item.tensor, item.dtype.numpy
    if dtype.kind in "fc":
        low, high = tensor.grid.span if tensor.grid and tensor.is_quantized else (-1, 1)
        return random.uniform(low, high, tensor.shape)
    # Wide integers are mostly indices and masks, for which only 0 and 1 are sure to be valid.
    low, high = item.dtype.limits if dtype.kind in "iu" and dtype.itemsize == 1 else (0, 1)
    return random.integers(int(low), int(high) + 1, tensor.shape)
