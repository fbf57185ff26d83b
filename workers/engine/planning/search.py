"""Looks for a unit's best plan: on free room, or with the least harm to evictable pods.

The first dive is greedy, and nearly always the last. Otherwise the roads that it did not take are
followed, other domains first and early moves before late ones, until none is left or the bound on
the effort is reached. Between two steps the search can pause, since all that it knows is data.
"""

import heapq
import itertools
from collections.abc import Callable, Hashable
from typing import NamedTuple

from workers.engine.failed_attempt import FailedAttempt
from workers.engine.planning import trimming
from workers.engine.planning.candidates import Candidates, DryRuns
from workers.engine.planning.dive import FEW, Branch, Dive
from workers.engine.planning.evictable import NO_HARM, Evictable, flatten
from workers.engine.planning.members import Members
from workers.engine.planning.path import Cost, Move, Path
from workers.engine.trial import Pause, Trial
from workers.framework.evictions import Victims

# The bound, in members placed. A placement costs from 0.1 ms, on free room, to about 1 ms.
_TO_FIND_A_PLAN = 2_000
_TO_BETTER_A_PLAN = 120
_TO_BETTER_A_DOMAIN = 800
_FOR_DOMAINS_AT_MOST = 40_000
_FOR_A_SMALL_UNIT = 200_000
"""More than five unlike pods can need on six nodes, so that the answer for them is exact."""
_SLICE = 1 / 3  # of the limit for one pod


class Found(NamedTuple):
    cost: Cost
    path: Path
    victims: Victims


