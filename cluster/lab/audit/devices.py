"""Devices: none is ever given out twice, and a bound pod has those of its claims.

A driver may change its slices under an allocation, which is not the scheduler's doing. So a device
is judged by the most generous description of it that was recorded.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from decimal import Decimal

from cluster.lab.audit import on_node
from cluster.lab.audit.device_objects import Device, DeviceClaim, DeviceId, Grant, Slice
from cluster.lab.audit.history import History, Version
from cluster.lab.audit.objects import Pod
from cluster.lab.audit.result import Check, Violation
from cluster.lab.audit.rules import Node
from cluster.lab.audit.stays import Decision

_Pool = tuple[str, str]
_Holders = dict[DeviceId, list[tuple[str, Grant]]]  # with the key of each grant's claim
_MAX_PER_CLAIM = 32


def _occupied(claim: DeviceClaim) -> list[Grant]:
    return [grant for grant in claim.grants or () if not grant.admin]


class DeviceChecks:
    def __init__(self, history: History) -> None:
        self.allocations = 0
        """How many `check_allocations` has looked at."""
        self._history = history
        self._described: defaultdict[DeviceId, list[Device]] = defaultdict(list)
        self._counters: defaultdict[_Pool, dict[str, Decimal]] = defaultdict(dict)
        for version in history.slices.all_versions():
            for device in version.value.devices:
                self._described[device.id].append(device)
            limits = self._counters[version.value.pool]
            for name, amount in version.value.counters.items():
                limits[name] = max(amount, limits.get(name, amount))

    def check_allocations(self) -> Iterator[Violation]:
        """Goes through the claims' history, and blames each allocation that came too many."""
        timeline: list[tuple[str, Version[DeviceClaim], bool]] = []
        for key, versions in self._history.device_claims.versions.items():
            before = None
            for version in versions:
                allocation = version.value.uid, version.value.grants
                if version.value.grants:
                    timeline.append((key, version, allocation != before))
                before = allocation
        timeline.sort(key=lambda entry: entry[1].start)

        pools: defaultdict[_Pool, _Holders] = defaultdict(dict)
        ending: list[tuple[int, int]] = []  # a heap of ends, each with its place in the timeline
        for number, (key, version, is_new) in enumerate(timeline):
            while ending and ending[0][0] <= version.start:
                ended_key, ended, _ = timeline[heapq.heappop(ending)[1]]
                for grant in _occupied(ended.value):
                    pools[grant.device[:2]][grant.device].remove((ended_key, grant))
            heapq.heappush(ending, (version.end, number))
            grants = _occupied(version.value)
            for grant in grants:
                pools[grant.device[:2]].setdefault(grant.device, []).append((key, grant))
            if not is_new:
                continue
            self.allocations += 1
            problems = (self._problem(grant.device, pools[grant.device[:2]]) for grant in grants)
            if problem := next(filter(None, problems), None):
                message = f"allocated by resourceVersion {version.start}: {problem}"
                yield Violation(Check.DEVICES, key, message, version.at)

    def _problem(self, device: DeviceId, pool: _Holders) -> str | None:
        return self._given_twice(device, pool[device]) or self._overdrawn(device, pool)

    def _given_twice(self, device: DeviceId, holders: list[tuple[str, Grant]]) -> str | None:
        described, names = self._described[device], ", ".join(key for key, _ in holders)
        shares = [grant.share for _, grant in holders if grant.share is not None]
        shareable = not described or any(each.shareable for each in described)
        if len(holders) > 1 and (len(shares) < len(holders) or not shareable):
            return f"device {device} is held by {names}"
        for name in {name for share in shares for name in share}:
            used = sum(share.get(name, 0) for share in shares)
            limits = [each.capacity[name] for each in described if name in each.capacity]
            if limits and used > max(limits):
                return f"{names} consume {name} {used} of {max(limits)} on device {device}"
        return None

    def _overdrawn(self, device: DeviceId, pool: _Holders) -> str | None:
        """A partition draws on its counters once, however many share it."""

        def draw(device: DeviceId, name: str) -> Decimal:
            amounts = (each.draws.get(name, Decimal()) for each in self._described[device])
            return min(amounts, default=Decimal())

        limits = self._counters[device[:2]]
        for name in {name for each in self._described[device] for name in each.draws}:
            drawn = sum(draw(other, name) for other, holders in pool.items() if holders)
            if name in limits and draw(device, name) and drawn > limits[name]:
                return f"with device {device}, its pool draws {name} {drawn} of {limits[name]}"
        return None

    def applies(self, decision: Decision) -> bool:
        """The pod has claims, and the audit saw what they were when it was bound."""
        claims, bound = self._history.device_claims, decision.stay.start
        recorded = bool(claims.blind) and not claims.is_blind(bound - 1, bound)
        return bool(decision.stay.pod.device_claims) and decision.watched and recorded

    def check_binds(self, decisions: list[Decision]) -> Iterator[Violation]:
        for decision in filter(self.applies, decisions):
            if Check.CLAIMS in decision.profile.unchecked:
                continue
            for key in decision.stay.pod.device_claims:
                if problem := self._unusable(key, decision) or self._taken_away(key, decision):
                    yield on_node.violation(Check.CLAIMS, decision, f"its claim {key} {problem}")

    def _unusable(self, key: str, decision: Decision) -> str | None:
        stay, history = decision.stay, self._history
        claim = history.device_claims.steady(key, stay.start, stay.start)
        if claim is None:  # somebody may have deleted it by force while the bind was on its way
            return None if key in history.device_claims.versions else "did not exist"
        if claim.grants is None:
            return "was not allocated"
        if not _is_reserved(claim, stay.pod):
            return "was not reserved for it"
        # The node's labels may have changed since the claim was allocated.
        nodes = history.nodes.during(stay.node, 0, stay.start)
        if not nodes:
            return None
        if claim.reach and not any(claim.reach.admits(node.name, node.labels) for node in nodes):
            return "was allocated for other nodes"
        for grant in claim.grants:
            described = self._described[grant.device]
            reached = any(each.reaches(n.name, n.labels) for each in described for n in nodes)
            if described and not reached:
                return f"has device {grant.device}, which the node does not reach"
        return None

    def _taken_away(self, key: str, decision: Decision) -> str | None:
        stay = decision.stay
        until = min(stay.end, stay.terminating)
        for version in self._history.device_claims.versions[key]:
            lost = not (_is_reserved(version.value, stay.pod) or version.value.terminating)
            if lost and version.watched and stay.start < version.start < until:
                return f"was taken from it at resourceVersion {version.start}"
        return None


