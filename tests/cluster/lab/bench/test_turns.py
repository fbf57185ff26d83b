"""Taking turns on the machine, with real processes."""

from contextlib import closing

import psutil
import pytest

from cluster.lab.bench.turns import Clock, Measurement, in_turn
from cluster.lab.sandbox.errors import LabError
from cluster.lab.sandbox.processes import Supervisor
from cluster.lab.sandbox.waiting import wait_until


@pytest.mark.parametrize(
    ("wall", "expected"), [(5, 5), (10, 10), (11, 10), (13, 11), (20, 18), (99, 18)]
)
def test_a_clock_stands_still_while_its_cluster_is_frozen(wall, expected):
    clock = Clock()
    clock.stop(10)
    clock.start(12)
    clock.start(15)
    clock.stop(20)
    assert clock.at(wall) == expected


@pytest.fixture
def processes(tmp_path):
    with closing(Supervisor(tmp_path)) as supervisor:
        yield [supervisor.spawn(name, ["sleep", "600"]) for name in "ab"]


def wait_running(processes, *names):
    def running():
        return [p.name for p in processes if psutil.Process(p.pid).status() != "stopped"]

    wait_until(lambda: running() == [*names], f"only {names} to run", 20)


def test_only_the_one_whose_turn_it_is_runs(processes):
    order = []

    def steps(process, count):
        for _ in range(count):
            wait_running(processes, process.name)
            order.append(process.name)
            yield 0
        return {"name": process.name}

    a, b = processes
    rows = in_turn([Measurement(steps(a, 3), Clock(), [a]), Measurement(steps(b, 1), Clock(), [b])])
    assert rows == [{"name": "a"}, {"name": "b"}]
    assert order == ["a", "b", "a", "a"]


def test_a_failure_leaves_nothing_frozen(processes):
    def failing():
        yield 0
        raise LabError("etcd exited")

    with pytest.raises(LabError, match="etcd exited"):
        in_turn([Measurement(failing(), Clock(), [process]) for process in processes])
    wait_running(processes, "a", "b")
