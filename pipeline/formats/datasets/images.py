"""Reads image files, resized and normalized as the user declares."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pipeline.config.data import ChannelOrder
from pipeline.errors import UserError
from pipeline.formats.datasets.dataset import Dataset
from pipeline.formats.datasets.inputs import Input, Inputs, Unfit
from pipeline.formats.datasets.pixel_depth import PixelDepth
from pipeline.formats.datasets.preprocessing import Preprocessing, Resize
from pipeline.graph import Array

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_DAMAGE = OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError


def open_images(folder: Path, files: Sequence[Path], inputs: Inputs, how: Preprocessing) -> Dataset:
    if not inputs.one_each:
        raise UserError(
            f"{folder} holds images, which feed one input, and the model has {len(inputs)}. "
            "Save an .npz with an array for each input."
        )
    feeders = [_Feeder.of(item, how) for item in inputs]
    depth = PixelDepth(files, inputs.note)

    def read(index: int) -> list[Array]:
        try:
            with Image.open(files[index]) as stored:
                image = depth.leveled(ImageOps.exif_transpose(stored), stored.format)
                return [feeder.values(image) for feeder in feeders]
        except _DAMAGE as error:
            raise Unfit(f"cannot be read as an image: {error}. Remove or replace it.") from error

    names = [path.relative_to(folder).as_posix() for path in files]
    return Dataset(str(folder), len(files), read, names=names, slow=True, files=files)


@dataclass(frozen=True)
class _Feeder:
    """Makes one input's values of an image."""

    how: Preprocessing
    height: int
    width: int
    channels: int
    channels_first: bool
    whole: bool
    """This says whether the input takes integers."""

    @staticmethod
    def of(item: Input, how: Preprocessing) -> "_Feeder":
        shape = item.shape
        if len(shape) == 3 and shape[0] == -1 and shape[2] not in _MODES:
            shape = 1, *shape[1:]  # A dynamic batch of grey images without a channel axis.
        if len(shape) not in (3, 4) or not {shape[-1], shape[-3]} & _MODES.keys():
            raise UserError(
                f"The model's {item} has the shape {list(item.shape)}, which is not an image's: "
                "that has a height, a width and 1, 3 or 4 channels. Save the samples as an .npz."
            )
        first = shape[-1] not in _MODES
        height, width, channels = (*shape[-2:], shape[-3]) if first else shape[-3:]
        whole = item.dtype.numpy.kind in "iu"
        how.check(item, channels, declared=not whole)
        if isinstance(how.resize, tuple) and (how.resize[0] < height or how.resize[1] < width):
            raise UserError(
                f"data.resize gives {how.resize[0]} x {how.resize[1]} pixels, fewer than the "
                f"{height} x {width} of the model's {item}."
            )
        return _Feeder(how, height, width, channels, first, whole)

    def values(self, image: Image.Image) -> Array:
        if image.mode != "F":
            # Pillow wants a palette's transparency resolved first.
            image = image.convert("RGBA") if image.mode == "P" else image
            image = image.convert(_MODES[self.channels])
        pixels = np.atleast_3d(np.asarray(self.resized(image), np.float32))
        if pixels.shape[2] < self.channels:
            opaque = [np.full_like(pixels, 255)] * (self.channels - 3)
            pixels = np.concatenate([pixels] * 3 + opaque, axis=2)
        if self.how.channel_order is ChannelOrder.bgr and self.channels > 1:
            pixels = pixels[..., [2, 1, 0, 3][: self.channels]]
        values = self.how.normalized(pixels)
        if self.whole:
            values = np.rint(values)
        return values.transpose(2, 0, 1) if self.channels_first else values

    def resized(self, image: Image.Image) -> Image.Image:
        resize, method = self.how.resize, Image.Resampling[self.how.interpolation.name.upper()]
        if isinstance(resize, tuple):
            image = image.resize(resize[::-1], method)
        elif isinstance(resize, int):
            ratio = max(
                resize / min(image.size), self.width / image.width, self.height / image.height
            )
            width, height = (math.floor(side * ratio + 1e-6) for side in image.size)
            image = image.resize((width, height), method)
        # A dynamic side keeps the image's own size.
        width = self.width if self.width > 0 else image.width
        height = self.height if self.height > 0 else image.height
        if resize is Resize.stretch:
            return image.resize((width, height), method)
        if resize is Resize.crop:
            return ImageOps.fit(image, (width, height), method)
        if resize is Resize.pad:
            return ImageOps.pad(image, (width, height), method)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return image.crop((left, top, left + width, top + height))
