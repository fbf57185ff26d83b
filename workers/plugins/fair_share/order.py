"""The order of the queue: from the root, descend to the account whose turn it is."""

import heapq
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from workers.plugins import Cluster, Lane, Pod, QueueSort, Unit
from workers.plugins.fair_share.accounts import Account
from workers.plugins.fair_share.amounts import NOTHING, Amounts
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
        accounts, turns = self.book(cluster).accounts, _Turns(cluster.index(Ledger))
        for lane in lanes:  # one whose account has gone is left for last
            account = accounts.get(lane.name.partition("/")[0])
            if account and not (self.serves_queues and account.problem):
                turns.lanes.setdefault(account, []).append(lane)
        yield from turns.run()


_Place = tuple[Any, int, Account, Account, Lane]
"""A child's among its siblings: its key, a tie-break, itself, and its next leaf and lane."""


class _Turns:
    """For one batch. It is made for every lane anew, so it keeps to plain tuples and heaps."""

    def __init__(self, ledger: Ledger) -> None:
        self.lanes: dict[Account, list[Lane]] = {}
        self._ledger = ledger
        self._children: dict[Account | None, list[_Place]] = {None: []}
        self._taken: dict[Account, Amounts] = {}

    def run(self) -> Iterator[Lane]:
        parents: dict[Account, int] = {}
        for leaf in self.lanes:
            if leaf.parent and leaf.parent not in parents:
                path = list(_upwards(leaf.parent))
                parents.update((each, len(path) - i) for i, each in enumerate(path))
        leaves = [each for each in self.lanes if each not in parents]
        for account in (*leaves, *sorted(parents, key=parents.__getitem__, reverse=True)):
            self._line_up(account)
        while top := self._children[None]:
            *_, leaf, lane = top[0]
            path = list(_upwards(leaf))
            self._charge(path, lane)
            yield lane
            for each in path:  # it was first among its siblings
                heapq.heappop(self._children[each.parent])
                self._line_up(each)

    def _line_up(self, account: Account) -> None:
        """Among its siblings. Its children must have done so."""
        if children := self._children.get(account):
            *_, leaf, lane = children[0]
            key = self._turn(account, lane)
        else:
            keyed = [(self._turn(account, e), e) for e in self.lanes.get(account, ()) if e.head]
            if not keyed:
                return
            leaf, (key, lane) = account, min(keyed, key=itemgetter(0)) if keyed[1:] else keyed[0]
        siblings = self._children.setdefault(account.parent, [])
        heapq.heappush(siblings, (key, id(account), account, leaf, lane))

    def _turn(self, account: Account, lane: Lane) -> Any:
        assert lane.head
        wanted = partial(self._ledger.wanted, account, lane.head.pods)
        return account.turn(self._taken.get(account, NOTHING), lane.head, wanted)

    def _charge(self, path: list[Account], lane: Lane) -> None:
        """The cluster does not show the batch's units yet."""
        assert lane.head
        wanted = self._ledger.wanted(path[0], lane.head.pods)
        if all(each.could_take(wanted, self._taken.get(each, NOTHING)) for each in path):
            for each in path:
                self._taken.setdefault(each, Amounts()).add(wanted.items())


def _upwards(account: Account | None) -> Iterator[Account]:
    while account:
        yield account
        account = account.parent
