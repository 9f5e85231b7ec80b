"""Types the `data` group."""

from dataclasses import dataclass
from enum import auto
from typing import Any

from pipeline.config.base import StageConfig
from pipeline.util.choice import Choice


class DataFormat(Choice):
    """A data set has one of these formats. Names with one value are ONE's spellings of one."""

    auto = 0
    npz = 1
    npy = 2
    images = 3
    h5 = 4
    hdf5 = 4
    list = 5
    filelist = 5
    dir = 6
    directory = 6
    callable = 7
    random = 8


class Interpolation(Choice):
    nearest = auto()
    bilinear = auto()
    bicubic = auto()
    lanczos = auto()


class ChannelOrder(Choice):
    rgb = auto()
    bgr = auto()


@dataclass
class DataConfig(StageConfig):
    path: str | None = "${model.data}"
    format: DataFormat = DataFormat.auto
    labels_file: str | None = None
    count: int | None = None
    """At most this many samples are taken from `path`, or this many random ones are made."""
    validation_path: str | None = None
    validation_format: DataFormat = DataFormat.auto
    validation_labels_file: str | None = None
    tokenizer: str | None = None
    """With it, a language model's `path` is a text file."""
    holdout: float = 0.2
    seed: int = "${seed}"  # type: ignore[assignment]

    # For images: value = (pixel * scale - mean) / std.
    resize: Any = None
    interpolation: Interpolation = Interpolation.bilinear
    channel_order: ChannelOrder = ChannelOrder.rgb
    scale: Any = None
    mean: Any = None
    std: Any = None
