"""Scheduling policies, one a module, and the API for writing more. See docs/plugins.md.

The names below, and those of `workers.plugins.testing`, keep working from release to release.
A plugin may also import `workers.plugins.toolkit`, `workers.model` and `workers.cel`, which may
change.
"""

from workers.framework.api import MAX_SCORE, Filter, Obstacle, Score, scale_to_max
from workers.framework.args import Args
from workers.framework.cluster_rules import (
    Checks,
    ClusterFilter,
    ClusterScore,
    FilterState,
    ScoreState,
)
from workers.framework.evictions import (
    OVERTIME,
    RECLAIM,
    SYSTEM_PRIORITY,
    Demand,
    EvictionPolicy,
    Guard,
    Parked,
    Permit,
    VictimRule,
    Victims,
)
from workers.framework.extension import SCHEDULER_ERROR, UNSCHEDULABLE, Objects, Rejected
from workers.framework.groups import (
    MAX_GROUP_SIZE,
    Group,
    GroupProgress,
    GroupRefusal,
    GroupTrial,
    Plan,
    PodGroup,
    PodSet,
    Rank,
)
from workers.framework.limits import Gauge, Limit, OverLimit, Shortfall
from workers.framework.plugin import Plugin
from workers.framework.points import (
    FailedAttempt,
    Failure,
    Held,
    Patch,
    PostFilter,
    PostFilterResult,
    PreBind,
    PreEnqueue,
    Progress,
    Ready,
    Reserve,
    StatusWriter,
    Waiting,
    Write,
)
from workers.framework.queue_sort import Lane, QueuedUnit, QueueSort
from workers.framework.remedies import MovePolicy, Objection, RoomKeeper
from workers.framework.statements import Debit, Figures, Statement
from workers.framework.units import Unit
from workers.model import Kind, Node, Pod, Record
from workers.model.base import Metadata, Shape
from workers.state.cluster import Cluster
from workers.state.holds import Entitlement
from workers.state.indexes import Index
from workers.state.kept_room import KeptRoom
from workers.state.pod_index import Placement
from workers.state.table import Change, Domains, Ints, Mask, NodeInfo, NodeTable, Rows

__all__ = [
    "MAX_GROUP_SIZE",
    "MAX_SCORE",
    "OVERTIME",
    "RECLAIM",
    "SCHEDULER_ERROR",
    "SYSTEM_PRIORITY",
    "UNSCHEDULABLE",
    "Args",
    "Change",
    "Checks",
    "Cluster",
    "ClusterFilter",
    "ClusterScore",
    "Debit",
    "Demand",
    "Domains",
    "Entitlement",
    "EvictionPolicy",
    "FailedAttempt",
    "Failure",
    "Figures",
    "Filter",
    "FilterState",
    "Gauge",
    "Group",
    "GroupProgress",
    "GroupRefusal",
    "GroupTrial",
    "Guard",
    "Held",
    "Index",
    "Ints",
    "KeptRoom",
    "Kind",
    "Lane",
    "Limit",
    "Mask",
    "Metadata",
    "MovePolicy",
    "Node",
    "NodeInfo",
    "NodeTable",
    "Objection",
    "Objects",
    "Obstacle",
    "OverLimit",
    "Parked",
    "Patch",
    "Permit",
    "Placement",
    "Plan",
    "Plugin",
    "Pod",
    "PodGroup",
    "PodSet",
    "PostFilter",
    "PostFilterResult",
    "PreBind",
    "PreEnqueue",
    "Progress",
    "QueueSort",
    "QueuedUnit",
    "Rank",
    "Ready",
    "Record",
    "Rejected",
    "Reserve",
    "RoomKeeper",
    "Rows",
    "Score",
    "ScoreState",
    "Shape",
    "Shortfall",
    "Statement",
    "StatusWriter",
    "Unit",
    "VictimRule",
    "Victims",
    "Waiting",
    "Write",
    "scale_to_max",
]
