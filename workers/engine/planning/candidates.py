"""The nodes that evictions would open for pods that need the same of them, least harm first."""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from cachetools import LRUCache

from workers.engine import filter_runner
from workers.engine.failed_attempt import FailedAttempt
from workers.engine.planning.evictable import NO_HARM, Evictable, flatten
from workers.engine.planning.prospects import Prospects, Ranked, is_bounded
from workers.engine.planning.victims import Candidate, select
from workers.framework.points import NodeVictims, Verdict
from workers.model import PodDisruptionBudget
from workers.model.version import EXTENDERS_SEE_NODES_WITHOUT_VICTIMS, kubernetes_minor
from workers.state.cluster import Cluster
from workers.state.table import ABSENT, Rows

NOT_HELPFUL = "Preemption is not helpful for scheduling"
NO_VICTIMS = "No preemption victims found for incoming pod"
_NOT_APPROVED = "node(s) had victims that an extender did not approve"
_NOT_ALLOWED = "node(s) had victims whose eviction a limit or a share does not allow"

Result = Candidate | Verdict | None


@dataclass
class _Known:
    as_of: int
    by_row: dict[int, Result] = field(default_factory=dict)


class DryRuns:
    """Results by class and row, kept from one unit to the next until the row changes."""

    def __init__(self) -> None:
        self._by_key: LRUCache[Hashable, _Known] = LRUCache(16)

    def of(self, key: Hashable, cluster: Cluster) -> dict[int, Result]:
        changes = cluster.table.changes
        key = (key, cluster.version_of([PodDisruptionBudget.kind]))
        known = self._by_key.setdefault(key, _Known(changes.clock))
        for row in changes.since(known.as_of):
            known.by_row.pop(row, None)
        known.as_of = changes.clock
        return known.by_row


