"""Spreads independent pieces of work over the cores.

Each piece runs on one thread and results come back in order, so no figure depends on the number
of threads.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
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


@contextmanager
def quick_turns() -> Iterator[None]:
    """Let a thread that returns from a kernel start the next one, where it would wait for 5 ms."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def thread_count() -> int:
    return _threads or min(cores(), MOST_THREADS)


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, initializer=setattr, initargs=(_inside, "worker", True))


def each(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Map `work` over the items in parallel, holding few results at a time."""
    threads = thread_count()
    if threads == 1 or len(items) < 2 or hasattr(_inside, "worker"):
        yield from map(work, items)
        return

    def batch(start: int) -> list[Result]:
        _inside.abandoned = abandoned
        indices = range(start, min(start + size, len(items)))
        return [work(items[i]) for i in indices if not abandoned.is_set()]

    abandoned = threading.Event()
    size = min(4, -(-len(items) // (4 * threads)))
    pending: deque[Future[list[Result]]] = deque()
    try:
        for start in range(0, len(items), size):
            pending.append(_pool(threads, os.getpid()).submit(batch, start))
            _stop_if_abandoned()
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        abandoned.set()


def started(call: Callable[[], Result]) -> Callable[[], Result]:
    """Give one piece of work to the threads, and return the function that waits for its result."""
    if thread_count() == 1 or hasattr(_inside, "worker"):
        return call
    return _pool(thread_count(), os.getpid()).submit(call).result


def interruptibly(call: Callable[[], Result]) -> Result:
    """Make a long native call on a thread of its own, which Ctrl-C leaves behind."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while wait([outcome], timeout=0.1).not_done:
        _stop_if_abandoned()
    return outcome.result()


def _stop_if_abandoned() -> None:
    """Only the main thread gets an interrupt. The others learn of it from `each` or `beside`."""
    if hasattr(_inside, "abandoned") and _inside.abandoned.is_set():
        raise CancelledError


@contextmanager
def beside(call: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """Start a call while the caller goes on, and give the function that waits for its result.

    Both may use `each`. One then has work for the cores while the other is in a serial part.
    """
    if thread_count() == 1 or hasattr(_inside, "worker"):
        yield cache(call)
        return
    abandoned = threading.Event()
    with ThreadPoolExecutor(1, "", setattr, (_inside, "abandoned", abandoned)) as own:
        try:
            yield own.submit(call).result
        finally:
            abandoned.set()
