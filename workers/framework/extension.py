"""What every extension point shares."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar, Protocol, Self

from workers.model import Node, Pod, Record
from workers.state.cluster import Cluster

UNSCHEDULABLE = "Unschedulable"
SCHEDULER_ERROR = "SchedulerError"


class Objects(Protocol):
    """The API objects that the scheduler watches."""

    @property
    def node_version(self) -> int:
        """Moves when a node changes, so that what is worked out from all nodes can be kept."""

    def nodes(self) -> Iterable[Node]: ...
    def get(self, kind: str, key: str) -> Record | None: ...
    def records(self, kind: str) -> Mapping[str, Record]: ...


class Rejected(Exception):
    """No node can take the pod, and evicting others would not help. The message says why."""

    reason = UNSCHEDULABLE
    """For the pod's condition. Autoscalers add nodes only for the default."""

    def because(self, reason: str) -> Self:
        self.reason = reason
        return self


class Extension:
    """One plugin's part at one extension point."""

    woken_by: ClassVar[tuple[str, ...] | None] = None
    """The queueing hint: the kinds whose changes can alter what it says about a pod.

    None stands for every kind. Changes to the pod itself always count, and so do changes to a
    node, and to the pods on it, for a filter's verdict on that node.
    """

    def __init__(self, args: Any) -> None:
        self.args = args

    def wake_token(self, cluster: Cluster) -> Hashable:
        """Changes whenever the pods that it holds back are worth another look."""
        return cluster.version_of(self.woken_by)

    def wake_token_of(self, pod: Pod, cluster: Cluster) -> Hashable:
        """A finer hint, for this pod's unit alone. It is read only when `wake_token` moves."""
        return self.wake_token(cluster)

    def explain_pod(self, pod: Pod, cluster: Cluster) -> Iterable[str]:
        """Sentences of background on a pending pod, for `berth explain`."""
        return ()
