"""Selectors that would hold up or exhaust the process that ran them."""

import psutil
import pytest

from tests.support.devices import growing
from workers.cel import confinement
from workers.cel.confinement import run_confined
from workers.cel.evaluation import evaluate
from workers.cel.program import compile_selector
from workers.model.devices import Properties
from workers.runtime.time_limit import TimeLimit
from workers.state.overrun import Overrun

DEVICE = Properties("gpu.example")
LOOP = "['gpu.example'].exists(name, name == device.driver)"
ENDLESS = growing("[a, a, a, a]", "a == a")
HUGE = growing("a + a + a + a", "size(a) > 0")


def children():
    found = psutil.Process().children()
    return [c for c in found if c.status() != "zombie" and confinement.__name__ in c.cmdline()]


@pytest.mark.parametrize(
    ("selector", "cheap"),
    [
        ("device.capacity['a'].memory.compareTo(quantity('1Gi')) >= 0", True),
        ("device.attributes['a'].model.lowerAscii().matches('^.*a100.*$')", True),
        ("cel.bind(gpu, device.attributes['a'], gpu.index in [0, 1] && has(gpu.mig))", True),
        ("device.driver.matches('[a-z]{900}')", False),
        ("device.driver.matches(device.driver)", False),
        ("device.driver.replace('', device.driver) == ''", False),
        (growing("{1: a, 2: a}", "a == a"), False),
        (ENDLESS, False),
        (HUGE, False),
        (LOOP, False),
    ],
)
def test_only_cheap_selectors_run_in_the_schedulers_process(selector, cheap):
    assert compile_selector(selector).is_cheap is cheap


@pytest.mark.parametrize(("selector", "limit"), [(ENDLESS, "0.25 s of CPU"), (HUGE, "needs more")])
def test_a_costly_selector_fails_alone_and_is_tried_on_one_device(selector, limit):
    error = evaluate(selector, DEVICE)
    assert error.startswith("CEL runtime error: ") and limit in error
    assert evaluate(selector, Properties("other.example")) == error
    assert not children()
    assert run_confined(LOOP, DEVICE) is True


def test_the_pods_time_limit_interrupts_native_code_and_leaves_no_stale_answer():
    assert run_confined(LOOP, DEVICE) is True
    with pytest.raises(Overrun), TimeLimit(0.02):
        run_confined(ENDLESS, DEVICE)
    assert not children()
    assert run_confined(LOOP, Properties("other.example")) is False


def test_a_killed_child_is_replaced_even_under_a_time_limit_shorter_than_its_start():
    assert run_confined(LOOP, DEVICE) is True
    [killed] = children()
    killed.kill()
    killed.wait()
    with pytest.raises(Overrun), TimeLimit(0.02):
        run_confined(LOOP, DEVICE)
    [starting] = children()
    assert run_confined(LOOP, DEVICE) is True
    assert children() == [starting]
