"""CapacityScheduling: ElasticQuotas share a cluster between namespaces. See docs/gangs.md.

A namespace never uses more than its max. Up to its min it is guaranteed room, and takes that back
from borrowers. Between the two it borrows what the others' mins leave unused.
"""

from workers.model.gangs import QUOTA_KINDS
from workers.plugins import Plugin
from workers.plugins.capacity_scheduling.evictions import Guarantees, Reclaim
from workers.plugins.capacity_scheduling.limits import WithinQuota
from workers.plugins.capacity_scheduling.order import QuotaOrder
from workers.plugins.capacity_scheduling.status import ReportUsage
from workers.plugins.capacity_scheduling.usage import QuotaUsage

PLUGIN = Plugin(
    "CapacityScheduling",
    queue_sort=QuotaOrder,
    filter=WithinQuota,
    post_filter=Reclaim,
    victims=Guarantees,
    status=ReportUsage,
    kinds=QUOTA_KINDS,
    indexes=(QuotaUsage,),
)
