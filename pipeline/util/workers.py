"""Spreads independent pieces of work over the cores.

Each piece runs on one thread and results come back in order, so no figure depends on the number
of threads.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each thread packs its own copy of the weights, and Python's share of the work stops scaling.
MOST_THREADS = 16
_threads: int | None = None
_inside = threading.local()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def use_threads(count: int | None) -> None:
    """Set the number of threads; None is one for each core."""
    global _threads
    _threads = count


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, initializer=setattr, initargs=(_inside, "worker", True))


def each(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Map `work` over the items in parallel, holding few results at a time."""
    threads = _threads or min(cores(), MOST_THREADS)
    if threads == 1 or len(items) < 2 or hasattr(_inside, "worker"):
        yield from map(work, items)
        return

    def batch(start: int) -> list[Result]:
        return [work(items[i]) for i in range(start, min(start + size, len(items)))]

    size = min(4, -(-len(items) // (4 * threads)))
    pending: deque[Future[list[Result]]] = deque()
    for start in range(0, len(items), size):
        pending.append(_pool(threads, os.getpid()).submit(batch, start))
        if len(pending) > 2 * threads:
            yield from pending.popleft().result()
    while pending:
        yield from pending.popleft().result()
