"""PrioritySort: units go by priority, then by age."""

from collections.abc import Collection

from workers.model import Pod
from workers.plugins import Cluster, Plugin, QueueSort, Unit


class PrioritySort(QueueSort):
    def lane(self, unit: Unit, pods: Collection[Pod], cluster: Cluster) -> str:
        """Every lane is in that order, so the common one will do."""
        return ""


PLUGIN = Plugin("PrioritySort", queue_sort=PrioritySort)
