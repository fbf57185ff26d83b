"""Whether pods fit where they are put, and every way in which a unit could be put."""

from collections import Counter
from itertools import combinations
from types import SimpleNamespace

from tests.reference import nodes, pod_affinity
from tests.reference.objects import dig, labels, selects, selects_node
from tests.world.objects import CARDS
from tests.world.view import total


class Room:
    """The nodes, if the pods in `gone` had left and those in `held` had their nodes.

    A pod that leaves keeps its disk. Its devices come free only for a pod with an account, and only
    if it has one too, or was leaving anyway.
    """

    def __init__(self, view, gone=(), held=()):
        self.view = view
        self.freed = [_claim(view, p) for p in gone if p.claim and (p.leaving or view.account(p))]
        self.freed += view.deserted if gone else []
        self.staying = {pod: pod.node for pod in view.bound if pod not in gone}
        self.held = dict(held)
        self.used = {node: Counter() for node in view.nodes}
        for pod, node in (self.staying | self.held).items():
            if node in self.used:
                self.used[node].update(pod.asks)

    def short(self, placement, node):
        """The resources that the node has too little of."""
        asked = total(pod for pod, where in placement.items() if where == node)
        if not any(map(self.view.account, placement)):
            del asked[CARDS]  # it neither evicts for them nor heeds a hold on them
        room, used = self.view.room[node], self.used[node]
        return {resource for resource in asked if used[resource] + asked[resource] > room[resource]}

    def crowded(self, placement):
        """The first node that has too little of something, or None."""
        return next((node for node in placement.values() if self.short(placement, node)), None)

    def problem(self, placement):
        """Why these pods cannot all start on these nodes, or None."""
        done = {}
        for pod, node in placement.items():
            if problem := unusable(self.view, pod, node) or self._clash(done, pod, node):
                return f"{pod} on {node}: {problem}"
            done[pod] = node
        return None if self._find_company(placement) else "a pod's affinity is not met"

    def placements(self, pods):
        """Every way to place all these pods, but for swaps of two that are alike."""
        usable = [[n for n in self.view.nodes if not unusable(self.view, pod, n)] for pod in pods]

        def extend(done):
            if len(done) == len(pods):
                if self._find_company(done):
                    yield done
                return
            pod = pods[len(done)]
            first = max((node for other, node in done.items() if _alike(pod, other)), default="")
            for node in usable[len(done)]:
                if node >= first and not self._clash(done, pod, node):
                    yield from extend(done | {pod: node})

        return extend({})

    def _clash(self, done, pod, node):
        """What more pods could never mend."""
        view, placement = self.view, done | {pod: node}
        if short := self.short(placement, node) & pod.asks.keys():
            return f"too little {', '.join(sorted(short))}"
        others = self.staying | self.held | done
        here = [other for other, where in (self.held | placement).items() if where == node]
        if pod.claim and _cards_wanted(view, here, node) > self._cards_for(pod, node):
            return "too few devices"
        if pod.disk and sum(_wants_a_disk(view, p) for p in here) > _disks_free(view, node):
            return "too few disks"
        for other, where in others.items():
            if where not in view.nodes:
                continue
            if where == node and (_repels(pod, other) or _repels(other, pod)):
                return f"anti-affinity with {other}"
            same_set = pod.topology and (other.pod_set, other.topology) == (
                pod.pod_set,
                pod.topology,
            )
            if same_set and not other.leaving and not _together(view, pod.topology, node, where):
                return f"another {pod.topology} than {other}"
        return None

    def _cards_for(self, pod, node):
        freed = self.freed if self.view.account(pod) else ()
        return _cards_free(self.view, node) + sum(_size(c) for c in freed if _pool(c) == node)

    def _find_company(self, placement):
        """Whether there is an order in which each pod's affinity is met as it starts."""
        return all(
            self._in_some_order(placement, present)
            for present in (self.staying, self.staying | self.held)
        )

    def _in_some_order(self, placement, present):
        wanting = {pod for pod in placement if pod_affinity.required(pod.obj, "podAffinity")}
        if not wanting:
            return True
        hosts = self.view.nodes
        present = present | {pod: node for pod, node in placement.items() if pod not in wanting}
        placed = [(pod.obj, hosts[node]) for pod, node in present.items() if node in hosts]
        # No role here waits for one that waits for another, so any order of the rest will do.
        for pod in (pod for pod in placement if pod in wanting):
            host = hosts[placement[pod]]
            if not pod_affinity.finds_company(_attempt(pod), host, placed):
                return False
            placed.append((pod.obj, host))
        return True


