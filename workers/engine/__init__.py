"""Decides which node each pod gets. Pure: no I/O and no clock. It names no plugin."""

from workers.engine.batch import Batch
from workers.engine.batch_state import Answer
from workers.engine.core import Engine
from workers.engine.decisions import (
    Decision,
    Evaluation,
    Failed,
    Gated,
    GroupTerms,
    Placed,
    RankedNode,
    Unschedulable,
)
from workers.engine.explain import Explanation, FailedRule, NearMiss, PreemptionOutlook
from workers.engine.ties import tie_rank
from workers.framework.calls import PluginError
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

__all__ = [
    "ALL_SHARDS",
    "DEFAULT_FILTERS",
    "DEFAULT_SCORES",
    "SHARDS",
    "Answer",
    "Batch",
    "Decision",
    "Engine",
    "Evaluation",
    "Explanation",
    "Failed",
    "FailedRule",
    "Gated",
    "GroupTerms",
    "NearMiss",
    "Placed",
    "PluginError",
    "PluginLoadError",
    "PreemptionOutlook",
    "Profile",
    "RankedNode",
    "SchedulerConfig",
    "Unschedulable",
    "default_config",
    "installed_plugins",
    "parse_args",
    "registry",
    "shard_of",
    "tie_rank",
]
