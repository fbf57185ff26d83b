"""Follows each pod from pending, through nominated or reserved, to bound and gone."""

from collections.abc import Callable

from workers.model import Pod, kubernetes_minor
from workers.model.version import GATED_NOMINEES
from workers.state.cluster import Cluster
from workers.state.holds import Holds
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
        self.holds = Holds(cluster, self._may_be_nominated)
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
        self.holds.sync(pod.uid)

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
            self._cluster.ranks.pop(pod.uid, None)
            self._cluster.backfilled.pop(pod.uid, None)
            self._cluster.moves.forget(pod.uid)

    def place_again(self) -> None:
        """While the cluster is `rebuilding`."""
        self.roster.clear()
        for pod in self._pods.values():
            if node := pod.node_name or self.reserved.get(pod.uid):
                self._occupy(pod, node, None)
        self.holds.count_again(self.pending)

    def _leave_pending(self, pod: Pod) -> None:
        if self.pending.pop(pod.uid, None) or pod.uid in self.reserved:
            self._end_reservation(pod)
            self._cluster.listener.pending_pod_changed(pod, None)
            self.holds.forget(pod.uid)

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
        self.holds.sync(pod.uid)

    def release(self, uid: str) -> None:
        if uid in self.reserved:
            placement = self._placements[uid]
            self._end_reservation(placement.pod)
            self._cluster.unplace(placement)
            self.holds.sync(uid)

    def forget_decisions(self) -> None:
        """Keep only what the API server shows."""
        for uid in list(self.reserved):
            self.release(uid)
        self.holds.forget_decisions()

    def _end_reservation(self, pod: Pod) -> None:
        if pod.uid in self.reserved:
            self.roster.remove(self.reserved.pop(pod.uid), pod.uid)
            self._on_reservation_end(pod)

    def _may_be_nominated(self, uid: str) -> Pod | None:
        pod = self.pending.get(uid)
        if pod is None or pod.terminating or uid in self.reserved or not self._is_ours(pod):
            return None
        return None if pod.gated and kubernetes_minor(self._cluster) < GATED_NOMINEES else pod


def _footprint(pod: Pod) -> tuple[object, ...]:
    """All that the node table and the indexes hold of a placed pod."""
    return pod.spec, pod.held, pod.labels, pod.terminating, pod.priority, pod.membership
