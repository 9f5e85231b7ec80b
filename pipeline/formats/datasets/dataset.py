"""Defines what every format's reader gives, and checks and converts that into `Samples`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import UserError, some
from pipeline.formats.datasets.binding import bind, labels_key
from pipeline.formats.datasets.inputs import Input, Inputs, Shape, Unfit
from pipeline.formats.datasets.labels import checked_classes
from pipeline.formats.datasets.storage import Spill
from pipeline.formats.samples import Sample, Samples
from pipeline.graph import Array
from pipeline.util.progress import track
from pipeline.util.workers import each

# More samples than this take days to calibrate on.
MOST_TAKEN = 10_000_000
# A small set stays in memory, as reading a sample can take longer than running it.
MOST_HELD_BYTES = 2**23


@dataclass(frozen=True)
class Rows(Sequence[Array]):
    """This array stays on disk or unconverted, and is read one row at a time."""

    shape: Shape
    read: Callable[[int], Array]
    slow: bool = False

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return self.read(range(len(self))[index])


@dataclass(frozen=True)
class Dataset:
    """A data set gives samples as stored: an array for each input, of any type and shape."""

    where: str
    count: int
    read: Callable[[int], Sequence[Array]]
    labels: Array | Sequence[Array] | None = None
    names: Sequence[str] = ()
    """Messages call the samples by these names."""
    slow: bool = False
    """This says whether reading takes decoding, which is then done once."""
    files: Sequence[Path] = ()
    """The samples and labels come from these files."""
    digest: str | None = None
    """This hash stands for the content where no file holds it."""

    def sample(self, index: int, inputs: Sequence[Input] | None = None) -> Sample:
        """Read a sample as it is stored, or checked and converted for `inputs`."""
        with blaming(self.where, index, self.names[index] if self.names else ""):
            arrays = list(self.read(index))
            return list(map(Input.checked, inputs, arrays)) if inputs else arrays


@contextmanager
def blaming(where: str, index: int, name: str = "") -> Iterator[None]:
    """Turn an `Unfit` into a `UserError` that names the sample."""
    try:
        yield
    except Unfit as fault:
        raise UserError(f"{where}: sample {index}{name and f' ({name})'} {fault}") from fault
    except MemoryError as error:
        raise UserError(f"{where}: sample {index} does not fit in memory. {error}") from error


def stacked(
    shapes: Mapping[str, Shape],
    rows: Callable[[str], Rows],
    inputs: Inputs,
    where: str,
    keys: Sequence[str] | None = None,
) -> Dataset:
    """Make a data set of named arrays with the sample axis first, which `rows` opens."""
    keys = keys or bind({key: shape[1:] for key, shape in shapes.items()}, inputs, where)
    labels = labels_key(shapes, inputs)
    used = list(dict.fromkeys(keys if labels is None else [*keys, labels]))
    counts = {key: shapes[key][0] if shapes[key] else "no sample axis" for key in used}
    if len(set(counts.values())) > 1 or not shapes[keys[0]]:
        raise UserError(
            f"{where}: the arrays must hold the same number of samples along their first axis, but "
            f"{some(f'{key!r} has {count}' for key, count in counts.items())}."
        )
    opened = {key: rows(key) for key in used}
    columns = [opened[key] for key in keys]
    return Dataset(
        where,
        len(columns[0]),
        lambda index: [column.read(index) for column in columns],
        None if labels is None else opened[labels],
        slow=any(column.slow for column in columns),
    )


def samples_of(dataset: Dataset, inputs: Inputs, most: int | None = None) -> Samples:
    """Check and convert the samples now, so that a fault shows before any long work."""
    if not dataset.count:
        raise UserError(f"{dataset.where} holds no samples.")
    if dataset.labels is not None and len(dataset.labels) != dataset.count:
        raise UserError(
            f"{dataset.where} has {len(dataset.labels)} labels for {dataset.count} samples. "
            "Give one for each sample, or none."
        )
    if min(dataset.count, most or dataset.count) > MOST_TAKEN:
        raise UserError(
            f"{dataset.where} holds {dataset.count:,} samples, and a run takes at most "
            f"{MOST_TAKEN:,}. Set data.count; a few hundred are enough."
        )
    first = dataset.sample(0)
    dataset = replace(dataset, labels=checked_classes(_labels(dataset), inputs, dataset.where))
    if (size := inputs.rows_per_sample([values.shape for values in first])) > 1:
        dataset = _in_batches(dataset, inputs, size)

    def converted(index: int) -> Sample:
        return list(map(Input.converted, inputs, dataset.read(index)))

    samples = Samples(converted, range(dataset.count), dataset.labels)
    if most is not None:
        samples = samples.spread(most)
    checked = (each if dataset.slow else map)(lambda i: dataset.sample(i, inputs), samples.indices)
    progress = track(checked, "read samples", len(samples))
    if len(samples) * sum(4 * values.size for values in first) <= MOST_HELD_BYTES:
        held = dict(zip(samples.indices, progress, strict=True))
        return replace(samples, read=lambda index: [values.copy() for values in held[index]])
    if not dataset.slow:
        for _ in progress:
            pass
        return samples
    spill = Spill()
    kept = {i: list(map(spill.add, x)) for i, x in zip(samples.indices, progress, strict=True)}
    return replace(samples, read=lambda index: [stored.read() for stored in kept[index]])


def note_unscaled(dataset: Dataset, inputs: Inputs) -> None:
    """Note samples that look like raw pixels: they can saturate outputs, which then score well."""
    for item, values in zip(inputs, dataset.sample(0), strict=True):
        if item.tensor.is_float and (
            values.dtype == np.uint8 or (len(item.shape) == 4 and _like_pixels(values))
        ):
            inputs.note(
                f"{dataset.where} holds whole numbers within 0 to 255, which feed the float {item} "
                "unscaled. If the model was trained on normalized values, normalize the samples."
            )


def _like_pixels(values: Array) -> bool:
    if values.dtype.kind not in "iuf" or not values.size:
        return False
    return bool(values.min() >= 0 and 16 <= values.max() <= 255 and (values % 1 == 0).all())


def _in_batches(dataset: Dataset, inputs: Inputs, size: int) -> Dataset:
    """Join samples of one row each, for a model with a fixed batch of `size` rows."""
    count, left = divmod(dataset.count, size)
    if left:
        raise UserError(
            f"{dataset.where} holds {dataset.count} samples without a batch axis, and the model's "
            f"{inputs[0]} takes the shape {list(inputs[0].shape)}. Give a multiple of {size}."
        )
    inputs.note(f"The model takes batches of {size}, so {size} rows of the data make one sample.")
    singles = [item.one_row() for item in inputs]

    def read(index: int) -> Sample:
        rows = (dataset.sample(index * size + k, singles) for k in range(size))
        return [np.concatenate(column) for column in zip(*rows, strict=True)]

    labels, joined = dataset.labels, None
    if labels is not None:
        joined = Rows((count,), lambda i: np.array([labels[i * size + k] for k in range(size)]))
    return replace(dataset, count=count, read=read, labels=joined, names=(), slow=True)


def _labels(dataset: Dataset) -> Array | Sequence[Array] | None:
    """Load class numbers into memory, as integers. Larger labels, such as masks, stay on disk."""
    labels = dataset.labels
    if labels is None or dataset.count > MOST_TAKEN:
        return labels
    if np.size(labels[0]) != 1:
        if not dataset.slow:
            return labels
        kept = list(map(Spill().add, labels))
        return Rows((len(kept),), lambda index: kept[index].read())
    values = np.concatenate([np.ravel(label) for label in labels])
    if len(values) != dataset.count:
        return labels  # Samples with batches of several sizes.
    with np.errstate(invalid="ignore"):
        whole = values.dtype.kind in "biuf" and (values.astype(np.int64) == values).all()
    return values.astype(np.int64) if whole else values
