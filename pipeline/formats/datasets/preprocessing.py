"""Parses the keys that say how pixels become a model's input."""

import re
from dataclasses import dataclass
from enum import auto
from fractions import Fraction

import numpy as np

from pipeline.config.data import ChannelOrder, DataConfig, Interpolation
from pipeline.errors import UserError
from pipeline.formats.datasets.inputs import Input
from pipeline.graph import Array
from pipeline.util.choice import Choice

MOST_PIXELS_A_SIDE = 16384


class Resize(Choice):
    stretch = auto()
    crop = auto()
    pad = auto()


@dataclass(frozen=True)
class Preprocessing:
    """A pixel from 0 to 255 becomes the value (pixel * scale - mean) / std."""

    resize: Resize | int | tuple[int, int]
    interpolation: Interpolation
    channel_order: ChannelOrder
    scale: tuple[float, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @staticmethod
    def of(config: DataConfig) -> "Preprocessing":
        scale, mean, std = (_numbers(key, getattr(config, key)) for key in ("scale", "mean", "std"))
        if 0 in scale or 0 in std:
            raise UserError(f"data.{'scale' if 0 in scale else 'std'} must not be 0.")
        if scale and 127 <= scale[0] <= 256:
            raise UserError(
                f"data.scale is {scale[0]:g}, but it multiplies the pixels. "
                f"Write data.scale=1/{scale[0]:g} to divide them."
            )
        resize = _resize(config.resize)
        return Preprocessing(resize, config.interpolation, config.channel_order, scale, mean, std)

    def check(self, item: Input, channels: int, *, declared: bool) -> None:
        """Refuse keys that do not fit the input. With `declared`, the scale must be known."""
        # A mean or deviation above 1 is in pixels; smaller ones leave the scale open.
        if declared and not self.scale and max((*self.mean, *self.std, 0)) <= 1:
            raise UserError(
                f"Set data.scale to say how pixels (0 to 255) become the model's {item}, as in its "
                "training: value = (pixel * data.scale - data.mean) / data.std. Use "
                "data.scale=1/255 for 0 to 1, data.mean=127.5 data.std=127.5 for -1 to 1, or "
                "data.scale=1 for plain pixels."
            )
        for key in ("scale", "mean", "std"):
            if len(values := getattr(self, key)) not in (0, 1, channels):
                raise UserError(
                    f"data.{key} has {len(values)} values. Give one, or one for each channel of "
                    f"the model's {item}, which has {channels}."
                )

    def normalized(self, pixels: Array) -> Array:
        scale, mean, std = map(np.array, (self.scale or 1, self.mean or 0, self.std or 1))
        values: Array = (pixels * scale - mean) / std
        return values


def _numbers(key: str, given: object) -> tuple[float, ...]:
    """Parse a number, a quotient such as 1/255, or a list of those."""
    numbers = []
    for item in given if isinstance(given, list) else [] if given is None else [given]:
        above, _, below = str(item).partition("/")
        try:
            numbers.append(float(Fraction(float(above)) / Fraction(float(below or 1))))
        except (ValueError, ArithmeticError):
            raise UserError(
                f"data.{key}: {item!r} is not a number. Give one such as 0.5 or 1/255, or a list "
                "with one for each channel."
            ) from None
    return tuple(numbers)


def _resize(given: object) -> Resize | int | tuple[int, int]:
    text = "x".join(map(str, given)) if isinstance(given, list) else str(given or "stretch")
    if text.strip().lower() in Resize.__members__:
        return Resize.parse(text, "data.resize")
    if match := re.fullmatch(r"([1-9][0-9]*)(?:x([1-9][0-9]*))?", text):
        sizes = [int(size) for size in match.groups() if size]
        if max(sizes) <= MOST_PIXELS_A_SIDE:
            return sizes[0] if len(sizes) == 1 else (sizes[0], sizes[1])
    raise UserError(
        f"data.resize is {given!r}. Give {', '.join(Resize.__members__)}, the pixels of the "
        f"shorter side, or [height,width], up to {MOST_PIXELS_A_SIDE}."
    )
