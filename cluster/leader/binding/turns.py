"""Keeps the Lease's record of kept room up to date, and resumes an earlier leader's."""

from cluster.coordination.commit_log import CommitLog
from cluster.coordination.turn_log import OpenTurn
from cluster.leader.services import Services
from workers.model import Node
from workers.state.kept_room import KeptRoom


class Turns:
    def __init__(self, services: Services, log: CommitLog) -> None:
        self._cache, self._engine = services.cache, services.cache.engine
        self._log = log
        self._kept: list[KeptRoom] = []
        self._records: list[OpenTurn] = []  # of `_kept`

    def take_over(self) -> None:
        for turn in self._log.turns:
            if room := turn.among(self._cache.pending, self._engine.records(Node.kind)):
                self._engine.resume_kept_room(room)

    def follows(self, uid: str) -> bool:
        return any(turn.uid == uid for turn in self._log.turns)

    def update(self) -> bool:
        """True if the Lease must be written. A record stays until its pod's bind has landed."""
        if (kept := self._engine.kept_room()) != self._kept:
            self._kept, self._records = kept, [OpenTurn.of(room) for room in kept]
        log = self._log
        binding = (turn for turn in log.turns if turn.uid in log.open)
        return log.set_turns((*self._records, *binding))