def choices(unit):
    """Each set of the unit's pods that would be enough, but for swaps of two that are alike."""
    found = []
    for pods in map(list, combinations(unit.pods, unit.need)):
        enough = not unit.gang or not unit.gang.need(unit.gang.bound + pods)
        if enough and not any(all(map(_alike, pods, other)) for other in found):
            found.append(pods)
    return found


def unusable(view, pod, node_name):
    """Why the node would not do even if it were empty."""
    if (node := view.nodes.get(node_name)) is None:
        return "no such node"
    if nodes.taint_filter(_attempt(pod), node, []) or not nodes.pod_selects_node(pod.obj, node):
        return "a taint or a selector"
    if pod.topology and pod.topology not in labels(node):
        return f"no label {pod.topology}"
    if pod.disk and (volume := _volume(view, pod)) and not _reaches(volume, node):
        return "its disk is elsewhere"
    if pod.claim and _allocated_on(view, pod) not in (None, node_name):
        return "its devices are elsewhere"
    return None


def _attempt(pod):
    return SimpleNamespace(pod=pod.obj, quirks=())


def _alike(pod, other):
    return pod.labels == other.labels and not (pod.claim or pod.disk)


def _together(view, label, node, other):
    return labels(view.nodes[node]).get(label) == labels(view.nodes[other]).get(label)


def _repels(pod, other):
    terms = dig(pod.obj["spec"], "affinity.podAntiAffinity", {}).values()
    return any(selects(t["labelSelector"], other.labels) for listed in terms for t in listed)


# Disks


def _volume(view, pod):
    claim = view.api.get("PersistentVolumeClaim", pod.disk["claimName"], pod.namespace)
    return view.api.get("PersistentVolume", claim["spec"].get("volumeName"))


def _reaches(volume, node):
    return selects_node(dig(volume, "spec.nodeAffinity.required"), node)


def _wants_a_disk(view, pod):
    return bool(pod.disk) and not _volume(view, pod)


def _disks_free(view, node):
    free = [v for v in view.api.all("PersistentVolume") if not dig(v, "spec.claimRef")]
    return sum(_reaches(volume, view.nodes[node]) for volume in free)


# Devices


def _claim(view, pod):
    return view.api.get("ResourceClaim", pod.claim, pod.namespace)


def _pool(claim):
    return next((r["pool"] for r in dig(claim, "status.allocation.devices.results", [])), None)


def _size(claim):
    return claim["spec"]["devices"]["requests"][0]["exactly"]["count"]


def _allocated_on(view, pod):
    """An allocation on a node that is lost binds nobody: the scheduler must take it back."""
    pool = _pool(_claim(view, pod))
    return pool if view.is_alive(pool) else None


def _cards_wanted(view, pods, node):
    claims = [_claim(view, pod) for pod in pods if pod.claim]
    return sum(_size(claim) for claim in claims if _pool(claim) != node)


def _cards_free(view, node):
    offered = dig(view.api.get("ResourceSlice", node) or {}, "spec.devices", [])
    allocated = sum(_size(claim) for claim in view.api.all("ResourceClaim") if _pool(claim) == node)
    just_bound = _cards_wanted(view, [pod for pod in view.bound if pod.node == node], node)
    return len(offered) - allocated - just_bound
