"""Score plugins of a known cost a node, which the benchmark installs as a user's package would."""

import time

import numpy as np

from workers.plugins import (
    MAX_SCORE,
    Args,
    Ints,
    NodeInfo,
    NodeTable,
    Objects,
    Plugin,
    Pod,
    Rows,
    Score,
)

Requests = tuple[tuple[str, int], ...]


class Cost(Args, frozen=True):
    rounds: int = 0
    sleep_microseconds: float = 0


def compute(seed: int, rounds: int) -> int:
    """A fixed amount of work. Spinning until a time would cost less on a crowded machine."""
    for _ in range(rounds):
        seed = (seed * 75 + 74) % 65537
    return seed


class _ByRequests(Score[Requests]):
    """Pods that ask for different amounts share no result, and each placement outdates a node's."""

    args: Cost

    def prepare(self, pod: Pod, cluster: Objects) -> Requests:
        return pod.spec.requests.resources


class Computes(_ByRequests):
    def score_node(self, input: Requests, info: NodeInfo) -> int:
        return compute(info.pods + len(input), self.args.rounds) % (MAX_SCORE + 1)


class Sleeps(_ByRequests):
    """Takes time but no CPU, so that a small machine can stand in for one with a core a worker."""

    def score(self, input: Requests, table: NodeTable, rows: Rows) -> Ints:
        time.sleep(len(rows) * self.args.sleep_microseconds / 1e6)
        return np.zeros(len(rows), np.int64)


COMPUTES = Plugin("Computes", score=Computes, args=Cost)
SLEEPS = Plugin("Sleeps", score=Sleeps, args=Cost)
