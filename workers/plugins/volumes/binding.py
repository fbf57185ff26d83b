"""VolumeBinding: bound claims must be reachable, and waiting ones matched or provisioned."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import numpy as np
from msgspec import Meta

from workers.model import (
    NodeSelector,
    PersistentVolume,
    PersistentVolumeClaim,
    Pod,
    Record,
    kinds_named,
    kubernetes_minor,
)
from workers.model.version import STORAGE_CAPACITY_SCORING
from workers.plugins import (
    Args,
    Cluster,
    ClusterScore,
    Failure,
    FilterState,
    Ints,
    Plugin,
    PreBind,
    Progress,
    Rejected,
    Reserve,
    ScoreState,
    Waiting,
    Write,
)
from workers.plugins.toolkit import READY, match_any, overrun, rows_matching
from workers.plugins.utilization import UtilizationPoint, check_shape
from workers.plugins.volumes.capacity import CapacityScores, Matches, tracks_capacity
from workers.plugins.volumes.rule import (
    VOLUME_KINDS,
    ClaimUse,
    FixedState,
    VolumeRule,
    Volumes,
    volumes_of,
)
from workers.plugins.volumes.storage import BindVolume, SelectNode, Storage, VolumeWrite

_OUT_OF_REACH, _NO_VOLUME, _NO_SPACE, _VOLUME_GONE = 1, 2, 4, 8
_REASONS = {
    _OUT_OF_REACH: "node(s) didn't match PersistentVolume's node affinity",
    _NO_VOLUME: "node(s) didn't find available persistent volumes to bind",
    _NO_SPACE: "node(s) did not have enough free storage",
    _VOLUME_GONE: "node(s) unavailable due to one or more pvc(s) bound to non-existent pv(s)",
}
_NO_PROVISIONER = ("", "kubernetes.io/no-provisioner")
_MOST_FREE_FIRST = (
    UtilizationPoint(utilization=0, score=10),
    UtilizationPoint(utilization=100, score=0),
)

Claim = PersistentVolumeClaim
Reach = NodeSelector | None


class VolumeBindingArgs(Args, frozen=True):
    bind_timeout_seconds: Annotated[int, Meta(ge=0)] = 600
    shape: tuple[UtilizationPoint, ...] = ()

    def __post_init__(self) -> None:
        if self.shape:
            check_shape(self.shape)


class Bindings(FixedState):
    def __init__(self, volumes: Volumes, cluster: Cluster) -> None:
        self._cluster, self._storage = cluster, cluster.index(Storage)
        self._size = len(cluster.table.infos)
        claims = [_usable(use, cluster) for use in volumes.claims]
        waiting = [claim for claim in claims if not claim.bound]
        for claim in waiting:
            storage_class = self._storage.classes.get(claim.storage_class)
            if claim.volume_name or not (storage_class and storage_class.waits_for_consumer):
                raise Rejected("pod has unbound immediate PersistentVolumeClaims")
        self._pinned = [claim for claim in waiting if claim.selected_node]
        self._open = sorted((c for c in waiting if not c.selected_node), key=lambda c: c.request)
        self._offers = [_offers(claim, cluster) for claim in self._open]
        self._reaches: dict[int, list[Reach]] = {}
        """For each row, the node affinities of offered volumes that it meets."""
        for reach in {reach for offers in self._offers for reach in offers if reach}:
            for row in _reached(reach, cluster):
                self._reaches.setdefault(row, []).append(reach)

        codes = self._bound_codes([claim for claim in claims if claim.bound])
        if waiting:
            codes |= self._waiting_codes()
        found = np.bincount(codes).nonzero()[0].tolist()
        super().__init__([(code, codes != code) for code in found if code])

    def _bound_codes(self, claims: list[Claim]) -> Ints:
        codes = np.zeros(self._size, np.int64)
        for claim in reversed(claims):  # the first claim that fails names the reason
            volume = self._storage.volume(claim.volume_name)
            if volume is None:
                codes[:] = _VOLUME_GONE
            elif volume.node_affinity:
                outside = np.ones(self._size, np.bool_)
                outside[_reached(volume.node_affinity, self._cluster)] = False
                codes[outside] = _OUT_OF_REACH
        return codes

    def _waiting_codes(self) -> Ints:
        rows_by_unmatched: dict[tuple[bool, ...], list[int]] = {}
        known: dict[tuple[Reach, ...], tuple[bool, ...]] = {}
        for row, reaches in self._reaches.items():
            if (unmatched := known.get(tuple(reaches))) is None:
                unmatched = known[tuple(reaches)] = tuple(v is None for v in self._match(reaches))
            rows_by_unmatched.setdefault(unmatched, []).append(row)

        codes = self._provisioning_codes([volume is None for volume in self._match([])])
        for unmatched, rows in rows_by_unmatched.items():
            codes[rows] = self._provisioning_codes(unmatched)[rows]
        for claim in self._pinned:
            row = self._cluster.table.row_of.get(claim.selected_node, -1)
            codes[np.arange(self._size) != row] = _NO_VOLUME
        return codes

    def _match(self, reaches: Sequence[Reach]) -> list[PersistentVolume | None]:
        """Smallest claim first, each takes the smallest volume that is left."""
        overrun.check()
        taken: set[str] = set()
        chosen = []
        for offers in self._offers:
            firsts = (
                next((volume for volume in offers.get(reach, ()) if volume.name not in taken), None)
                for reach in (None, *reaches)
            )
            volume = min(filter(None, firsts), key=_by_size, default=None)
            if volume:
                taken.add(volume.name)
            chosen.append(volume)
        return chosen

    def _provisioning_codes(self, unmatched: Sequence[bool]) -> Ints:
        cluster = self._cluster
        claims = self._pinned + [c for c, left in zip(self._open, unmatched, strict=True) if left]
        codes = np.zeros(self._size, np.int64)
        for claim in reversed(claims):
            storage_class = self._storage.classes[claim.storage_class]
            if tracks_capacity(claim, cluster):
                cramped = np.ones(self._size, np.bool_)
                for capacity in self._storage.capacities(claim.storage_class):
                    if (capacity.largest_volume or 0) >= claim.request:
                        cramped[rows_matching(cluster.table, capacity.topology)] = False
                codes[cramped] = _NO_SPACE
            if storage_class.provisioner in _NO_PROVISIONER:
                codes[:] = _NO_VOLUME
            elif storage_class.allowed_topologies:
                codes[~match_any(cluster.table, storage_class.allowed_topologies)] = _NO_VOLUME
        return codes

    def matches(self, reaches: Sequence[Reach] = ()) -> Matches:
        pinned = [(claim, None) for claim in self._pinned]
        return [*pinned, *zip(self._open, self._match(reaches), strict=True)]

    def matches_by_row(self) -> list[tuple[Matches, list[int]]]:
        """For the rows that reach a volume which others do not."""
        rows_by_reaches: dict[tuple[Reach, ...], list[int]] = {}
        for row, reaches in self._reaches.items():
            rows_by_reaches.setdefault(tuple(reaches), []).append(row)
        return [(self.matches(reaches), rows) for reaches, rows in rows_by_reaches.items()]

    def choices(self, node: str) -> tuple[VolumeWrite, ...]:
        """How the waiting claims get their volumes if the pod goes to this node."""
        row = self._cluster.table.row_of[node]
        return tuple(
            BindVolume(volume, claim) if volume else SelectNode(claim, node)
            for claim, volume in self.matches(self._reaches.get(row, ()))
        )


def _usable(use: ClaimUse, cluster: Cluster) -> Claim:
    claim = use.find(cluster)
    if claim.phase == "Lost":
        raise Rejected(
            f'persistentvolumeclaim "{claim.name}" bound to non-existent'
            f' persistentvolume "{claim.volume_name}"'
        )
    if claim.terminating:
        raise Rejected(f'persistentvolumeclaim "{claim.name}" is being deleted')
    if use.owner and claim.controller_uid != use.owner[1]:
        raise Rejected(f"PVC {claim.key} was not created for pod {use.owner[0]} (pod is not owner)")
    return claim


def _by_size(volume: PersistentVolume) -> tuple[int, str]:
    return volume.capacity, volume.name


def _offers(claim: Claim, cluster: Cluster) -> dict[Reach, list[PersistentVolume]]:
    """The volumes that suit the claim, by node affinity and smallest first."""
    overrun.check()
    offers: dict[Reach, list[PersistentVolume]] = {}
    for volume in sorted(cluster.index(Storage).volumes_for(claim), key=_by_size):
        if (
            volume.terminating
            or volume.capacity < claim.request
            or volume.volume_mode != claim.volume_mode
            or volume.attributes_class != claim.attributes_class
        ):
            continue
        if volume.claim_ref:
            return {volume.node_affinity: [volume]}
        if (
            volume.phase == "Available"
            and claim.access_modes <= volume.access_modes
            and claim.selector.matches(volume.labels)
        ):
            offers.setdefault(volume.node_affinity, []).append(volume)
    return offers


def _reached(affinity: NodeSelector, cluster: Cluster) -> list[int]:
    """A volume's affinity sees a node's labels only, so conditions on its name are ignored."""
    return list({row for t in affinity.terms for row in rows_matching(cluster.table, t.labels)})


class VolumeBinding(VolumeRule):
    def start(self, input: Volumes, cluster: Cluster) -> FilterState:
        return Bindings(input, cluster)

    def reasons(self, input: Volumes, code: int) -> Sequence[str]:
        return [reason for bit, reason in _REASONS.items() if code & bit]

    def resolvable(self, input: Volumes, code: int) -> bool:
        return False


class StorageCapacityScore(ClusterScore[Volumes]):
    woken_by = ()

    def __init__(self, args: VolumeBindingArgs) -> None:
        super().__init__(args)
        self._shape = args.shape or _MOST_FREE_FIRST
        # An older kube-scheduler takes a shape only with the feature's gate on.
        self.first_minor = 0 if args.shape else STORAGE_CAPACITY_SCORING

    def prepare(self, pod: Pod, cluster: Cluster) -> Volumes | None:
        if pod.spec.volumes is None or kubernetes_minor(cluster) < self.first_minor:
            return None
        return volumes_of(pod)

    def start(self, input: Volumes, cluster: Cluster) -> ScoreState:
        usual: Matches = ()
        by_row = []
        claims = (cluster.index(Storage).claim(use.key) for use in input.claims)
        if any(claim and not claim.bound for claim in claims):
            with suppress(Rejected):  # only a profile without the filter gets this far
                bindings = Bindings(input, cluster)
                usual, by_row = bindings.matches(), bindings.matches_by_row()
        return CapacityScores(usual, by_row, self._shape, cluster)


class VolumeBinder(Reserve, PreBind):
    args: VolumeBindingArgs

    def reserve(
        self, pod: Pod, node: str, state: FilterState | None, cluster: Cluster
    ) -> Sequence[Write]:
        if isinstance(state, Bindings) and (choices := state.choices(node)):
            return cluster.index(Storage).assume(pod.uid, choices)
        return ()

    def unreserve(self, pod: Pod, cluster: Cluster) -> Sequence[Record]:
        return cluster.index(Storage).forget(pod.uid) if pod.spec.volumes else ()

    def pre_bind(self, pod: Pod, node: str, cluster: Cluster) -> Progress:
        if not pod.spec.volumes:
            return READY
        storage = cluster.index(Storage)
        choices = storage.choices_for(pod.uid)
        for choice in choices:
            if problem := storage.undone(choice):
                return Failure(f"binding volumes: {problem}")
        unbound = [choice for choice in choices if not storage.is_bound(choice)]
        if not unbound:
            return READY
        more = f", and {len(unbound) - 1} more of its claims" if len(unbound) > 1 else ""
        what = _awaited(unbound[0], storage) + more
        return Waiting(what, self.args.bind_timeout_seconds, span="bind volumes")


def _awaited(choice: VolumeWrite, storage: Storage) -> str:
    claim = f'persistentvolumeclaim "{choice.claim.name}"'
    if isinstance(choice, BindVolume):
        return f'the volume controller to bind {claim} to "{choice.volume.name}"'
    storage_class = storage.classes.get(choice.claim.storage_class)
    provisioner = f'provisioner "{storage_class.provisioner}"' if storage_class else "a provisioner"
    return f"{provisioner} to make a volume for {claim}"


PLUGIN = Plugin(
    "VolumeBinding",
    filter=VolumeBinding,
    score=StorageCapacityScore,
    args=VolumeBindingArgs,
    reserve=VolumeBinder,
    pre_bind=VolumeBinder,
    kinds=VOLUME_KINDS + kinds_named("CSIDriver", "CSIStorageCapacity"),
    indexes=(Storage,),
)
