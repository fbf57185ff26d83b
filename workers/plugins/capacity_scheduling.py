"""CapacityScheduling: FairShare's parts, for ElasticQuotas. See docs/gangs.md."""

from dataclasses import replace

from workers.model.gangs import QUOTA_KINDS
from workers.plugins import Args, fair_share

PLUGIN = replace(fair_share.PLUGIN, name="CapacityScheduling", args=Args, kinds=QUOTA_KINDS)
