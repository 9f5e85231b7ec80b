"""circle-quant: a post-training quantizer for Circle and LiteRT models."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.api import Result, quantize
    from pipeline.errors import UserError

__version__ = "0.1.0"
__all__ = ["Result", "UserError", "quantize"]


def __getattr__(name: str) -> object:
    """The Python API is imported on first use, so the command line does not pay for it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import pipeline.api

    return getattr(pipeline.api, name)
