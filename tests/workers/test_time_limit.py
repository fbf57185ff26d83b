import re
import time

import pytest

from workers.runtime.time_limit import TimeLimit
from workers.state.overrun import Overrun

pytestmark = pytest.mark.timeout(method="thread")  # the usual method needs the same signal


def spin():
    while True:
        pass


def stubborn():
    try:
        spin()
    except Exception:
        spin()


@pytest.mark.parametrize(
    "work", [spin, stubborn, lambda: time.sleep(600), lambda: re.match("(a*)*$", "a" * 99 + "!")]
)
def test_work_that_never_ends_is_interrupted(work):
    limit = TimeLimit(0.05)
    with pytest.raises(Overrun, match=r"longer than 0\.05 s"), limit:
        work()
    with limit:
        assert not limit.running_out


def test_work_is_warned_before_it_is_interrupted_and_left_alone_afterwards():
    limit = TimeLimit(0.2)
    with limit:
        while not limit.running_out:
            pass
    time.sleep(0.3)
    assert limit.running_out