class Candidates:
    """It outlasts placements and pauses, so its order is an estimate. The best is tried anew."""

    def __init__(self, dry_runs: DryRuns, wanted: int, first: list[int]) -> None:
        """`wanted` pods are to be placed, and the rows in `first` are looked at before others."""
        self.far_reaching: list[int] = []
        """Rows whose victims take pods on other nodes with them."""
        self._dry_runs, self._wanted, self._first = dry_runs, wanted, first
        self._unseen: list[int] | None = None
        """Last first."""
        self._seen: dict[int, Result] = {}
        """What each row's latest dry run gave. Those with a candidate are in the heap."""
        self._heap: list[Ranked] = []
        self._prospects: Prospects | None = None
        """Rows that count among the `enough`, and get a dry run only if they could be the best."""
        self._reasons: Counter[str] = Counter()
        """Why the other nodes are no candidates, in kube-scheduler's words."""
        self._looked_at = 0
        self._enough = 0
        self._harmless = False
        self._stale = False
        """Whether rows that were ruled out may do now, as when the plan has grown."""

    def best(
        self, attempt: FailedAttempt, evictable: Evictable, worked: Callable[[], None]
    ) -> tuple[int, Candidate] | None:
        """`worked` is called after each dry run, and may pause the search."""
        trier = _Trier(attempt, evictable, self._dry_runs)
        while True:
            if self._unseen is None or (self._stale and not (self._heap or self._unseen)):
                self._list(attempt, evictable)
            self._scan(trier, worked)
            if attempt.needs_review:
                return self._reviewed(trier)
            if found := self._pop_outdated(trier, worked):
                return found
            if not (self._unseen or self._stale):
                return None
            self._harmless = False

    def taken(self, row: int) -> None:
        """A pod has gone there, perhaps with victims. The next may need fewer, or more."""
        heapq.heappush(self._heap, (NO_HARM, 0, row))
        self._stale = True

    def why_none(self) -> Counter[str]:
        """After a search that has failed. It counts every node."""
        return self._reasons + Counter(chain.from_iterable(map(_why_not, self._seen.values())))

    def runners_up(self, count: int) -> list[int]:
        return [row for _, _, row in heapq.nsmallest(count, self._heap)]

    def _list(self, attempt: FailedAttempt, evictable: Evictable) -> None:
        cluster, rows, below = attempt.cluster, attempt.resolvable, evictable.below
        self._reasons = Counter(
            {NOT_HELPFUL: cluster.table.count - len(rows), NO_VICTIMS: len(rows)}
        )
        self._unseen, self._seen, self._stale = [], {}, False
        if below is None or not len(rows) or not evictable.has_any():
            return
        self._enough = max(evictable.enough_nodes(len(rows)), 2 * (self._wanted - 1))
        rows = rows[cluster.lowest_priorities().take(rows) < below]
        self._reasons[NO_VICTIMS] -= len(rows)
        rows, screened = attempt.screen(rows, below)
        for verdict, count in screened.items():
            self._reasons.update(dict.fromkeys(verdict.reasons, count))
        rows = attempt.shuffled(rows)
        if self._first:
            rows = rows.take((~np.isin(rows, self._first)).argsort(kind="stable"))
        enough = max(self._enough, 1)
        if is_bounded(attempt, evictable) and (len(rows) <= enough or attempt.would_all_pass(rows)):
            self._prospects, rows = Prospects(cluster, rows[:enough]), rows[enough:]
            self._looked_at, self._enough = enough, 0
        self._unseen = rows[::-1].tolist()

    def _scan(self, trier: "_Trier", worked: Callable[[], None]) -> None:
        """As kube-scheduler: until there are enough, and one of them breaks no budget."""
        self._try_prospects(trier, worked)
        while self._unseen and not (self._harmless and self._enough <= 0):
            self._looked_at += 1
            self._look_at(self._unseen.pop(), self._looked_at, trier, worked)

    def _try_prospects(self, trier: "_Trier", worked: Callable[[], None]) -> None:
        heap, prospects = self._heap, self._prospects
        while prospects and (ranked := prospects.take_if_better(heap[0] if heap else None)):
            _, order, row = ranked
            self._look_at(row, order, trier, worked)

    def _look_at(self, row: int, order: int, trier: "_Trier", worked: Callable[[], None]) -> None:
        result, was_known = trier.estimate(row)
        self._seen[row] = result
        if isinstance(result, Candidate):
            heapq.heappush(self._heap, (result.harm, order, row))
            self._enough -= 1
            self._harmless |= not result.harm.budgets_broken
            # No result that reaches far is kept.
            if not was_known and any(len(each) > 1 for each in result.victims):
                self.far_reaching.append(row)
        if not was_known:
            worked()

    def _pop_outdated(
        self, trier: "_Trier", worked: Callable[[], None]
    ) -> tuple[int, Candidate] | None:
        while self._heap:
            harm, order, row = self._heap[0]
            fresh = self._seen[row] = trier.exact(row)
            if not isinstance(fresh, Candidate):
                heapq.heappop(self._heap)
            elif fresh.harm <= harm:
                return row, fresh
            else:
                heapq.heapreplace(self._heap, (fresh.harm, order, row))
            self._try_prospects(trier, worked)
        return None

    def _reviewed(self, trier: "_Trier") -> tuple[int, Candidate] | None:
        """An extender sees the victims on each node. The rules then add those that must go too."""
        attempt, evictable = trier.attempt, trier.evictable
        table, placements = attempt.cluster.table, attempt.cluster.pods.by_uid
        proposed = {}
        for _, _, row in sorted(self._heap, key=lambda entry: entry[1]):
            found = self._seen[row] = trier.exact(row)
            if isinstance(found, Candidate):
                del self._seen[row]  # it is counted below
                here = [pod for pod in flatten(found.victims) if placements[pod.uid].row == row]
                here.sort(key=evictable.importance)
                name = table.infos[row].node.name
                proposed[name] = NodeVictims(tuple(here), found.harm.budgets_broken)
        approved, reviewed = attempt.review(proposed) if proposed else {}, []
        for name in [name for name in proposed if name in approved and approved[name].pods]:
            sets = evictable.rules.together(approved[name].pods)
            harm = evictable.harm(flatten(sets), approved[name].budget_violations)
            reviewed.append((table.row_of[name], Candidate(harm, sets, frozenset())))
        self._reasons[_NOT_APPROVED] = len(proposed)
        return min(reviewed, key=lambda pair: pair[1].harm, default=None)


