"""The dump stage of experiment=llm."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.config import DumpConfig
from pipeline.config.unread import refuse_unread
from pipeline.errors import UserError
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.graph import Model
from pipeline.language.score import LanguageScorer
from pipeline.language.texts import Texts, require_texts
from pipeline.run.cache import Arrays
from pipeline.targets import Target
from pipeline.util.mapped import trim
from stages.dump.result import Dump, judge
from stages.dump.written import Written


@dataclass
class LanguageDump(Dump):
    """This stage judges the file by its prediction of the next token."""

    def check(self, target: Target) -> None:
        keys = vars(self) | {"layer_errors": True}  # None are measured, so false is no fault.
        refuse_unread("dump", keys, DumpConfig, ("min_sqnr_db", "report", "latency"))

    def judge(self, written: Written, path: Path, source: Model) -> None:
        run, texts, runtime = written.run, written.data, written.target.runtime
        require_texts(texts, "dump")
        assert isinstance(texts, Texts)

        def measure() -> Arrays:
            scorer = LanguageScorer(written.model, texts, run.memo)
            figures = scorer.score(read_model(path), runtime), scorer.latency
            return {"json": np.array(json.dumps(figures))}

        kept = run.memo(measure, "score", written.comparison.key, shared=True)
        error, latency = json.loads(kept["json"].item())
        run.record["error"] = error | {"split": "held-back" if texts.held_back else "calibration"}
        if latency and self.latency:
            run.record["latency"] = latency
        reached = error["worst_output_sqnr_db"]
        if self.min_sqnr_db is not None and not reached >= self.min_sqnr_db:
            raise UserError(
                f"The logits reach {reached:.1f} dB, under dump.min_sqnr_db={self.min_sqnr_db:g}, "
                f"with a KL divergence of {error['kl']:.3g}, so no model was written. Raise "
                "solver.max_bytes, set solver.max_kl, or accept the result with "
                f"dump.min_sqnr_db={math.floor(reached)}."
            )
        trim()
        judge(written, path)
