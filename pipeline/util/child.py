"""Runs code that can crash, such as a native runtime or compiler, in a child process.

Each thread has one child, which starts on first use and serves until it crashes or the thread ends.
Functions and classes travel by name, so they must stand at the top level of a module.
"""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

_local = threading.local()
_numbers = itertools.count()


class ChildFailure(Exception):
    """The call raised an exception, or its process died. `output` is what it had printed."""

    def __init__(self, reason: str, output: str) -> None:
        super().__init__(reason)
        self.output = output


def in_child(function: Callable[..., Any], *arguments: object) -> tuple[Any, str]:
    """Call a function in this thread's child. Return its result, and all that it printed."""
    return _child().call(function, *arguments)


class Remote:
    """An object that is made in the child of each thread that calls it, and is freed with this."""

    def __init__(self, make: Callable[..., object], *arguments: object) -> None:
        self._number, self._making = next(_numbers), (make, arguments)

    def call(self, method: str, *arguments: object) -> Any:
        child = _child()
        if self._number not in child.objects:
            child.call(_make, self._number, {*child.objects}, *self._making)
            child.objects[self._number] = self
        return child.call(_call_method, self._number, method, arguments)[0]


class _Child:
    def __init__(self) -> None:
        self.parent = os.getpid()
        self.objects = weakref.WeakValueDictionary[int, Remote]()
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", f"import {__name__} as child; child.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.output,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        )
        self.stop = weakref.finalize(self, _stop, self.process, self.output, self.parent)

    def call(self, function: Callable[..., Any], *arguments: object) -> tuple[Any, str]:
        requests, answers = self.process.stdin, self.process.stdout
        assert requests and answers
        self.output.seek(0)
        self.output.truncate()
        try:
            pickle.dump((function, arguments), requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
            error, result = pickle.load(answers)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            failure = ChildFailure(f"it crashed ({cause})", self._printed())
            self.stop()
            raise failure from None
        except BaseException:  # After an interrupt, the next answer would be to this request.
            self.stop()
            raise
        if error is not None:
            raise ChildFailure(error, self._printed())
        return result, self._printed()

    def _printed(self) -> str:
        self.output.seek(0)
        return self.output.read().decode(errors="replace")


def _child() -> _Child:
    child: _Child | None = getattr(_local, "child", None)
    if child is None or not child.stop.alive or child.parent != os.getpid():
        child = _local.child = _Child()
    return child


def _stop(process: subprocess.Popen[bytes], output: IO[bytes], parent: int) -> None:
    if parent == os.getpid():  # A forked process leaves its parent's children alone.
        with suppress(BrokenPipeError), output, process:
            process.kill()


# What follows runs in the child.

_objects: dict[int, object] = {}


def serve() -> None:
    """Answer requests until the parent goes. What libraries print goes to standard error."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = None, function(*arguments)
        except Exception as error:
            answer = str(error) or type(error).__name__, None  # type: ignore[assignment]
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


def _make(number: int, kept: set[int], make: Callable[..., object], arguments: Any) -> None:
    for unused in _objects.keys() - kept:
        del _objects[unused]
    _objects[number] = make(*arguments)


def _call_method(number: int, method: str, arguments: Any) -> Any:
    return getattr(_objects[number], method)(*arguments)
