"""circle-quant: a post-training quantizer for Circle and LiteRT models."""

__version__ = "0.1.0"
