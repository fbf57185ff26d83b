import re
import time

import pytest

from workers.runtime.time_limit import TimeLimit
from workers.state import overrun
from workers.state.overrun import Overrun

pytestmark = pytest.mark.timeout(method="thread")  # the usual method needs the same signal


@pytest.fixture(autouse=True)
def as_a_plugin(monkeypatch):
    monkeypatch.setattr("workers.runtime.time_limit.interruptible", {"tests"})


def as_berth(source):
    """A function `run` whose frames are Berth's own."""
    scope = {"__name__": "workers.somewhere", "time": time, "overrun": overrun}
    exec(source, scope)
    return scope["run"]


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


WAIT_OUT = """
import threading
def run():
    while not overrun.work.overrun:
        pass
    threading.Event().wait(0.1)  # in a library's frames
"""


def test_berths_own_code_is_never_interrupted_and_learns_of_it_by_asking():
    limit = TimeLimit(0.02)
    run = as_berth(f"{WAIT_OUT}    done.append(True)\n    overrun.check()")
    done = run.__globals__["done"] = []
    with pytest.raises(Overrun, match=r"longer than 0\.02 s"), limit:
        run()
    assert done
    limit.check()


def test_bookkeeping_has_its_own_time_inside_work_that_has_overrun():
    limit, done = TimeLimit(0.3), []
    run = as_berth(f"{WAIT_OUT}    with limit.afresh:\n        hook()\n    limit.check()")
    run.__globals__.update(limit=limit, hook=lambda: done.append(time.sleep(0.05)))
    with pytest.raises(Overrun), limit:
        run()
    assert done
