"""What the allocator says of every node, kept for claims of the same spec.

A thousand pods of one template then cost one search of each node, and one more for each placement.
Claims that differ only in their selectors share the nodes on whose devices those agree.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec import structs

from workers.model import kubernetes_minor
from workers.model.claims import DeviceClaim
from workers.model.version import DEVICE_TIMEOUT_IS_AN_ERROR, UNSOUND_POOLS_ARE_SKIPPED
from workers.plugins import Mask
from workers.plugins.devices.catalog import Codes, Selectors
from workers.plugins.devices.index import Devices
from workers.plugins.devices.outlook import Outlook
from workers.plugins.devices.pools import Offer
from workers.plugins.dynamic_resources.allocator import (
    AllocationError,
    Allocator,
    Choice,
    OutOfSteps,
)
from workers.plugins.toolkit import ABSENT, overrun

FOUND, CANNOT_ALLOCATE, INVALID_POOLS, TIMED_OUT, FAULTY = range(5)
TIMED_OUT_REASON = "timed out trying to allocate devices"
MAX_SUBREQUESTS = 8
_RELATIVES = 8
_BYTES_PER_ROW = 10


class Problem(NamedTuple):
    claims: tuple[DeviceClaim, ...]
    steps: int
    minor: int

    @classmethod
    def of(cls, claims: Sequence[DeviceClaim], steps: int, index: Devices) -> "Problem":
        return cls(tuple(claims), steps, kubernetes_minor(index.cluster))

    def without_selectors(self) -> "Problem":
        def bare(claim: DeviceClaim) -> DeviceClaim:
            requests = tuple(
                tuple(structs.replace(request, selectors=()) for request in alternatives)
                for alternatives in claim.requests
            )
            return structs.replace(claim, requests=requests)

        return self._replace(claims=tuple(map(bare, self.claims)))

    def selectors(self, index: Devices) -> list[Selectors]:
        """By request."""
        requests = (r for claim in self.claims for each in claim.requests for r in each)
        return [index.selectors_of(request) for request in requests]

    def solve(self, offers: Sequence[Offer], index: Devices) -> list[Choice] | None:
        """May raise `AllocationError` or `OutOfSteps`."""
        return Allocator(self.claims, offers, index, self.steps, self.minor).allocate()


class Searches:
    """The time limit may end `refresh` at any row, and the next call goes on from there."""

    def __init__(
        self, problem: Problem, index: Devices, kept: frozenset[str] | None = None
    ) -> None:
        """With `kept`, claims whose pods are off their nodes count as freed, but for those."""
        self.problem, self._kept = problem, kept
        self._family = problem.without_selectors()
        self.outcomes = np.zeros(0, np.int8)
        self.preferences = np.zeros(0, np.int64)
        """By row, how early in their lists the chosen subrequests are."""
        self._index = index
        self._stale = np.zeros(0, np.bool_)
        self._as_of = (-1, 0, 0, 0)

    @property
    def size(self) -> int:
        """Roughly, in bytes."""
        return len(repr(self.problem)) + _BYTES_PER_ROW * len(self._index.cluster.table.infos)

    @classmethod
    def of(cls, problem: Problem, index: Devices) -> "Searches":
        searches: Searches | None = index.searches.get(problem)
        if searches is None:
            searches = cls(problem, index)
            searches._inherit()
            index.searches[problem] = searches
        return searches

    @classmethod
    def for_a_plan(cls, problem: Problem, index: Devices, kept: frozenset[str]) -> "Searches":
        """They serve the members of the plan in hand."""
        if index.plan[0] != index.cluster.planning:
            index.plan = (index.cluster.planning, {})
        searches: Searches = index.plan[1].setdefault((problem, kept), cls(problem, index, kept))
        return searches

    def _inherit(self) -> None:
        """Start from the results of a recent problem that differs least, and only by selectors.

        Another's selectors are never run here, or a costly one would use up this pod's time.
        """
        index, catalog = self._index, self._index.pools().catalog
        recent = (index.searches[problem] for problem in reversed([*index.searches]))
        relatives = list(islice((s for s in recent if s._family == self._family), _RELATIVES))
        if not (relatives and any(claim.requests for claim in self.problem.claims)):
            return
        own = []
        for selectors in self.problem.selectors(index):
            if not catalog.evaluate_all(selectors):
                return
            own.append(catalog.known(selectors))

        def differing(relative: Searches) -> Codes:
            theirs = [catalog.known(each) for each in relative.problem.selectors(index)]
            return np.flatnonzero((np.array(theirs) != np.array(own)).any(axis=0))

        differences = {relative: differing(relative) for relative in relatives}
        nearest = min(differences, key=lambda relative: len(differences[relative]))
        node_of, row_of = catalog.nodes, index.cluster.table.row_of
        nodes = {node_of[position] for position in differences[nearest].tolist()}
        if "" not in nodes:
            self.outcomes, self.preferences = nearest.outcomes.copy(), nearest.preferences.copy()
            self._stale, self._as_of = nearest._stale.copy(), nearest._as_of
            self._mark_stale()
            self._stale[[row_of[node] for node in nodes if node in row_of]] = True

    def refresh(self, wanted: Mask) -> None:
        self._mark_stale()
        infos, pools = self._index.cluster.table.infos, self._index.pools()
        known: dict[tuple[Offer, ...], tuple[int, int]] = {}
        devices = self._index
        if self._kept is not None:
            devices = Outlook(devices, kept=self._kept).devices()
        for row in (self._stale & wanted).nonzero()[0].tolist():
            overrun.check()
            node = infos[row].node
            offers = () if node is ABSENT else pools.offers_for(node)
            if offers not in known:
                known[offers] = self._search(offers, devices)
            self.outcomes[row], self.preferences[row] = known[offers]
            self._stale[row] = False

    def _mark_stale(self) -> None:
        index, table = self._index, self._index.cluster.table
        index.pools()
        size, (epoch, device_clock, node_clock, pod_clock) = len(table.infos), self._as_of
        if len(self._stale) < size:
            self.outcomes = np.resize(self.outcomes, size)
            self.preferences = np.resize(self.preferences, size)
            self._stale = np.pad(self._stale, (0, size - len(self._stale)), constant_values=True)
        if epoch != index.epoch:
            self._stale[:] = True
        else:
            self._stale[index.changes.array_since(device_clock)] = True
            self._stale[table.node_changes.array_since(node_clock)] = True
            if self._kept is not None:
                self._stale[table.changes.array_since(pod_clock)] = True
        clocks = (index.changes.clock, table.node_changes.clock, table.changes.clock)
        self._as_of = (index.epoch, *clocks)

    def _search(self, offers: tuple[Offer, ...], devices: Devices) -> tuple[int, int]:
        try:
            choices = self.problem.solve(offers, devices)
        except OutOfSteps:
            return FAULTY if self.problem.minor >= DEVICE_TIMEOUT_IS_AN_ERROR else TIMED_OUT, 0
        except AllocationError:
            return FAULTY, 0
        if choices is None:
            says_why = self.problem.minor >= UNSOUND_POOLS_ARE_SKIPPED
            is_invalid = says_why and any(offer.pool.flaw for offer in offers)
            return INVALID_POOLS if is_invalid else CANNOT_ALLOCATE, 0
        chosen = {(choice.claim, choice.request.name) for choice in choices}
        return FOUND, sum(
            MAX_SUBREQUESTS - position
            for i, claim in enumerate(self.problem.claims)
            for alternatives in claim.requests
            for position, request in enumerate(alternatives)
            if "/" in request.name and (i, request.name) in chosen
        )
