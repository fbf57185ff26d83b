"""What an attempt keeps while it is paused, and what attempts keep for each other."""

from dataclasses import dataclass, field

from cachetools import LRUCache

from workers.engine.admission import Denial
from workers.engine.classes import PodRejection
from workers.engine.planning.candidates import DryRuns
from workers.engine.planning.members import Rooms
from workers.engine.planning.search import Search
from workers.framework.claim_writes import ClaimWrite
from workers.framework.groups import GroupRefusal, PodGroup


@dataclass
class Findings:
    """What an attempt has learned so far. It is kept while the attempt is paused."""

    uids: frozenset[str]
    spec: tuple[object, ...]
    began_at: int
    """How many changes the cluster had seen."""
    searches: dict[str, Search] = field(default_factory=dict)
    no_fit: GroupRefusal | None = None
    """Set once the search on free room has failed."""
    denial: Denial | None = None
    rejection: PodRejection | None = None
    fit_nowhere: set[str] = field(default_factory=set)
    claim_writes: list[ClaimWrite] = field(default_factory=list)
    preemption_tried: bool = False
    moves_tried: bool = False
    was_paused: bool = False


class Planner:
    """What attempts keep for each other."""

    def __init__(self) -> None:
        self.dry_runs = DryRuns()
        self.rooms = Rooms()
        self._paused: LRUCache[frozenset[str], Findings] = LRUCache(64)

    def findings_for(self, group: PodGroup, events: int) -> Findings:
        """Those of its paused attempt, if the group still has the same members and spec."""
        uids, spec = frozenset(pod.uid for pod in group.members), _spec_of(group)
        paused = self._paused.pop(uids, None)
        return paused if paused and paused.spec == spec else Findings(uids, spec, events)

    def pause(self, findings: Findings) -> None:
        findings.was_paused = True
        self._paused[findings.uids] = findings

    def forget(self, uid: str) -> None:
        """The pod has gone, so its unit's attempt will never be resumed."""
        for uids in [uids for uids in self._paused if uid in uids]:
            del self._paused[uids]


def _spec_of(group: PodGroup) -> tuple[object, ...]:
    sets = [(each.levels, each.required) for each in group.sets]
    parts = [minimum for _, minimum in group.parts]
    return group.minimum, group.priority, group.at_least, group.may_preempt, sets, parts
