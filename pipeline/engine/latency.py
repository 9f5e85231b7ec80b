"""Times models side by side. The figures are reported, and never decide anything in a run."""

import time
from collections.abc import Callable, Sequence

ROUNDS = 5
# A run times each model for about this long, or for one call if that is longer.
TIMED_SECONDS = 0.01


def least_seconds(calls: Sequence[Callable[[], object]], seconds_each: float) -> list[float]:
    """The least CPU time of each call on this thread, from about `seconds_each` of repeating it.

    The calls take turns, so that a busy moment hits all alike.
    """
    first = [max(_seconds(call, 1), 1e-7) for call in calls]
    rounds = min(ROUNDS, int(seconds_each / max(first)))
    repeats = [max(int(seconds_each / ROUNDS / seconds), 1) for seconds in first]
    timed = [first, *(list(map(_seconds, calls, repeats)) for _ in range(rounds))]
    return list(map(min, zip(*timed, strict=True)))


def _seconds(call: Callable[[], object], repeats: int) -> float:
    started = time.thread_time()
    for _ in range(repeats):
        call()
    return (time.thread_time() - started) / repeats