class Search:
    """Keep it while it pauses, and give `run` each cycle's trial."""

    trial: Trial
    members: Members
    evictable: Evictable | None

    def __init__(self, dry_runs: DryRuns, nominated: dict[str, str]) -> None:
        """`nominated` are the nodes to try first, by UID."""
        self.dry_runs = dry_runs
        self.thorough = False
        self.met_a_limit = False
        """A limit has kept some member out of some plan."""
        self.cut_short = False
        self.placed: dict[str, str] = {}
        self.why_not = ""
        """Of the first dive that failed."""
        self.first_candidates: Candidates | None = None
        self._best: Found | None = None
        self._best_is_checked = False
        self._path: Path | None = Path()
        self._open: list[tuple[int, int, int, Branch]] = []
        self._order = itertools.count()
        self._seen: set[Hashable] = set()
        self._effort = self._domains_effort = 0
        self._checking = self._has_failed = self._has_hope = False
        self._has_time: Callable[[], bool] | None = None
        if nominated:
            self._push(-1, 0, Branch(Path(), 0))
            moves = [Move(uid, node) for uid, node in nominated.items()]
            self._path = Path(moves, whole_or_nothing=True)

    def use(self, trial: Trial, members: Members, evictable: Evictable | None) -> None:
        self.trial, self.members, self.evictable = trial, members, evictable

    def run(
        self,
        trial: Trial,
        members: Members,
        evictable: Evictable | None,
        is_hopeless: Callable[[], bool],
    ) -> Found | None:
        """Raises `Pause`. A plan on free room is left standing in the trial; no other is."""
        self.use(trial, members, evictable)
        if evictable and not trial.lone:
            # Where nobody is evicted, the first plan for alike members is good enough.
            self.thorough |= evictable.evicts or members.kinds > 1 or self._is_entangled()
        self._best_is_checked, self._has_time = False, None
        while self._path or self._advance(is_hopeless):
            assert self._path
            trial.roll_back()
            dive = Dive(self, self._path)
            whole = dive.replay()
            self._best_is_checked &= bool(evictable)
            if whole or not self._path.whole_or_nothing:
                dive.go_on()
                self._judge(dive)
            self._effort += len(self._path.moves) + 1
            self.thorough &= self._effort < self._bound(tier=1)
            self._path = None
        if evictable or not self._best:
            trial.roll_back()
        return self._best

    # What a dive calls

    def worked(self) -> None:
        # A slice's time begins with its first new step, however long it took to get there again.
        if self._has_time is None:
            self._has_time = self.trial.state.limit.timer(_SLICE)
        elif not self._has_time():
            raise Pause

    def is_promising(self, path: Path) -> bool:
        best = self._best
        if not (self.evictable and best):
            return True
        return best.cost.top_priority > -self.members.top_priority or path.harm < best.cost.harm

    def note(self, branch: Branch) -> None:
        path = branch.path
        if self._checking:
            return
        if path.next:
            uid, node = path.next
            after = Path([*path.moves, Move(uid, node)], path.domains, path.skipped)
            key = after.key(self.members)
        else:
            key = path.key(self.members)
        if key in self._seen:
            return
        self._seen.add(key)
        if branch.domain and branch.domain not in self._seen:
            self._seen.add(branch.domain)
            self._domains_effort += self.members.minimum + 1
            self._push(0, -len(path.moves), branch)
        else:
            self._push(1, len(path.moves), branch)

    def _push(self, tier: int, depth: int, branch: Branch) -> None:
        heapq.heappush(self._open, (tier, depth, next(self._order), branch))

    # Between dives

    def _judge(self, dive: Dive) -> None:
        path, trial = dive.path, self.trial
        self.first_candidates = self.first_candidates or next(iter(path.candidates.values()), None)
        if not dive.is_enough:
            if not (self._has_failed or path.whole_or_nothing):
                self._has_failed = True
                self.placed, self.why_not = dict(trial.placed), trial.why_not()
            return
        cost = dive.cost()
        victims: Victims = ()
        if self.evictable:
            finished = trimming.finish(trial, self.members, self.evictable, path.moves)
            if finished is None:
                self.met_a_limit = True
                self._be_thorough()
                return
            victims = finished.victims
            cost = cost._replace(harm=finished.harm)
            self._think_again(finished.elsewhere)
        if self._best is None or cost < self._best.cost:
            self._effort *= self._best is not None  # bettering a plan has a bound of its own
            self._best, self._best_is_checked = Found(cost, path, victims), True
        if path.whole_or_nothing:
            self._open.clear()

    def _think_again(self, elsewhere: list[Move]) -> None:
        """Victims that were not chosen for their nodes may free room that spares others."""
        if elsewhere:
            self._be_thorough()
        for moves in [elsewhere, *([move] for move in elsewhere[:FEW])]:
            key = Path(moves).key(self.members)
            if moves and key not in self._seen and not self._checking:
                self._seen.add(key)
                self._push(0, -(2**31), Branch(Path(list(moves)), 0))

    def _be_thorough(self) -> None:
        """Go over the first dive again, this time noting its alternatives."""
        if None not in self._seen and not (self.thorough or self._checking):
            self._seen.add(None)
            self.thorough = True
            self._push(1, -1, Branch(Path(), 0))

    def _advance(self, is_hopeless: Callable[[], bool]) -> bool:
        """Choose the next path to follow. The last is the best again, if it needs checking."""
        if self._best is None and self._has_failed and not (self.evictable or self._checking):
            self._has_hope = self._has_hope or not is_hopeless()
            if not self._has_hope:
                self._open.clear()
            elif self._could_do_better():
                self._be_thorough()
        while self._open:
            tier, _, _, branch = heapq.heappop(self._open)
            if self._is_worth_following(branch):
                if tier < 0 or self._effort + self.members.minimum <= self._bound(tier):
                    self._path = branch.path
                    return True
                self.cut_short, self._open = True, []
        if self._best is None or self._best_is_checked:
            return False
        self._path, self._best, self._checking = self._best.path.branch(), None, True
        return True

    def _could_do_better(self) -> bool:
        """Greed is exact for members that are alike and that only their own nodes judge."""
        return len(self.members.all) > 1 and (self.members.kinds > 1 or self._is_entangled())

    def _is_entangled(self) -> bool:
        refusals = self.trial.refusals.values()
        return any(isinstance(each, FailedAttempt) and each.cluster_wide for each in refusals)

    def _is_worth_following(self, branch: Branch) -> bool:
        if self._best is None:
            return True
        if self.evictable:
            return self.is_promising(branch.path) and bool(flatten(self._best.victims))
        looseness = sum(domain.level for domain in branch.path.domains.values())
        cost = self._best.cost
        return Cost(cost.top_priority, NO_HARM, -branch.most_members, looseness) < cost

    def _bound(self, tier: int) -> int:
        """Other domains and second thoughts are worth a few more dives, however large the unit."""
        dives = 4 * self.members.minimum
        if self._best:
            return _TO_BETTER_A_PLAN + (dives + _TO_BETTER_A_DOMAIN if tier == 0 else 0)
        small = len(self.members.all) <= FEW and self.trial.cluster.table.count <= FEW
        for_domains = min(2 * self._domains_effort, _FOR_DOMAINS_AT_MOST)
        return (_FOR_A_SMALL_UNIT if small else _TO_FIND_A_PLAN) + dives + for_domains
