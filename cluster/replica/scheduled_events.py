"""Decides which replica writes the Scheduled event of each bind.

Every replica's watch shows every bind, so a standby can take this work off the leader. The others
keep each bind until the writer announces that its event is written, and write it themselves if the
writer goes first. An event is named after its pod's UID, so the API server refuses a repeat.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from cluster.coordination.view import EventProgress, ReplicaEntry
from workers.model import Pod

KEPT_AT_MOST = 50_000
PATIENCE = 10.0  # with a writer that gets nothing done

Write = Callable[[Pod, Callable[[], None]], None]
"""Takes a bound pod, and what to call once its event has been written or given up."""


class ScheduledEvents:
    def __init__(
        self, replica_id: str, write: Write, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._id = replica_id
        self._write = write
        self._clock = clock
        self._kept: deque[Pod] = deque()  # left to another replica, oldest first
        self._writing: set[int] = set()  # the pods' versions
        self._finished = 0
        self._writers: list[tuple[str, EventProgress]] = []  # that go before this replica
        self._moved_at: dict[tuple[str, EventProgress], float] = {}
        self._leader_writes_its_own = False

    def bound(self, pod: Pod) -> None:
        """The watch has shown a pod that Berth bound."""
        if self._leader_writes_its_own:
            return
        if not self._is_left_to_another(pod):
            self._begin(pod)
            return
        self._kept.append(pod)
        if len(self._kept) > KEPT_AT_MOST:
            self._kept.popleft()  # its writer still has it

    def progress(self, listed_at: int, position: int) -> EventProgress:
        """This replica has seen each bind after its latest list, up to its watch's position."""
        unwritten = [*self._writing, *(pod.resource_version for pod in self._kept)]
        through = min(unwritten) - 1 if unwritten else position
        return EventProgress(after=listed_at, through=through, finished=self._finished)

    def update(self, others: Sequence[ReplicaEntry], leader: str | None) -> None:
        """After each exchange of announcements. `others` is empty if that failed."""
        # Release 0.1 announces no progress, and writes an event for each bind that it makes.
        self._leader_writes_its_own = any(o.id == leader and o.events is None for o in others)
        self._choose_writers(others, leader)
        announced = [other.events for other in others if other.events]
        kept, self._kept = self._kept, deque()
        for pod in kept:
            if any(each.after < pod.resource_version <= each.through for each in announced):
                continue
            if self._is_left_to_another(pod):
                self._kept.append(pod)
            else:
                self._begin(pod)

    def write_all(self) -> None:
        """For a replica that stops, since the writer may have gone unnoticed."""
        self.update([], None)

    def _choose_writers(self, others: Sequence[ReplicaEntry], leader: str | None) -> None:
        """Standbys go before the leader, and otherwise the lowest id goes first."""
        now, own_rank = self._clock(), (self._id == leader, self._id)
        before = [
            (other.id, other.events)
            for other in others
            if other.events and not other.reason and (other.id == leader, other.id) < own_rank
        ]
        moved_at = self._moved_at if self._kept else {}  # an idle writer is not a stuck one
        self._moved_at = {writer: moved_at.get(writer, now) for writer in before}
        self._writers = [writer for writer in before if now - self._moved_at[writer] < PATIENCE]

    def _is_left_to_another(self, pod: Pod) -> bool:
        return any(progress.after < pod.resource_version for _, progress in self._writers)

    def _begin(self, pod: Pod) -> None:
        self._writing.add(pod.resource_version)
        self._write(pod, partial(self._finish, pod.resource_version))

    def _finish(self, version: int) -> None:
        self._writing.discard(version)
        self._finished += 1