class SharedCandidates(Candidates):
    """For several kinds of members, which need the same of a node and differ in whom they avoid.

    Each kind goes on from where the last one stopped, and first looks at the rows that the others
    could not use. It is refused only after a look of its own at all rows.
    """

    def __init__(self, dry_runs: DryRuns, wanted: int, first: list[int]) -> None:
        super().__init__(dry_runs, wanted, first)
        self._kind: Hashable = None
        self._refused: set[Hashable] = set()
        """The kinds that have found no row since the plan last grew."""
        self._listed: Rows = np.zeros(0, np.intp)
        self._taken: set[int] = set()
        """The plan's own rows. Members that avoid each other would all try them again."""

    def best(
        self, attempt: FailedAttempt, evictable: Evictable, worked: Callable[[], None]
    ) -> tuple[int, Candidate] | None:
        if (kind := attempt.cls.filter_key()) in self._refused:
            return None
        if kind != self._kind and self._unseen is not None:
            new = np.setdiff1d(attempt.resolvable, self._listed, assume_unique=True)
            self._listed = np.concatenate((self._listed, new))
            more = self._barred() + new.tolist()
            self._unseen += more
            self._enough, self._stale = max(self._enough, len(more)), True
        self._kind = kind
        if not ((found := super().best(attempt, evictable, worked)) or attempt.needs_review):
            self._refused.add(kind)
        return found

    def taken(self, row: int) -> None:
        super().taken(row)
        self._taken.add(row)
        self._refused.clear()

    def _list(self, attempt: FailedAttempt, evictable: Evictable) -> None:
        super()._list(attempt, evictable)
        self._listed = attempt.resolvable

    def _barred(self) -> list[int]:
        """The rows that a cluster-wide filter has refused. They may be another kind's best."""
        return [
            row
            for row, result in self._seen.items()
            if row not in self._taken
            if isinstance(result, filter_runner.Verdict) and not result.query.step.local
        ]


def _why_not(result: Result) -> Iterable[str]:
    if isinstance(result, Candidate):
        return (_NOT_ALLOWED,)
    return (NO_VICTIMS,) if result is None else result.reasons


class _Trier:
    """Valid until the next placement."""

    def __init__(self, attempt: FailedAttempt, evictable: Evictable, dry_runs: DryRuns) -> None:
        self.attempt, self.evictable = attempt, evictable
        self._exact: dict[int, Result] = {}
        self._known: dict[int, Result] = {}
        self._stable = np.zeros(0, np.bool_)
        if len(attempt.resolvable) and evictable.has_any():
            key, self._stable = attempt.repeatable()
            if key and (permits := evictable.key()):
                key = (key, permits, evictable.as_kube_scheduler)
                self._known = dry_runs.of(key, attempt.cluster)

    def _offered(self, result: Result) -> Result:
        """A node needs no victims if only an extender refused it, and that may know of some."""
        if isinstance(result, Candidate) and not result.victims:
            minor = kubernetes_minor(self.attempt.cluster)
            if not (self.attempt.needs_review and minor >= EXTENDERS_SEE_NODES_WITHOUT_VICTIMS):
                return None
        return result

    def estimate(self, row: int) -> tuple[Result, bool]:
        """Also whether it was known, and so cost nothing."""
        if row in self._known and self._stable.item(row) and not self.evictable.has_spent_on(row):
            return self._offered(self._known[row]), True
        return self.exact(row), False

    def exact(self, row: int) -> Result:
        attempt, evictable = self.attempt, self.evictable
        if not len(self._stable) or attempt.cluster.table.infos[row].node is ABSENT:
            return None
        if attempt.within is not None and not attempt.within.item(row):
            return None
        if row not in self._exact:
            with attempt.engine.limit:
                result = self._exact[row] = select(attempt, row, evictable)
            if self._stable.item(row) and not evictable.spent and self._is_lasting(row, result):
                self._known[row] = result
        return self._offered(self._exact[row])

    def _is_lasting(self, row: int, result: Result) -> bool:
        """What the rules say of a row may change with others. A candidate is tried anew anyway."""
        pods = (each.pod for each in self.attempt.cluster.pods.on(row))
        if isinstance(result, Candidate):
            return all(len(each) == 1 for each in result.victims)
        by_priority = all(permit.only is None for permit in self.evictable.permits)
        return by_priority and not self.evictable.rules.concern(pods)
