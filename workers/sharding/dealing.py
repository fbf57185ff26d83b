"""Who evaluates which shards: the workers evenly, and the leader while it would only wait."""

from collections.abc import Mapping

from workers.engine import ALL_SHARDS, SHARDS

_ADJUST_EVERY = 0.1
_WORKERS_BUSY = 0.5
_HARDLY_WAITING = 0.02
_SHARE_SECONDS = 0.1
"""The leader's share of one item counts against the pod's time limit, so it stays small."""


def deal(held: Mapping[str, frozenset[int]]) -> dict[str, frozenset[int]]:
    """Hands that differ by one shard at most. Each worker keeps as many as it may of its own."""
    each, extra = divmod(SHARDS, len(held) or 1)
    fullest_first = sorted(held, key=lambda worker: (-len(held[worker]), worker))
    due = {worker: each + (place < extra) for place, worker in enumerate(fullest_first)}
    hands = {worker: sorted(held[worker])[: due[worker]] for worker in fullest_first}
    free = sorted(ALL_SHARDS.difference(*hands.values()))
    for worker, hand in hands.items():
        hand += [free.pop() for _ in range(due[worker] - len(hand))]
    return {worker: frozenset(hand) for worker, hand in hands.items()}


class LeaderShare:
    """How many shards of each item the leader evaluates itself.

    It grows while the leader waits for busy workers, up to what one worker has, and shrinks
    otherwise. The workers still hold those shards, so a change moves no nodes.
    """

    def __init__(self, now: float) -> None:
        self.shards = 0
        self._begin(now)

    def _begin(self, now: float) -> None:
        self._since = now
        self._waited = self._worked = self._dearest = 0.0

    def waited(self, seconds: float) -> None:
        self._waited += seconds

    def worked(self, seconds: float, items: int, shards: int) -> None:
        """A worker took that long over a task."""
        self._worked += seconds
        self._dearest = max(self._dearest, seconds / (items * shards))

    def adjust(self, now: float, workers: int) -> None:
        elapsed = now - self._since
        if elapsed < _ADJUST_EVERY:
            return
        if self._worked <= _WORKERS_BUSY * elapsed * workers:
            self.shards //= 2
        elif self._waited < _HARDLY_WAITING * elapsed:
            self.shards = max(0, self.shards - 1)
        else:
            # Taking a shard fills the leader's wait and shortens it. Half of what would end it.
            per_shard = self._worked / (SHARDS - self.shards)
            self.shards += round(self._waited / (per_shard + per_shard / workers) / 2)
        affordable = int(_SHARE_SECONDS / self._dearest) if self._dearest else SHARDS
        self.shards = min(self.shards, SHARDS // (workers + 1), affordable)
        self._begin(now)

    def taken_from(self, hand: frozenset[int], place: int, workers: int) -> frozenset[int]:
        """The part of the share that comes out of one worker's hand, fullest hands first."""
        each, extra = divmod(self.shards, workers)
        return frozenset(sorted(hand)[: min(each + (place < extra), len(hand) - 1)])
