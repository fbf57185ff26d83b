"""NodePreferAvoidPods: a node's annotation lists controllers whose pods should go elsewhere.

Off by default, since kube-scheduler has retired it in favour of PreferNoSchedule taints.
"""

from threading import Lock
from typing import NamedTuple

import cachetools
import msgspec

from workers.model import Owner, Pod
from workers.model.base import Shape
from workers.plugins import MAX_SCORE, NodeInfo, Objects, Plugin, Score

_ANNOTATION = "scheduler.alpha.kubernetes.io/preferAvoidPods"
Controller = tuple[str, str]
"""Kind and UID, both empty for a pod that no annotation can name."""


class _Signature(Shape):
    pod_controller: Owner


class _Entry(Shape):
    pod_signature: _Signature


class _Annotation(Shape):
    prefer_avoid_pods: tuple[_Entry, ...] = ()


class _Avoided(NamedTuple):
    controllers: frozenset[Controller]
    size: int
    """Of the annotation, which the cache holds as its key."""


@cachetools.cached(cachetools.FIFOCache(4 * 2**20, lambda avoided: avoided.size), lock=Lock())
def _avoided(annotation: str) -> _Avoided:
    try:
        entries = msgspec.json.decode(annotation, type=_Annotation).prefer_avoid_pods
    except (msgspec.DecodeError, RecursionError):
        entries = ()
    owners = (entry.pod_signature.pod_controller for entry in entries)
    controllers = frozenset((owner.kind, owner.uid) for owner in owners if owner.kind)
    return _Avoided(controllers, max(len(annotation), 256))


class NodePreferAvoidPods(Score[Controller]):
    woken_by = ()
    reads_usage = False

    def prepare(self, pod: Pod, cluster: Objects) -> Controller:
        owner = pod.controller
        if owner and owner.kind in ("ReplicationController", "ReplicaSet"):
            return owner.kind, owner.uid
        return "", ""

    def score_node(self, input: Controller, info: NodeInfo) -> int:
        annotation = info.node.annotations.get(_ANNOTATION)
        return 0 if annotation and input in _avoided(annotation).controllers else MAX_SCORE


PLUGIN = Plugin("NodePreferAvoidPods", score=NodePreferAvoidPods)
