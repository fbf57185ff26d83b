"""FairShare: a tree of Queues divides the cluster between teams. See docs/queues.md.

The ledger charges each pod to an account, which is a Queue or an ElasticQuota. The parts at the
extension points ask only what every account can answer, so CapacityScheduling runs on them too.
"""

from workers.model import Namespace, kinds_named
from workers.model.queues import QUEUE_KIND
from workers.plugins import Plugin
from workers.plugins.coscheduling.index import Gangs
from workers.plugins.devices.index import Devices
from workers.plugins.fair_share.evictions import Protection, Reclaim
from workers.plugins.fair_share.ledger import Ledger
from workers.plugins.fair_share.limits import WithinLimit
from workers.plugins.fair_share.order import FairOrder
from workers.plugins.fair_share.part import FairShareArgs
from workers.plugins.fair_share.status import ReportUse

PLUGIN = Plugin(
    "FairShare",
    args=FairShareArgs,
    queue_sort=FairOrder,
    filter=WithinLimit,
    post_filter=Reclaim,
    victims=Protection,
    status=ReportUse,
    kinds=(QUEUE_KIND, *kinds_named(Namespace.kind)),
    indexes=(Gangs, Devices, Ledger),  # the ledger settles last, since it reads the others
)
