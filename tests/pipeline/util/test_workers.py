import threading
from concurrent.futures import CancelledError

import pytest

from pipeline.util.workers import beside, each, started, use_threads


@pytest.fixture(params=[1, 3])
def threads(request):
    use_threads(request.param)
    yield request.param
    use_threads(None)


def test_both_sides_can_use_the_threads(threads):
    with beside(lambda: sum(each(abs, range(-50, 0)))) as other:
        own = started(lambda: sum(each(abs, range(10))))
        assert (own(), other(), other()) == (45, 1275, 1275)


def test_a_fault_beside_is_raised_where_its_result_is_wanted(threads):
    with beside(lambda: 1 / 0) as other, pytest.raises(ZeroDivisionError):
        other()


def test_a_fault_of_the_caller_ends_the_work_beside():
    use_threads(2)
    begun = threading.Event()
    with (
        pytest.raises(KeyError),
        beside(lambda: all(each(lambda _: not begun.set(), range(10**9)))) as other,
    ):
        begun.wait()
        raise KeyError
    use_threads(None)
    with pytest.raises(CancelledError):
        other()
