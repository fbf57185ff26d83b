"""PrioritySort: units go by priority, then by age."""

from collections.abc import Collection

from workers.framework.plugin import Plugin
from workers.framework.queue_sort import QueueSort
from workers.framework.units import Unit
from workers.model import Pod
from workers.state.cluster import Cluster


class PrioritySort(QueueSort):
    def lane(self, unit: Unit, pods: Collection[Pod], cluster: Cluster) -> str:
        """Every lane is in that order, so the common one will do."""
        return ""


PLUGIN = Plugin("PrioritySort", queue_sort=PrioritySort)