def _is_reserved(claim: DeviceClaim, pod: Pod) -> bool:
    return pod.uid in claim.consumers or claim.for_a_group


class DeviceRoom:
    """The present state. It knows only claims for some devices of a driver, and plain devices."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._claims = claims = history.device_claims.current
        taken = {grant.device for claim in claims.values() for grant in _occupied(claim)}
        self._free = Counter(
            (device.node, device.id.driver)
            for device in _usable_devices(list(history.slices.current.values()))
            if device.plain and device.id not in taken
        )
        self._held = [
            claim
            for uid, pod in history.pods.current.items()
            if not pod.node
            for key in pod.device_claims
            if (claim := claims.get(key)) and uid in claim.consumers
        ]

    def lacks_a_claim(self, pod: Pod) -> bool:
        return any(not c or c.terminating for c in map(self._claims.get, pod.device_claims))

    def may_await_devices(self, pod: Pod) -> bool:
        return any(c and pod.uid in c.consumers for c in map(self._claims.get, pod.device_claims))

    def may_be_held(self, node: Node) -> bool:
        """A pod keeps its room while its devices are prepared, and only its claims show where."""
        return any(not c.reach or c.reach.admits(node.name, node.labels) for c in self._held)

    def wanted(self, pod: Pod) -> Counter[str] | None:
        """How many devices of each driver, or None if the audit cannot tell what would do."""
        history, wanted = self._history, Counter[str]()
        rules = history.logs["DeviceTaintRule"]
        may_be_tainted = rules.current or not (rules.blind or rules.kind in history.unserved)
        for claim in map(self._claims.get, pod.device_claims):
            if may_be_tainted or not claim or claim.terminating or claim.grants or not claim.wants:
                return None
            name, count = claim.wants
            device_class = history.device_classes.current.get(name)
            if not (device_class and device_class.driver) or count > _MAX_PER_CLAIM:
                return None
            wanted[device_class.driver] += count
        return wanted

    def test_for(self, pod: Pod) -> Callable[[Node], bool]:
        wanted = (self.wanted(pod) or Counter()).items()
        return lambda node: all(self._free[node.name, driver] >= count for driver, count in wanted)


def _usable_devices(slices: list[Slice]) -> Iterator[Device]:
    """Those of pools that are complete, of one generation, and have no counters to be wrong."""
    pools = defaultdict(list)
    for each in slices:
        pools[each.pool].append(each)
    for pool in pools.values():
        devices = [device for each in pool for device in each.devices]
        shapes = {(each.generation, each.slices_in_pool) for each in pool}
        unique = len({device.id for device in devices}) == len(devices)
        counted = any(each.counters for each in pool) or any(device.draws for device in devices)
        if unique and not counted and shapes == {(pool[0].generation, len(pool))}:
            yield from devices
