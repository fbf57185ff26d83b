"""The checks of a bind against pods on other nodes too: anti-affinity, skew and affinity.

Anti-affinity must hold when the bind lands. Skew and affinity must hold in the order of decisions,
which only the commit log shows, since concurrent binds land in any order. A gang is
decided as a whole, so the order in which the log lists its members says nothing.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from cluster.lab.audit.domains import OUTSIDE, UNSURE, Ints, Layout, Matcher, NodeIndex
from cluster.lab.audit.history import NEVER, History
from cluster.lab.audit.objects import GroupName, Pod
from cluster.lab.audit.on_node import violation
from cluster.lab.audit.result import Check, Violation
from cluster.lab.audit.rules import AffinityTerm, Spread
from cluster.lab.audit.stays import Decision, Placements, Stay

Mask = NDArray[np.bool_]
_BLOCK = 256


class _Stays:
    """Some stays, as columns."""

    def __init__(self, columns: Ints) -> None:
        self.columns = columns
        rows: list[Ints] = list(columns)
        self.index, self.node, self.own, self.start, self.end = rows[:5]
        self.terminating, self.order, self.reserved = rows[5:]

    def only(self, rows: Sequence[int] | Mask) -> "_Stays":
        return _Stays(np.ascontiguousarray(self.columns[:, rows]))

    def near(self, decisions: Sequence[Decision]) -> Iterator[tuple[Decision, "_Stays"]]:
        """Each decision, with the stays that can matter to it: long runs must not cost n²."""
        for offset in range(0, len(decisions), _BLOCK):
            block = decisions[offset : offset + _BLOCK]
            near = self.only(self.end > min(decision.view.pods for decision in block))
            for decision in block:
                yield decision, near

    def present(self, decision: Decision) -> Mask:
        """There when the bind landed, and known to the scheduler."""
        bound = decision.stay.start
        known: Mask = (self.own == 1) | (self.start <= decision.view.pods)
        return known & (self.start < bound) & (self.end > bound)

    def surely_seen(self, decision: Decision) -> Mask:
        earlier = (self.order < decision.stay.order) & (self.start != NEVER)
        begun: Mask = earlier | (self.start <= decision.view.pods)
        return begun & (self.end > decision.view.taken)

    def possibly_seen(self, decision: Decision) -> Mask:
        view = decision.view
        begun = np.minimum(self.start, self.reserved) <= view.taken
        # A pod's own wait for its volumes ends with its bind, and is no neighbour.
        other: Mask = self.end != decision.stay.start
        earlier = self.order < decision.stay.order
        return (begun | earlier) & (self.end > view.pods) & other


class BetweenPods:
    def __init__(self, history: History, placements: Placements) -> None:
        self._decisions = placements.decisions
        self._pods = [stay.pod for stay in placements.stays]
        self._matcher = Matcher(history, self._pods)
        self._nodes = nodes = NodeIndex(history)
        self._layout = cache(lambda topology: Layout(history, nodes, topology))
        self._blind = history.nodes.is_blind
        rows = [
            (index, nodes[s.node], s.own, s.start, s.end, s.terminating, s.order, s.reserved)
            for index, s in enumerate(placements.stays)
        ]
        self._stays = _Stays(np.array(rows, np.int64).reshape(-1, 8).T)
        decided = {id(decision.stay): decision for decision in placements.decisions}
        self._decision_of = [decided.get(id(stay)) for stay in placements.stays]
        self._gang_numbers: dict[GroupName, int] = {}
        self._gangs = np.array([self._gang_number(stay) for stay in placements.stays], np.int64)
        created = (history.pods.versions[pod.uid][0].start for pod in self._pods)
        self._created = np.fromiter(created, np.int64)

    def _gang_number(self, stay: Stay) -> int:
        """0 for a stay that no decision about a gang began."""
        if not (stay.pod.group and stay.own):
            return 0
        return self._gang_numbers.setdefault(stay.pod.group, len(self._gang_numbers) + 1)

    def _mates(self, decision: Decision, stays: _Stays) -> Mask:
        """The other members that may have been placed in the same decision."""
        gang, view = self._gang_number(decision.stay), decision.view
        if not gang or Check.PARTIAL_GANG in decision.profile.unchecked:
            return np.zeros(len(stays.index), np.bool_)
        pending = (self._created[stays.index] <= view.taken) & (stays.start > view.pods)
        others: Mask = (self._gangs[stays.index] == gang) & (stays.start != decision.stay.start)
        return others & pending

    def check_binds(self) -> Iterator[Violation]:
        owners: dict[AffinityTerm, list[int]] = defaultdict(list)
        for index, pod in enumerate(self._pods):
            for term in pod.rules.anti_affinity:
                owners[term].append(index)
        for term, theirs in owners.items():
            avoided = self._matcher.select([term.pods], surely=True)
            yield from self._anti_affinity(term, theirs, avoided, "it must avoid {}")
            yield from self._anti_affinity(term, avoided, theirs, "{} forbids it")

        spreads: dict[Spread, list[Decision]] = defaultdict(list)
        affinities: dict[tuple[AffinityTerm, ...], list[Decision]] = defaultdict(list)
        for decision in self._decisions:
            rules, view = decision.stay.pod.rules, decision.view
            if decision.ordered and not self._blind(view.rest, view.taken):
                if Check.SKEW not in decision.profile.unchecked:
                    for spread in rules.spread:
                        spreads[spread].append(decision)
                if rules.affinity and Check.AFFINITY not in decision.profile.unchecked:
                    affinities[rules.affinity].append(decision)
        for spread, decisions in spreads.items():
            yield from self._skew(spread, decisions)
        for terms, decisions in affinities.items():
            yield from self._affinity(terms, decisions)

    def _domain(self, layout: Layout, decision: Decision, until: int) -> int:
        layout.look(decision.view.rest, until)
        return int(layout.of_node[self._nodes[decision.stay.node]])

    def _anti_affinity(
        self, term: AffinityTerm, arrivals: list[int], residents: list[int], wording: str
    ) -> Iterator[Violation]:
        layout = self._layout(term.topology)
        decisions = [
            decision
            for index in arrivals
            if (decision := self._decision_of[index])
            and Check.ANTI_AFFINITY not in decision.profile.unchecked
        ]
        decisions.sort(key=lambda decision: decision.stay.start)
        for decision, stays in self._stays.only(residents).near(decisions):
            domain = self._domain(layout, decision, decision.stay.start)
            if domain < 0:
                continue
            clashes = stays.index[(layout.of_node[stays.node] == domain) & stays.present(decision)]
            if clashes.size:
                problem = f"{wording.format(self._pods[clashes[0]].key)} in {layout.names[domain]}"
                yield violation(Check.ANTI_AFFINITY, decision, problem)

    def _skew(self, spread: Spread, decisions: list[Decision]) -> Iterator[Violation]:
        layout = self._layout(spread.topology)
        counted = self._stays.only(self._matcher.select([spread.pods], surely=True))
        obeys = np.array([spread in pod.rules.spread for pod in self._pods])
        for decision, stays in counted.near(decisions):
            view = decision.view
            domain = self._domain(layout, decision, view.taken)
            if domain == OUTSIDE:
                yield violation(Check.SKEW, decision, f"it is in no {spread.topology.key} domain")
            if domain < 0:
                continue
            where = layout.of_node[stays.node]
            # Of the mates that obey the constraint, whichever came here last saw all the others.
            mates = self._mates(decision, stays)
            sure = stays.surely_seen(decision) & (stays.terminating > view.taken)
            sure &= ~mates | obeys[stays.index]
            here = np.count_nonzero(sure & (where == domain)) + spread.itself
            seen = stays.possibly_seen(decision) | mates
            possible = where[seen & (stays.terminating > view.pods)]
            counts = np.bincount(possible[possible >= 0], minlength=len(layout.names))
            fewest = counts[layout.sure].min() + np.count_nonzero(possible == UNSURE)
            if layout.sure.size + layout.unsure_nodes < spread.min_domains:
                fewest = 0
            if here - fewest > spread.max_skew:
                problem = (
                    f"{layout.names[domain]} then had {here} matching pods and the emptiest "
                    f"domain at most {fewest}, with maxSkew {spread.max_skew}"
                )
                yield violation(Check.SKEW, decision, problem)

    def _affinity(
        self, terms: tuple[AffinityTerm, ...], decisions: list[Decision]
    ) -> Iterator[Violation]:
        selectors = [term.pods for term in terms]
        layouts = [self._layout(term.topology) for term in terms]
        wanted = self._stays.only(self._matcher.select(selectors, surely=False))
        surely_wanted = np.zeros(len(self._pods), np.bool_)
        surely_wanted[self._matcher.select(selectors, surely=True)] = True
        obeys = np.array([pod.rules.affinity == terms for pod in self._pods])
        for decision, stays in wanted.near(decisions):
            domains = [self._domain(layout, decision, decision.view.taken) for layout in layouts]
            if OUTSIDE in domains:
                yield violation(Check.AFFINITY, decision, "the node lacks a topology key")
            if min(domains) < 0:
                continue
            seen, unlike = stays.possibly_seen(decision), self._mates(decision, stays)
            unlike &= ~obeys[stays.index]  # for mates with the same terms, any order is as good
            for row in np.flatnonzero(unlike & ~seen):
                seen[row] = not self._needs(self._pods[stays.index[row]], decision.stay.pod)
            possible = stays.node[seen]
            lonely = [
                layout.names[domain]
                for layout, domain in zip(layouts, domains, strict=True)
                if not (((where := layout.of_node[possible]) == domain) | (where == UNSURE)).any()
            ]
            if not lonely:
                continue
            sure = stays.node[stays.surely_seen(decision) & surely_wanted[stays.index] & ~unlike]
            first_of_group = not any(
                (layout.of_node[sure] >= 0).any() for layout in layouts
            ) and all(
                self._matcher.picks(selector, decision.stay.pod, surely=False)
                for selector in selectors
            )
            if not first_of_group:
                yield violation(
                    Check.AFFINITY, decision, f"no pod that it needs was in {lonely[0]}"
                )

    def _needs(self, pod: Pod, other: Pod) -> bool:
        """Two pods that need each other cannot both have come second."""
        terms = pod.rules.affinity
        return bool(terms) and all(self._matcher.picks(t.pods, other, surely=True) for t in terms)
