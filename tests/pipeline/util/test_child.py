"""Calls in a child process."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.util.child import ChildFailure, Remote, in_child


def test_a_call_gives_its_result_and_what_it_printed():
    assert in_child(os.write, 1, b"native text") == (11, "native text")
    assert in_child(divmod, 7, 2) == ((3, 1), "")


def test_an_exception_leaves_the_child_running():
    child, _ = in_child(os.getpid)
    with pytest.raises(ChildFailure, match="invalid literal"):
        in_child(int, "x")
    assert in_child(os.getpid)[0] == child != os.getpid()


def test_objects_keep_their_state_and_are_made_anew_after_a_crash():
    first, second = Remote(list, "abc"), Remote(list, "xyz")
    assert [remote.call("pop") for remote in (first, second, first)] == ["c", "z", "b"]
    with pytest.raises(ChildFailure, match=r"crashed \(Abort"):
        in_child(os.abort)
    assert first.call("pop") == "c"


def test_each_thread_has_a_child_that_ends_with_it():
    with ThreadPoolExecutor(1) as pool:
        other, _ = pool.submit(in_child, os.getpid).result()
    assert other != in_child(os.getpid)[0]
    with pytest.raises(ProcessLookupError):
        os.kill(other, 0)
