"""Keeps the members that name one topology within one of its domains, such as a rack."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workers.framework.groups import GroupTrial
from workers.model import Node, Pod
from workers.model.gangs import Topology
from workers.plugins.coscheduling.gang import Gang
from workers.plugins.resource_usage import free_in
from workers.state.cluster import Cluster
from workers.state.table import Domains, Ints, Mask

Fill = Callable[[Sequence[Pod], Mask | None], int]
"""Places as many of the pods as it can on those nodes, and says how many."""
_MAX_DOMAINS_TRIED = 32


class PodSet(NamedTuple):
    """The members that share a domain. With no label, they may go anywhere."""

    label: str
    required: bool
    pods: list[Pod]
    anchors: list[int]
    """The rows of those that are placed already."""


def pod_sets(gang: Gang, pods: Sequence[Pod]) -> list[PodSet]:
    def wish(pod: Pod) -> tuple[str, bool]:
        if gang.group.spec.topology or pod.membership is None:
            return gang.group.spec.topology, True
        return pod.membership.topology, pod.membership.topology_required

    sets: dict[tuple[str, bool], PodSet] = {}
    for pod in pods:
        label, required = wish(pod)
        sets.setdefault((label, required), PodSet(label, required, [], [])).pods.append(pod)
    for placement in gang.members.placed.values():
        if pod_set := sets.get(wish(placement.pod)):
            pod_set.anchors.append(placement.row)
    # The choosy ones go first, while there is most to choose from.
    return sorted(sets.values(), key=lambda each: (not each.label, not each.required))


def place_set(pod_set: PodSet, trial: GroupTrial, fill: Fill, *, evicting: bool) -> int:
    if not pod_set.label:
        return fill(pod_set.pods, None)
    levels = _levels(pod_set.label, trial.cluster)
    if pod_set.required:
        return _in_best_domain(pod_set, levels[0], trial, fill, evicting=evicting)
    if evicting:  # a preference is not worth an eviction
        return fill(pod_set.pods, None)
    for domains in levels:
        mark = trial.mark()
        if _in_best_domain(pod_set, domains, trial, fill, evicting=False) == len(pod_set.pods):
            return len(pod_set.pods)
        trial.roll_back(mark)
    return _in_few_domains(pod_set, levels[0], trial, fill)


def _levels(label: str, cluster: Cluster) -> list[Domains]:
    """That level, then each wider one. A rack's name need be unique only within its block."""
    topologies = (each for _, each in sorted(cluster.records(Topology.kind).items()))
    listing = (t.levels for t in topologies if isinstance(t, Topology) and label in t.levels)
    labels = next(listing, (label,))
    return [_domains(labels[: i + 1], cluster) for i in range(labels.index(label), -1, -1)]


def _domains(labels: tuple[str, ...], cluster: Cluster) -> Domains:
    def read(node: Node) -> tuple[str | None, ...] | None:
        values = tuple(map(node.labels.get, labels))
        return None if None in values else values

    if len(labels) == 1:
        return cluster.table.label(labels[0])
    return cluster.table.domains(("topology", labels), read)


def _in_best_domain(
    pod_set: PodSet, domains: Domains, trial: GroupTrial, fill: Fill, *, evicting: bool
) -> int:
    """The domain that takes most of the pods, and of those the one with least room to spare."""
    wanted, mark = len(pod_set.pods), trial.mark()
    best, most = None, 0
    for tried, (code, room) in enumerate(_candidates(pod_set, domains, trial, evicting=evicting)):
        hopeless = not evicting and _alike(pod_set.pods) and room <= most
        if hopeless or tried >= _MAX_DOMAINS_TRIED or (tried and trial.running_out_of_time):
            break
        within = domains.codes == code
        if (count := fill(pod_set.pods, within)) == wanted:
            return count
        trial.roll_back(mark)
        if count > most:
            best, most = within, count
    if best is None:  # one more refusal gives the message
        return fill(pod_set.pods, np.zeros(len(domains.codes), np.bool_))
    return fill(pod_set.pods, best)


def _in_few_domains(pod_set: PodSet, domains: Domains, trial: GroupTrial, fill: Fill) -> int:
    left = pod_set.pods
    while left and not trial.running_out_of_time:
        rest = PodSet(pod_set.label, False, left, [])
        if not _in_best_domain(rest, domains, trial, fill, evicting=False):
            break
        left = [pod for pod in left if pod.uid not in trial.placed]
    return len(pod_set.pods) - len(left) + fill(left, None)


def _candidates(
    pod_set: PodSet, domains: Domains, trial: GroupTrial, *, evicting: bool
) -> Iterator[tuple[int, int]]:
    """Codes of domains, likeliest first, each with the number of pods that it has room for."""
    pod, wanted = pod_set.pods[0], len(pod_set.pods)
    room = _room(pod, trial, domains)
    order = np.lexsort((room, -np.minimum(room, wanted)))
    if pod_set.anchors and (fixed := np.bincount(domains.codes.take(pod_set.anchors))[1:]).any():
        order = np.array([fixed.argmax() + 1])
    usable = room > 0
    if evicting:
        usable[domains.codes.take(trial.resolvable(pod))] = True
    for code in order[usable.take(order)].tolist():
        if code:  # 0 is for the nodes without the label
            yield code, room.item(code)


def _room(pod: Pod, trial: GroupTrial, domains: Domains) -> Ints:
    """For each domain, how many such pods its free resources would take."""
    table, rows = trial.cluster.table, trial.feasible(pod)
    copies = free_in(table, rows, "pods")
    for resource, amount in pod.spec.requests.resources:
        fitting = free_in(table, rows, resource) // amount
        # If a feasible node lacks the resource, its devices serve it, or the profile ignores it.
        copies = np.where(fitting > 0, np.minimum(copies, fitting), copies)
    counts = np.bincount(domains.codes.take(rows), np.maximum(copies, 1), domains.size)
    return counts.astype(np.int64)


def _alike(pods: Sequence[Pod]) -> bool:
    """Then `_room` is the most that a domain can take. They come largest first."""
    return pods[0].spec.requests == pods[-1].spec.requests
