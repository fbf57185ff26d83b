"""Sorts a gang's members into the sets that each want one topology domain, such as a rack."""

from collections.abc import Hashable, Sequence

from workers.model.gangs import Topology
from workers.plugins import Cluster, Pod, PodSet
from workers.plugins.coscheduling.gang import Gang

_Wish = tuple[str, bool, Hashable]
"""A node label, whether it is required, and what tells sets with the same wish apart."""


def pod_sets(gang: Gang, pods: Sequence[Pod], cluster: Cluster) -> list[PodSet]:
    uids: dict[_Wish, set[str]] = {}
    for pod in pods:
        if (wish := _wish(gang, pod))[0]:
            uids.setdefault(wish, set()).add(pod.uid)
    anchors: dict[_Wish, list[int]] = {wish: [] for wish in uids}
    for uid, pod in gang.members.placed.items() if uids else ():
        anchors.get(_wish(gang, pod), []).append(cluster.pods.by_uid[uid].row)
    return [PodSet(uids[wish], _levels(wish[0], cluster), wish[1], anchors[wish]) for wish in uids]


def _wish(gang: Gang, pod: Pod) -> _Wish:
    membership = pod.membership
    if gang.group.spec.topology or membership is None:
        return gang.group.spec.topology, True, None
    fellows = membership.tied_to or (membership.task, pod.controller and pod.controller.uid)
    return membership.topology, membership.topology_required, fellows


def _levels(label: str, cluster: Cluster) -> list[tuple[str, ...]]:
    """That level, then each wider one. A rack's name need be unique only within its block."""
    topologies = (each for _, each in sorted(cluster.records(Topology.kind).items()))
    listing = (t.levels for t in topologies if isinstance(t, Topology) and label in t.levels)
    labels = next(listing, (label,))
    return [labels[: i + 1] for i in range(labels.index(label), -1, -1)]
