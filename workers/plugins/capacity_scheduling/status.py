"""Writes each quota's `status.used`."""

from collections.abc import Iterator

from workers.model import format_quantity
from workers.plugins import Cluster, Patch, StatusWriter, Write
from workers.plugins.capacity_scheduling.usage import QuotaUsage


class ReportUsage(StatusWriter):
    """scheduler-plugins' controller may write there too, so only a new figure of Berth's is."""

    def writes(self, cluster: Cluster) -> Iterator[Write]:
        for usage in cluster.index(QuotaUsage).by_namespace.values():
            figure = usage.figure()
            if figure != usage.shown and not figure.items() <= usage.quota.reported.items():
                used = {name: format_quantity(name, amount) for name, amount in figure.items()}
                patch = {"status": {"used": used}}
                yield Patch(usage.quota, patch, subresource="status", same_version=False)
