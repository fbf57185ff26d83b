"""The order of the queue: from the root, descend to the account whose turn it is."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from workers.plugins import Cluster, Lane, Pod, QueueSort, Unit
from workers.plugins.fair_share.accounts import Account
from workers.plugins.fair_share.amounts import NOTHING, Amounts
from workers.plugins.fair_share.part import Part


class FairOrder(Part, QueueSort):
    def lane(self, unit: Unit, pods: Collection[Pod], cluster: Cluster) -> str:
        account = self.account_of(next(iter(pods)), cluster)
        return account.lane(pods) if account else ""

    def turns(self, lanes: Sequence[Lane], cluster: Cluster) -> Iterator[Lane]:
        accounts = self.book(cluster).accounts
        by_account: defaultdict[Account, list[Lane]] = defaultdict(list)
        for lane in lanes if len(lanes) > 1 else ():
            account = accounts.get(lane.name.partition("/")[0])
            # One whose account has gone is left for last.
            if account and not (self.serves_queues and account.problem):
                by_account[account].append(lane)
        return _Turns(by_account).run()


_Place = tuple[Any, int, Account, Lane]
"""A child's among its siblings: its key, a tie-break, and its next leaf and lane."""


class _Turns:
    """For one batch. It is made for every lane anew, so it keeps to plain tuples and heaps."""

    def __init__(self, lanes: dict[Account, list[Lane]]) -> None:
        self._lanes = lanes
        self._children: defaultdict[Account | None, list[_Place]] = defaultdict(list)
        self._taken: dict[Account, Amounts] = {}

    def run(self) -> Iterator[Lane]:
        children, place_of = self._children, self._place_of
        parents = {each.parent for each in self._lanes}
        branches = {node for parent in parents if parent for node in parent.path}
        leaves = [each for each in self._lanes if each not in branches]
        for account in (*leaves, *sorted(branches, key=lambda each: -len(each.path))):
            if place := place_of(account):
                heapq.heappush(children[account.parent], place)
        while top := children[None]:
            _, _, leaf, lane = top[0]
            self._charge(leaf, lane)
            yield lane
            for account in leaf.path:  # each was first among its siblings
                if place := place_of(account):
                    heapq.heapreplace(children[account.parent], place)
                else:
                    heapq.heappop(children[account.parent])

    def _place_of(self, account: Account) -> _Place | None:
        """Its children must have theirs."""
        taken = self._taken.get(account, NOTHING)
        if children := self._children.get(account):
            _, _, leaf, lane = children[0]
            assert lane.head
            return account.turn(taken, lane.head), id(account), leaf, lane
        first = None
        for lane in self._lanes.get(account, ()):
            if lane.head:
                key = account.turn(taken, lane.head)
                if first is None or key < first[0]:
                    first = key, id(account), account, lane
        return first

    def _charge(self, leaf: Account, lane: Lane) -> None:
        """The cluster does not show the batch's units yet."""
        assert lane.head
        pods, taken = lane.head.pods, self._taken
        wanted = leaf.uncounted(leaf.wanted(pods), pods)
        for account in leaf.path:
            if not account.could_take(wanted, taken.get(account, NOTHING)):
                return
        for account in leaf.path:
            if account in taken:
                taken[account].add(wanted.items())
            else:
                taken[account] = Amounts(wanted)
