"""The samples of a language model: sequences of token ids."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pipeline.errors import UserError
from pipeline.formats.samples import Data
from pipeline.graph import Array


@dataclass(frozen=True)
class Texts(Data):
    """A run's sequences. They are no samples of the graphs' inputs, so `Data` itself is empty."""

    fitted: Sequence[Array] = field(default_factory=list)
    held_back: Sequence[Array] = field(default_factory=list)
    length: int = 0
    """No sequence is longer than this, which one call of the model reads."""

    @property
    def scored(self) -> Sequence[Array]:
        return self.held_back or self.fitted


def some_of(texts: Sequence[Array], tokens: int, *, offset: int = 0) -> list[Array]:
    """Pick evenly spaced sequences with about this many tokens in all."""
    count = min(max(round(tokens * len(texts) / sum(map(len, texts))), 1), len(texts))
    return [texts[(at * len(texts) // count + offset) % len(texts)] for at in range(count)]


def require_texts(data: Data, group: str) -> None:
    """Refuse a stage of experiment=llm among the ordinary ones."""
    if not isinstance(data, Texts):
        raise UserError(f"{group}=llm is one part of experiment=llm. Choose that in its place.")
