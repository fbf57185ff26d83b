"""Whether a pending pod would fit on some node now. In doubt, it would not."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from cluster.lab.audit import resources
from cluster.lab.audit.devices import DeviceRoom
from cluster.lab.audit.domains import Matcher
from cluster.lab.audit.history import History
from cluster.lab.audit.objects import Pod, Volume
from cluster.lab.audit.on_node import port_clash
from cluster.lab.audit.profiles import DEFAULT, Profile
from cluster.lab.audit.rules import AffinityTerm, Node, PodSelector, Spread, Topology

_Test = Callable[[Node], bool]


class Cluster:
    """The present state of a history."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.nodes = list(history.nodes.current.values())
        live = [pod for pod in history.pods.current.values() if not pod.finished]
        self._placed = [pod for pod in live if pod.node in history.nodes.current]
        self.pods_on: dict[str, list[Pod]] = defaultdict(list)
        self._anti_affinity: dict[AffinityTerm, set[str | None]] = defaultdict(set)
        for pod in self._placed:
            self.pods_on[pod.node].append(pod)
            for term in pod.rules.anti_affinity:
                self._anti_affinity[term].add(term.topology.domain(history.nodes.current[pod.node]))
        self.used = [
            resources.total(pod.requests for pod in self.pods_on[node.name]) for node in self.nodes
        ]
        self._nominees = [pod for pod in live if pod.nominated and not pod.node]
        # A pod holds its room while its volumes are provisioned, and only its claims show where.
        self._provisioning = {
            history.claims.current[name].selected_node
            for pod in live
            for name in pod.claims
            if not pod.node and name in history.claims.current
        }
        self._claims_in_use = {claim for pod in live if pod.node for claim in pod.claims}
        self.devices = DeviceRoom(history)
        self._matcher = Matcher(history, self._placed)
        self._free = cache(self._free_amounts)
        self._count = cache(self._count_by_domain)
        self._answers: dict[object, str | None] = {}

    def can_judge(self, pod: Pod) -> bool:
        """Not a pod whose volumes are yet to be chosen, or follow rules unknown to the audit."""
        return not (pod.inline_disks or pod.needs_node_features) and all(
            volume and not volume.legacy for volume in map(self._volume, pod.claims)
        )

    def node_for(self, pod: Pod, profile: Profile = DEFAULT) -> str | None:
        key = (
            profile,
            pod.namespace,
            frozenset(pod.labels.items()),
            frozenset(pod.requests.items()),
            pod.rules,
            pod.ports,
            pod.claims,
            pod.device_claims,
            pod.priority,
            pod.nominated and pod.key,
        )
        if key not in self._answers:
            self._answers[key] = self._search(pod, profile)
        return self._answers[key]

    def _search(self, pod: Pod, profile: Profile) -> str | None:
        roomy = np.ones(len(self.nodes), np.bool_)
        for name, amount in pod.requests.items():
            roomy &= self._free(name) >= amount
        if not roomy.any():
            return None
        tests: list[_Test] = [
            profile.admits,
            *self._node_tests(pod),
            self.devices.test_for(pod),
            *self._volume_tests(pod),
            *self._topology_tests(pod),
        ]
        candidates = (self.nodes[number] for number in np.flatnonzero(roomy))
        return next((node.name for node in candidates if all(test(node) for test in tests)), None)

    def _free_amounts(self, name: str) -> NDArray[np.object_]:
        pairs = zip(self.nodes, self.used, strict=True)
        # Python's integers, since a quantity can pass 2⁶³.
        return np.array(
            [node.allocatable.get(name, 0) - used[name] for node, used in pairs], object
        )

    def _node_tests(self, pod: Pod) -> Iterator[_Test]:
        rules = pod.rules.node
        promised = {
            other.nominated
            for other in self._nominees
            if other.priority >= pod.priority and other.key != pod.key
        }
        yield lambda node: node.name not in promised and node.name not in self._provisioning
        yield lambda node: not self.devices.may_be_held(node)
        yield lambda node: not rules.objection(node) and rules.tolerates(node.conditions)
        yield lambda node: not port_clash(pod, self.pods_on[node.name])

    def _volume(self, claim_name: str) -> Volume | None:
        claim = self._history.claims.current.get(claim_name)
        return self._history.volumes.current.get(claim.volume) if claim else None

    def _volume_tests(self, pod: Pod) -> Iterator[_Test]:
        history = self._history
        volumes = [volume for volume in map(self._volume, pod.claims) if volume]
        if not volumes:
            return

        def usable(name: str) -> bool:
            claim = history.claims.current[name]
            return not (claim.terminating or (claim.exclusive and name in self._claims_in_use))

        def within_limits(node: Node) -> bool:
            limits = history.volume_limits.current.get(node.name, {})
            if history.minor >= 36 and any(v.driver and v.driver not in limits for v in volumes):
                return False  # the driver may insist on being installed
            claims = {claim for other in self.pods_on[node.name] for claim in other.claims}
            known = {*volumes, *map(self._volume, claims)} | {
                history.volumes.current.get(attachment.volume)
                for attachment in history.attachments.current.values()
                if attachment.node == node.name
            }
            drivers = Counter(volume.driver for volume in known if volume)
            unbound = sum(self._volume(claim) is None for claim in claims)
            return all(
                drivers[volume.driver] + unbound <= limits[volume.driver]
                for volume in volumes
                if volume.driver in limits
            )

        yield lambda node: all(map(usable, pod.claims))
        yield lambda node: all(v.reach is None or v.reach.admits("", node.labels) for v in volumes)
        yield within_limits

    def _topology_tests(self, pod: Pod) -> Iterator[_Test]:
        for term, domains in self._anti_affinity.items():
            if self._matcher.picks(term.pods, pod, surely=False):
                yield _outside(term.topology, domains)
        for term in pod.rules.anti_affinity:
            taken = self._count((term.pods,), term.topology, surely=False)
            yield _outside(term.topology, set(taken))
        yield from self._affinity_tests(pod)
        yield from map(self._spread_test, pod.rules.spread)

    def _affinity_tests(self, pod: Pod) -> Iterator[_Test]:
        terms = pod.rules.affinity
        selectors = tuple(term.pods for term in terms)
        first_of_group = all(
            self._matcher.picks(term.pods, pod, surely=True)
            and not self._count(selectors, term.topology, surely=False)
            for term in terms
        )
        for term in terms:
            domains = (
                map(term.topology.domain, self.nodes)
                if first_of_group
                else self._count(selectors, term.topology, surely=True)
            )
            yield _inside(term.topology, set(domains))

    def _spread_test(self, spread: Spread) -> _Test:
        counts = self._count((spread.pods,), spread.topology, surely=True, terminating=False)
        domains = set(map(spread.topology.domain, self.nodes)) - {None}
        fewest = min(counts[each] for each in domains) if len(domains) >= spread.min_domains else 0
        most = fewest + spread.max_skew - spread.itself
        return _inside(spread.topology, {each for each in domains if counts[each] <= most})

    def _count_by_domain(
        self,
        selectors: tuple[PodSelector, ...],
        topology: Topology,
        surely: bool,
        terminating: bool = True,
    ) -> Counter[str | None]:
        pods = (self._placed[index] for index in self._matcher.select(selectors, surely))
        counts = Counter(
            topology.domain(self._history.nodes.current[pod.node])
            for pod in pods
            if terminating or not pod.terminating
        )
        del counts[None]
        return counts


def _inside(topology: Topology, domains: set[str | None]) -> _Test:
    return lambda node: (domain := topology.domain(node)) is not None and domain in domains


def _outside(topology: Topology, domains: set[str | None]) -> _Test:
    inside = _inside(topology, domains)
    return lambda node: not inside(node)
