"""How far one model's prediction of the next token is from another's."""

import numpy as np

from pipeline.graph import Array

# The divergence of a prediction that is not a number.
_BROKEN = 1e4


def log_probabilities(logits: Array) -> Array:
    shifted: Array = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def divergence(expected: Array, actual: Array) -> float:
    """The mean KL divergence in nats, between rows of log probabilities."""
    # Each term of this form is at least 0, so a small divergence is not lost in rounding errors.
    terms = np.exp(actual) - np.exp(expected) * (1 + (actual - expected))
    return float(np.nan_to_num(terms.sum(1), nan=_BROKEN, posinf=_BROKEN).mean(dtype=np.float64))
