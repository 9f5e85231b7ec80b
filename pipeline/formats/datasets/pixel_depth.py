"""Brings grey images of more than 8 bits to the range 0 to 255. Pillow's `convert` clips them."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.formats.datasets.inputs import Unfit

# The white of a folder is told from about this many of its files.
_SURVEYED = 64
# Resampling and sharpening leave values outside the range, by up to this share of it.
_OVERSHOOT = 0.5


class PixelDepth:
    """32-bit pixels have no fixed white. A folder gets one, so that a dark image stays dark."""

    def __init__(self, files: Sequence[Path], note: Callable[[str], None]) -> None:
        self._files, self._note, self._lock = files, note, threading.Lock()
        self._whites: dict[str, int] = {}

    def leveled(self, image: Image.Image, file_format: str | None) -> Image.Image:
        if not image.mode.startswith(("I", "F")):
            return image
        pixels = np.asarray(image, np.float32)
        # Pillow gives the 16 bits of other formats as mode I too.
        is_open = image.mode == "F" or (image.mode, file_format) == ("I", "TIFF")
        white = self._white(image.mode) if is_open else 65535
        if pixels.min() < -_OVERSHOOT * white or pixels.max() > (1 + _OVERSHOOT) * white:
            raise Unfit(
                f"has pixels from {pixels.min():g} to {pixels.max():g}, where 0 is black and "
                f"{white} is white. Scale the images yourself, and save them as .npy files."
            )
        return Image.fromarray(pixels / np.float32(white / 255))

    def _white(self, mode: str) -> int:
        with self._lock:
            if mode not in self._whites:
                files = self._files[:: max(len(self._files) // _SURVEYED, 1)]
                peak = max(_peak(path, mode) for path in files)
                whites = (1, 255) if mode == "F" else (255,)
                white = next((w for w in whites if peak <= (1 + _OVERSHOOT) * w), 65535)
                self._whites[mode] = white
                self._note(f"The 32-bit images reach {peak:g}, so {white} is taken as white.")
            return self._whites[mode]


def _peak(path: Path, mode: str) -> float:
    # A damaged file is reported when it is read as a sample.
    with suppress(Exception), Image.open(path) as image:
        if image.mode == mode:
            return float(np.asarray(image).max())
    return 0
