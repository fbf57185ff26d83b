"""The order of the queue: from the root, descend to the account whose turn it is."""

import heapq
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

from workers.plugins import Cluster, Lane, Pod, QueuedUnit, QueueSort, Unit
from workers.plugins.fair_share.accounts import Account
from workers.plugins.fair_share.amounts import Amounts
from workers.plugins.fair_share.ledger import Ledger
from workers.plugins.fair_share.part import Part


class FairOrder(Part, QueueSort):
    def lane(self, unit: Unit, pods: Collection[Pod], cluster: Cluster) -> str:
        if (account := self.account_of(next(iter(pods)), cluster)) is None:
            return ""
        return account.lane(partial(cluster.index(Ledger).wanted, account, pods))

    def turns(self, lanes: Sequence[Lane], cluster: Cluster) -> Iterator[Lane]:
        if len(lanes) == 1:
            while lanes[0].head:
                yield lanes[0]
            return
        accounts, ledger = self.book(cluster).accounts, cluster.index(Ledger)
        branches: dict[Account | None, _Branch] = {None: _Branch(None, None, ledger)}

        def branch_of(account: Account | None) -> _Branch:
            if account not in branches:
                assert account
                branches[account] = _Branch(account, branch_of(account.parent), ledger)
            return branches[account]

        for lane in lanes:  # one whose account has gone is left for last
            account = accounts.get(lane.name.partition("/")[0])
            if account and not (self.serves_queues and account.problem):
                branch_of(account).lanes.append(lane)
        for branch in reversed(branches.values()):
            branch.line_up()
        while next_up := branches[None].first():
            leaf, lane = next_up
            leaf.charge(lane)
            yield lane
            leaf.take_place_anew()


class _Branch:
    """An account with waiting units, in it or below it."""

    def __init__(self, account: Account | None, parent: "_Branch | None", ledger: Ledger) -> None:
        self.lanes: list[Lane] = []
        self._account, self._parent, self._ledger = account, parent, ledger
        self._path: list[_Branch] = [self, *parent._path] if parent else []
        self._taken = Amounts()
        self._children: list[tuple[Any, int, _Branch]] = []

    def first(self) -> "tuple[_Branch, Lane] | None":
        if self._children:
            return self._children[0][2].first()
        lanes = [lane for lane in self.lanes if lane.head]
        if len(lanes) > 1:
            lanes.sort(key=lambda lane: self._turn(lane.head))
        return (self, lanes[0]) if lanes else None

    def _turn(self, head: QueuedUnit | None) -> Any:
        assert self._account and head
        wanted = partial(self._ledger.wanted, self._account, head.pods)
        return self._account.turn(self._taken, head, wanted)

    def line_up(self) -> None:
        """Among its siblings. Its children must have done so."""
        if self._parent and (first := self.first()):
            heapq.heappush(self._parent._children, (self._turn(first[1].head), id(self), self))

    def charge(self, lane: Lane) -> None:
        """The cluster does not show the batch's units yet."""
        assert self._account and lane.head
        wanted = self._ledger.wanted(self._account, lane.head.pods)
        if all(
            each._account.could_take(wanted, each._taken) for each in self._path if each._account
        ):
            for each in self._path:
                each._taken.add(wanted.items())

    def take_place_anew(self) -> None:
        """It was first, and so was each of its ancestors."""
        for branch in self._path:
            assert branch._parent
            heapq.heappop(branch._parent._children)
            branch.line_up()
