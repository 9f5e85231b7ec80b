"""The floor under which any run fails."""

import numpy as np

from pipeline.engine.score import Score
from pipeline.errors import UserError
from pipeline.graph.parts import Part
from stages.dump.written import Written


def check_floor(written: Written, parts: list[Part], score: Score) -> None:
    floor = written.config.min_sqnr_db
    if floor is not None and score.worst_sqnr_db < floor:
        worst = parts[int(np.argmin(score.part_sqnr_db))]
        raise UserError(
            f"The output {worst.name!r} reaches {score.worst_sqnr_db:.1f} dB, under "
            f"dump.min_sqnr_db={floor:g}, so no model was written."
        )
