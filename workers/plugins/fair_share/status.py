"""Writes what each account uses to its object's status."""

from collections.abc import Iterable

from workers.plugins import Args, Cluster, StatusWriter, Write
from workers.plugins.fair_share.part import Part

_AT_ONCE = 16
"""So that a thousand busy accounts take no more of the API server than a few do."""


class ReportUse(Part, StatusWriter):
    def __init__(self, args: Args) -> None:
        super().__init__(args)
        self._last = ""

    def writes(self, cluster: Cluster) -> Iterable[Write]:
        """They take turns, so that one whose writes are refused holds up no other."""
        due = self.book(cluster).writes()
        chosen = sorted(due, key=lambda w: (w.target.key <= self._last, w.target.key))[:_AT_ONCE]
        self._last = chosen[-1].target.key if chosen else ""
        return chosen
