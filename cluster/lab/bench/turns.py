"""Clusters that take turns on the machine, so that a drift in its speed reaches them all alike.

A shared machine's speed can change by more between two runs than the difference being measured.
"""

import time
from bisect import bisect
from collections.abc import Generator, Sequence
from operator import itemgetter
from typing import NamedTuple

from cluster.lab.bench.meters import Row
from cluster.lab.sandbox.processes import Process

# A measurement under way. Instead of sleeping, it yields the seconds that it would sleep.
Steps = Generator[float, None, Row]

_TURN = 0.1


class Clock:
    """Wall time, less the time that its cluster spent frozen."""

    def __init__(self) -> None:
        # At each change: the wall time, the reading, and whether it runs from then on.
        self._changes = [(0.0, 0.0, True)]

    def stop(self, wall: float) -> None:
        self._changes.append((wall, self.at(wall), False))

    def start(self, wall: float) -> None:
        self._changes.append((wall, self.at(wall), True))

    def at(self, wall: float) -> float:
        since, reading, runs = self._changes[bisect(self._changes, wall, key=itemgetter(0)) - 1]
        return reading + wall - since if runs else reading

    def now(self) -> float:
        return self.at(time.time())


class Measurement(NamedTuple):
    steps: Steps
    clock: Clock
    processes: Sequence[Process]

    def freeze(self) -> None:
        for process in self.processes:
            process.freeze()
        self.clock.stop(time.time())

    def thaw(self) -> None:
        self.clock.start(time.time())
        for process in self.processes:
            process.thaw()


def alone(steps: Steps) -> Row:
    try:
        while True:
            time.sleep(next(steps))
    except StopIteration as end:
        row: Row = end.value
        return row
    finally:
        steps.close()


def in_turn(measurements: Sequence[Measurement]) -> list[Row]:
    """One that has finished keeps its turns, so that the others' timers keep their pace."""
    rows: dict[int, Row] = {}
    due = [0.0] * len(measurements)
    try:
        for measurement in measurements:
            measurement.freeze()
        while len(rows) < len(measurements):
            for number, measurement in enumerate(measurements):
                measurement.thaw()
                time.sleep(_TURN)
                if number not in rows and measurement.clock.now() >= due[number]:
                    try:
                        due[number] = next(measurement.steps) + measurement.clock.now()
                    except StopIteration as end:
                        rows[number] = end.value
                measurement.freeze()
    finally:
        for measurement in measurements:
            measurement.thaw()
            measurement.steps.close()
    return [rows[number] for number in range(len(measurements))]
