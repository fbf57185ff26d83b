"""Decides which replica writes the Scheduled event of each bind.

Every replica's watch shows every bind, so a standby can take this work off the leader. The others
keep each bind until the writer announces that its event is written, and write it themselves if the
writer goes first. An event is named after its pod's UID, so the API server refuses a repeat.
"""

import heapq
import time
from collections.abc import Callable, Sequence
from functools import partial

from cluster.coordination.view import EventProgress, ReplicaEntry
from cluster.leader.events import OnFinish
from workers.model import Pod

KEPT_AT_MOST = 50_000
PATIENCE = 10.0  # with a writer that gets nothing done
_PAUSE = 2.0  # after the API server did not answer


class ScheduledEvents:
    def __init__(
        self,
        replica_id: str,
        write: Callable[[Pod, OnFinish], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._id = replica_id
        self._write = write
        self._clock = clock
        # For another replica, or for later. A heap by version, since only the oldest are looked at.
        self._kept: list[tuple[int, int, Pod]] = []
        self._writing: set[int] = set()  # the pods' versions
        self._finished = 0
        self._paused_until = 0.0
        self._writers: list[tuple[str, EventProgress]] = []  # that go before this replica
        self._moved_at: dict[tuple[str, EventProgress], float] = {}

    def bound(self, pod: Pod) -> None:
        """The watch has shown a pod that Berth bound."""
        if self._can_wait(pod.resource_version):
            self._keep(pod)
        else:
            self._begin(pod)

    def progress(self, listed_at: int, position: int) -> EventProgress:
        """This replica has seen each bind after its latest list, up to its watch's position."""
        unwritten = [*self._writing, *(version for version, _, _ in self._kept[:1])]
        through = min(unwritten) - 1 if unwritten else position
        return EventProgress(after=listed_at, through=through, finished=self._finished)

    def update(self, others: Sequence[ReplicaEntry], leader: str | None) -> None:
        """After each exchange of announcements. `others` is empty if that failed."""
        self._choose_writers(others, leader)
        announced = [other.events for other in others]
        while self._kept:
            version, _, pod = self._kept[0]
            written = any(each.after < version <= each.through for each in announced)
            if not written and self._can_wait(version):
                break  # and so can every later one
            heapq.heappop(self._kept)
            if not written:
                self._begin(pod)

    def leave_to(self, leader: ReplicaEntry) -> None:
        """Without Redis, only the leader's progress is known, from the Lease. So it writes."""
        self.update([leader], leader=self._id)  # which puts this replica last

    def write_all(self) -> None:
        """For a replica that stops, since the writer may have gone unnoticed."""
        self._paused_until = 0.0
        self.update([], None)

    def _choose_writers(self, others: Sequence[ReplicaEntry], leader: str | None) -> None:
        """Standbys go before the leader, and otherwise the lowest id goes first."""
        now, own_rank = self._clock(), (self._id == leader, self._id)
        before = [
            (other.id, other.events)
            for other in others
            if other.ready and (other.id == leader, other.id) < own_rank
        ]
        moved_at = self._moved_at if self._kept else {}  # an idle writer is not a stuck one
        self._moved_at = {writer: moved_at.get(writer, now) for writer in before}
        self._writers = [writer for writer in before if now - self._moved_at[writer] < PATIENCE]

    def _can_wait(self, version: int) -> bool:
        left_to_another = any(each.after < version for _, each in self._writers)
        return left_to_another or self._clock() < self._paused_until

    def _keep(self, pod: Pod) -> None:
        heapq.heappush(self._kept, (pod.resource_version, id(pod), pod))
        if len(self._kept) > KEPT_AT_MOST:
            heapq.heappop(self._kept)

    def _begin(self, pod: Pod) -> None:
        self._writing.add(pod.resource_version)
        self._write(pod, partial(self._finish, pod))

    def _finish(self, pod: Pod, *, unanswered: bool) -> None:
        self._writing.discard(pod.resource_version)
        if unanswered:
            self._keep(pod)
            self._paused_until = self._clock() + _PAUSE
        else:
            self._finished += 1
