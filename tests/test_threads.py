import threading

import pytest

from unswayed.core.threads import in_parallel


def test_work_runs_side_by_side_and_returns_in_order(threads):
    threads(3)
    meeting = threading.Barrier(3, timeout=30)

    def square(number):
        meeting.wait()
        return number**2

    assert in_parallel(square, 6) == [0, 1, 4, 9, 16, 25]


def test_an_error_in_any_thread_reaches_the_caller(threads):
    threads(2)
    with pytest.raises(ZeroDivisionError):
        in_parallel(lambda number: 1 / (number - 3), 5)
