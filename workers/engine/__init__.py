"""Decides which node each pod gets. Pure: no I/O and no clock."""

from workers.engine.classes import Batch
from workers.engine.core import Engine
from workers.engine.decisions import Decision, Evaluation, Failed, Placed, RankedNode, Unschedulable
from workers.engine.explain import Explanation, FailedRule, NearMiss, PreemptionOutlook
from workers.engine.feed import Feed
from workers.engine.mirror import Handled, Mirror
from workers.engine.profile import (
    DEFAULT_FILTERS,
    DEFAULT_SCORES,
    Profile,
    SchedulerConfig,
    default_config,
    parse_args,
)
from workers.engine.queries import PluginError
from workers.engine.round import Answer
from workers.engine.shards import ALL_SHARDS, SHARDS, shard_of
from workers.engine.ties import tie_rank
from workers.engine.wire import WireError
from workers.plugins.registry import PluginLoadError, installed_plugins, registry
from workers.plugins.storage import BindVolume, SelectNode, VolumeProgress, VolumeWrite

__all__ = [
    "ALL_SHARDS",
    "DEFAULT_FILTERS",
    "DEFAULT_SCORES",
    "SHARDS",
    "Answer",
    "Batch",
    "BindVolume",
    "Decision",
    "Engine",
    "Evaluation",
    "Explanation",
    "Failed",
    "FailedRule",
    "Feed",
    "Handled",
    "Mirror",
    "NearMiss",
    "Placed",
    "PluginError",
    "PluginLoadError",
    "PreemptionOutlook",
    "Profile",
    "RankedNode",
    "SchedulerConfig",
    "SelectNode",
    "Unschedulable",
    "VolumeProgress",
    "VolumeWrite",
    "WireError",
    "default_config",
    "installed_plugins",
    "parse_args",
    "registry",
    "shard_of",
    "tie_rank",
]
