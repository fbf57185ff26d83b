"""Decides which node each pod gets. Pure: no I/O and no clock. It names no plugin."""

from workers.engine.batch import Batch
from workers.engine.census import HeldRoom, InLine
from workers.engine.consultation import (
    ErrorReply,
    NodesReply,
    Question,
    Refusal,
    Reply,
    VictimsReply,
)
from workers.engine.core import Engine
from workers.engine.decisions import (
    Asking,
    Decision,
    Failed,
    Gated,
    GroupRef,
    Placed,
    RankedNode,
    Unfinished,
    Unschedulable,
)
from workers.engine.explain import Explanation, NearMiss
from workers.engine.fragmentation import Fragmentation
from workers.engine.replies import WorkerResults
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
from workers.framework.statements import Figures, Statement
from workers.framework.units import Unit
from workers.state.shards import ALL_SHARDS, SHARDS, shard_of

__all__ = [
    "ALL_SHARDS",
    "DEFAULT_FILTERS",
    "DEFAULT_SCORES",
    "SHARDS",
    "Asking",
    "Batch",
    "Decision",
    "Engine",
    "ErrorReply",
    "Explanation",
    "Failed",
    "Figures",
    "Fragmentation",
    "Gated",
    "GroupRef",
    "HeldRoom",
    "InLine",
    "NearMiss",
    "NodesReply",
    "Placed",
    "PluginError",
    "PluginLoadError",
    "Profile",
    "Question",
    "RankedNode",
    "Refusal",
    "Reply",
    "SchedulerConfig",
    "Statement",
    "Unfinished",
    "Unit",
    "Unschedulable",
    "VictimsReply",
    "WorkerResults",
    "default_config",
    "installed_plugins",
    "parse_args",
    "registry",
    "shard_of",
    "tie_rank",
]
