"""Scores a search's choices on one set of samples."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from pipeline.engine.score import Score, Scorer
from pipeline.engine.session import Session
from pipeline.formats.samples import Samples
from pipeline.graph import Model
from pipeline.plan.recipe import Layers
from pipeline.run.cache import Arrays

if TYPE_CHECKING:
    from stages.solve.search import Search


class Evaluator:
    """Scores choices on one set of samples, each choice once."""

    def __init__(
        self, search: "Search", name: str, samples: Samples, load: Callable[[Model], Session]
    ) -> None:
        self.search, self.name, self.load = search, name, load
        self.scorer = Scorer(search.reference, samples, search.metric)

    def score(self, layers: Layers) -> Score:
        search, key = self.search, self.search.key(layers)

        def measure() -> Arrays:
            return self.scorer.score(self.load(search.build(layers))).arrays()

        # The cache on disk cannot see into a user's metric.
        return Score(**search.memo(measure, self.name, key, on_disk=not search.metric))

    @property
    def narrow(self) -> Score:
        return self.score(self.search.uniform(self.search.narrow))

    @property
    def wide(self) -> Score:
        return self.score(self.search.uniform(self.search.wide))

    @property
    def widest(self) -> Score:
        """The score with every free layer in the mode with the most bits, which may be float."""
        return self.score(self.search.uniform(self.search.finest))
