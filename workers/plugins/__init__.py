"""Scheduling policies, one a module, and the API for writing more. See docs/plugins.md.

The names below are the only public Python API of Berth.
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
from workers.framework.extension import Objects, Rejected
from workers.framework.groups import Group, GroupProgress, GroupRefusal, GroupTrial, PodGroup, Rank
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
    VictimRule,
    Waiting,
    Write,
)
from workers.framework.queue_sort import Lane, QueuedUnit, QueueSort
from workers.framework.units import Unit
from workers.model import Kind, Node, Pod, Record
from workers.model.base import Metadata, Shape
from workers.state.changes import Index
from workers.state.cluster import Cluster
from workers.state.pod_index import Placement
from workers.state.table import Change, Domains, Ints, Mask, NodeInfo, NodeTable, Rows

__all__ = [
    "MAX_SCORE",
    "Args",
    "Change",
    "Checks",
    "Cluster",
    "ClusterFilter",
    "ClusterScore",
    "Domains",
    "FailedAttempt",
    "Failure",
    "Filter",
    "FilterState",
    "Group",
    "GroupProgress",
    "GroupRefusal",
    "GroupTrial",
    "Held",
    "Index",
    "Ints",
    "Kind",
    "Lane",
    "Mask",
    "Metadata",
    "Node",
    "NodeInfo",
    "NodeTable",
    "Objects",
    "Obstacle",
    "Patch",
    "Placement",
    "Plugin",
    "Pod",
    "PodGroup",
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
    "Rows",
    "Score",
    "ScoreState",
    "Shape",
    "StatusWriter",
    "Unit",
    "VictimRule",
    "Waiting",
    "Write",
    "scale_to_max",
]
