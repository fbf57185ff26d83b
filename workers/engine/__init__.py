"""Decides which node each pod gets. Pure: no I/O and no clock."""

from workers.engine.classes import Batch
from workers.engine.core import Engine
from workers.engine.decisions import Decision, Evaluation, Failed, Placed, RankedNode, Unschedulable
from workers.engine.explain import Explanation, FailedRule, NearMiss, PreemptionOutlook
from workers.engine.queries import PluginError
from workers.engine.round import Answer
from workers.engine.ties import tie_rank
from workers.framework.profile import (
    DEFAULT_FILTERS,
    DEFAULT_SCORES,
    Profile,
    SchedulerConfig,
    default_config,
    parse_args,
)
from workers.framework.registry import PluginLoadError, installed_plugins, registry
from workers.state.shards import ALL_SHARDS, SHARDS, shard_of
from workers.state.storage import BindVolume, SelectNode, VolumeProgress, VolumeWrite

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
    "default_config",
    "installed_plugins",
    "parse_args",
    "registry",
    "shard_of",
    "tie_rank",
]
