"""A plugin: its parts at the extension points, under one name."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from workers.framework.api import BaseFilter, Filter, Rule, Score
from workers.framework.args import Args
from workers.framework.cluster_rules import ClusterFilter, ClusterScore
from workers.framework.evictions import EvictionPolicy, VictimRule
from workers.framework.groups import Group
from workers.framework.limits import Limit
from workers.framework.points import (
    PostFilter,
    PreBind,
    PreEnqueue,
    Reserve,
    StatusWriter,
)
from workers.framework.queue_sort import QueueSort
from workers.framework.remedies import MovePolicy, RoomKeeper
from workers.model import KINDS, Kind
from workers.state.indexes import Index

POINTS: dict[str, tuple[type, ...]] = {
    "pre_enqueue": (PreEnqueue,),
    "queue_sort": (QueueSort,),
    "group": (Group,),
    "filter": (Filter, ClusterFilter, Limit),
    "score": (Score, ClusterScore),
    "other_score": (ClusterScore,),
    "post_filter": (PostFilter, EvictionPolicy, MovePolicy),
    "reserve": (Reserve,),
    "pre_bind": (PreBind,),
    "keep_room": (RoomKeeper,),
    "victims": (VictimRule,),
    "status": (StatusWriter,),
}
"""Each is a field of `Plugin`, here with the classes that it takes."""


@dataclass(frozen=True)
class Plugin:
    """What an entry point of the group `berth.plugins` refers to."""

    name: str
    filter: type[BaseFilter[Any] | Limit] | None = None
    score: type[Rule[Any]] | None = None
    args: type[Args] = Args
    _: KW_ONLY
    pre_enqueue: type[PreEnqueue] | None = None
    queue_sort: type[QueueSort] | None = None
    group: type[Group] | None = None
    other_score: type[ClusterScore[Any]] | None = None
    """Stands in for `score`, with its weight. At most one of them may have an input for a pod."""
    post_filter: type[PostFilter | EvictionPolicy | MovePolicy] | None = None
    reserve: type[Reserve] | None = None
    pre_bind: type[PreBind] | None = None
    keep_room: type[RoomKeeper] | None = None
    victims: type[VictimRule] | None = None
    status: type[StatusWriter] | None = None
    """These three run wherever the plugin is enabled at some other point."""
    kinds: tuple[Kind, ...] = ()
    """What it needs watched, besides pods and nodes. An external plugin also gets all of KINDS."""
    indexes: tuple[type[Index], ...] = ()
    """What it needs kept up to date. Its parts get each from `cluster.index`."""

    def problem(self) -> str:
        for point, bases in POINTS.items():
            part = getattr(self, point)
            if part is not None and not (isinstance(part, type) and issubclass(part, bases)):
                return f"{part!r} must be a subclass of {' or '.join(b.__name__ for b in bases)}"
        for kind in self.kinds:
            if KINDS.get(kind.name, kind) != kind:
                return f"the kind {kind.name} is built in, and cannot be defined again"
        return ""
