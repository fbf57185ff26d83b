"""Writes what each account uses to its object's status."""

from collections import deque
from collections.abc import Iterable
from itertools import islice

from workers.plugins import Args, Cluster, StatusWriter, Write
from workers.plugins.fair_share.ledger import Ledger
from workers.plugins.fair_share.part import Part

_AT_ONCE = 8
"""So that a thousand busy accounts take no more of the API server than a few do."""
_BACKLOG = 32
"""With so many binds under way, a figure is soon outdated, and writing it would delay them."""


class ReportUse(Part, StatusWriter):
    def __init__(self, args: Args) -> None:
        super().__init__(args)
        self._start = 0

    def writes(self, cluster: Cluster) -> Iterable[Write]:
        """They take turns, so that one whose writes are refused holds up no other."""
        book = self.book(cluster)
        names = deque(book.accounts)
        names.rotate(-self._start)
        count = 1 if len(cluster.index(Ledger).binding) >= _BACKLOG else _AT_ONCE
        chosen = list(islice(book.writes(names), count))
        self._start = (self._start + count) % (len(names) or 1)
        return chosen
