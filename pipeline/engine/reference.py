"""The float model's outputs, which a run computes once for each sample."""

import threading
from collections.abc import Sequence

from pipeline.engine.session import Session
from pipeline.formats.samples import Samples
from pipeline.graph import Array, Model
from pipeline.util.workers import each

# One model's outputs are kept up to this size, and computed again beyond it.
KEPT_BYTES = 2**26


class Reference:
    """Runs a float model on samples. All selections from one data set share the outputs."""

    def __init__(self, model: Model, samples: Samples) -> None:
        self.model, self.samples = model, samples
        self._kept = samples.outputs.setdefault((model, samples.read), {})
        self._room = KEPT_BYTES // max(sum(4 * t.size for t in model.main.outputs), 1)
        self._session: Session | None = None
        self._making = threading.Lock()

    @property
    def session(self) -> Session:
        with self._making:
            self._session = self._session or Session.simulating(self.model)
            return self._session

    def outputs(self, index: int, sample: Sequence[Array] | None = None) -> list[Array]:
        """The outputs on one of the samples. A caller that has read it passes it on."""
        key = self.samples.indices[index]
        outputs = self._kept.get(key) or self.session.run(sample or self.samples[index])
        if len(self._kept) < self._room:
            self._kept[key] = outputs
        return outputs

    def all_outputs(self) -> list[list[Array]]:
        return list(each(self.outputs, range(len(self.samples))))
