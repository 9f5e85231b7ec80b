"""circle-quant quantizes trained Circle and LiteRT models."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.api import Result, quantize
    from pipeline.errors import UserError

__version__ = "0.2.0"
__all__ = ["Result", "UserError", "quantize"]


def __getattr__(name: str) -> object:
    """Import the Python API on first use, so that the command line does not pay for it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import pipeline.api

    return getattr(pipeline.api, name)
