"""The float model's outputs, which a run computes once for each sample."""

import threading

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

    def fill(self) -> None:
        """Compute the outputs that are missing, as far as there is room to keep them."""
        missing = [at for at, key in enumerate(self.samples.indices) if key not in self._kept]
        if wanted := self.samples.picked(missing[: max(self._room - len(self._kept), 0)]):
            made = self.session.run_all(wanted, lambda _, outputs: outputs)
            self._kept.update(zip(wanted.indices, made, strict=True))

    def outputs(self, index: int) -> list[Array]:
        return self._kept.get(self.samples.indices[index]) or self.session.run(self.samples[index])

    def all_outputs(self) -> list[list[Array]]:
        self.fill()
        return list(each(self.outputs, range(len(self.samples))))
