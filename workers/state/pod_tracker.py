"""Follows each pod from pending, through nominated or reserved, to bound and gone."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from workers.model import Pod, kubernetes_minor
from workers.model.version import GATED_NOMINEES
from workers.state.cluster import NOMINATIONS, Cluster
from workers.state.nominations import Nominations
from workers.state.pod_index import Placement
from workers.state.roster import Roster
from workers.state.table import Change


class PodTracker:
    def __init__(
        self,
        cluster: Cluster,
        is_ours: Callable[[Pod], bool],
        on_reservation_end: Callable[[Pod], None],
    ) -> None:
        self.pending: dict[str, Pod] = {}
        """By UID, the pods that the API server shows without a node."""
        self.reserved: dict[str, str] = {}
        """The nodes of those of them that hold room."""
        self.roster = Roster()
        self.nominations = Nominations(cluster)
        self._cluster = cluster
        self._pods: dict[str, Pod] = cluster.objects[Pod.kind]
        self._placements = cluster.pods.by_uid
        self._is_ours = is_ours
        self._on_reservation_end = on_reservation_end

    # What the watch shows

    def apply(self, pod: Pod) -> None:
        if pod.held_by_version:
            pod = pod.as_of(kubernetes_minor(self._cluster))
        old = self._pods.get(pod.key)
        if old and old.uid != pod.uid:
            self.delete(pod.key)
            old = None
        self._pods[pod.key] = pod
        if old:
            self.roster.remove(old.node_name, old.uid)
        self._cluster.count_change(Pod.kind)
        self._cluster.tell_indexes("pod_changed", pod, old, pod)
        if pod.spec.affinity_terms:
            self._cluster.count_term_keys(pod, Change.ADD)
        if old and old.spec.affinity_terms:
            self._cluster.count_term_keys(old, Change.REMOVE)

        placement = self._placements.get(pod.uid)
        if pod.node_name:
            self._leave_pending(pod)
            self._occupy(pod, pod.node_name, placement)
            return
        self.pending[pod.uid] = pod
        if placement and pod.uid in self.reserved:
            self._occupy(pod, placement.node, placement)
        elif placement:
            self._cluster.unplace(placement)  # only a restored backup makes a bound pod pending
        if old:
            self._cluster.listener.pending_pod_changed(old, pod)
        self._sync_nomination(pod)

    def recount(self) -> None:
        """The server's version has changed, and with it what resized and gated pods hold."""
        for pod in [pod for pod in self._pods.values() if pod.held_by_version or pod.gated]:
            self.apply(pod)

    def apply_if_new(self, pod: Pod) -> None:
        if pod.key not in self._pods:
            self.apply(pod)

    def delete(self, key: str) -> None:
        if pod := self._pods.pop(key, None):
            self.roster.remove(pod.node_name, pod.uid)
            self._cluster.count_change(Pod.kind)
            self._cluster.tell_indexes("pod_changed", pod, pod, None)
            self._cluster.count_term_keys(pod, Change.REMOVE)
            self._leave_pending(pod)
            if placement := self._placements.get(pod.uid):
                self._cluster.unplace(placement)

    def place_again(self) -> None:
        """While the cluster is `rebuilding`."""
        self.roster.clear()
        for pod in self._pods.values():
            if node := pod.node_name or self.reserved.get(pod.uid):
                self._occupy(pod, node, None)
        self.nominations.clear()
        for pod in self.pending.values():
            self._sync_nomination(pod)

    def _leave_pending(self, pod: Pod) -> None:
        if self.pending.pop(pod.uid, None) or pod.uid in self.reserved:
            self._end_reservation(pod)
            self._cluster.listener.pending_pod_changed(pod, None)
            self.nominations.unwritten.pop(pod.uid, None)
            self.nominations.victims.pop(pod.uid, None)
            self._sync_nomination(pod)

    def _occupy(self, pod: Pod, node: str, placement: Placement | None) -> None:
        self.roster.add(node, pod)
        if placement is not None:
            old = placement.pod
            if placement.node == node and _footprint(old) == _footprint(pod):
                placement.pod = pod
                if old.started != pod.started:
                    self._cluster.table.changes.touch(placement.row)  # it ranks victims
                return
            self._cluster.unplace(placement)
        self._cluster.place(pod, node)

    # What the leader decides

    def reserve(self, pod: Pod, node: str) -> None:
        """Hold room for an unbound pod until it is released, shown bound, or deleted."""
        self.apply_if_new(pod)
        if placement := self._placements.get(pod.uid):
            if pod.uid in self.reserved and placement.node != node:
                raise ValueError(f"{pod.key} already holds room on {placement.node}")
            return
        self.reserved[pod.uid] = node
        self._occupy(self.pending.get(pod.uid, pod), node, None)
        self._cluster.listener.pending_pod_changed(pod, None)
        self._sync_nomination(pod)

    def release(self, uid: str) -> None:
        if uid in self.reserved:
            placement = self._placements[uid]
            self._end_reservation(placement.pod)
            self._cluster.unplace(placement)
            if pod := self.pending.get(uid):
                self._sync_nomination(pod)

    def nominate(self, uid: str, node: str) -> None:
        """With "", withdraw the pod's nomination."""
        if pod := self.pending.get(uid):
            self.nominations.unwritten[uid] = node
            self.nominations.victims.pop(uid, None)
            self._sync_nomination(pod)

    @contextmanager
    def without_nominations(self, uids: Iterable[str]) -> Iterator[None]:
        unwritten = self.nominations.unwritten
        pods = [self.pending[uid] for uid in uids if uid in self.nominations.node_of]
        before = {pod.uid: self.nominations.node_of[pod.uid] for pod in pods}
        for pod in pods:
            unwritten[pod.uid] = ""
            self._sync_nomination(pod)
        try:
            yield
        finally:
            for pod in pods:
                unwritten[pod.uid] = before[pod.uid]
                self._sync_nomination(pod)

    def forget_decisions(self) -> None:
        """Keep only what the API server shows."""
        self.nominations.victims.clear()
        unwritten = list(self.nominations.unwritten)
        self.nominations.unwritten.clear()
        for uid in list(self.reserved):
            self.release(uid)
        for uid in unwritten:
            self._sync_nomination(self.pending[uid])

    def _end_reservation(self, pod: Pod) -> None:
        if pod.uid in self.reserved:
            self.roster.remove(self.reserved.pop(pod.uid), pod.uid)
            self._on_reservation_end(pod)

    def _sync_nomination(self, pod: Pod) -> None:
        """Make the pod hold the room that its status, or a newer decision, nominates it for."""
        nominations, uid = self.nominations, pod.uid
        node = nominations.unwritten.get(uid, pod.nominated_node)
        if node == pod.nominated_node:
            nominations.unwritten.pop(uid, None)
        if node and not self._may_be_nominated(pod):
            node = ""
        if (node or uid in nominations.node_of) and (left := nominations.set(pod, node)):
            self._cluster.count_change(NOMINATIONS)
            self._cluster.listener.room_freed(left)

    def _may_be_nominated(self, pod: Pod) -> bool:
        waits = pod.uid in self.pending and pod.uid not in self.reserved
        if pod.gated and kubernetes_minor(self._cluster) < GATED_NOMINEES:
            return False
        return waits and self._is_ours(pod) and not pod.terminating


def _footprint(pod: Pod) -> tuple[object, ...]:
    """All that the node table and the indexes hold of a placed pod."""
    return pod.spec, pod.held, pod.labels, pod.terminating, pod.priority, pod.membership
