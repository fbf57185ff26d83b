"""Which claims hold which devices.

A claim holds a device in three ways: its status lists it, this leader has chosen it for a pod that
holds room, or a write that would allocate it is in the commit log. The last outlives the pod.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple, Self, cast

from cachetools import FIFOCache, LRUCache

from workers.model import Pod, Record
from workers.model.claims import Allocation, DeviceUse, OpenClaimIntent, Request, ResourceClaim
from workers.model.devices import (
    Amounts,
    DeviceClass,
    DeviceId,
    DeviceTaintRule,
    Json,
    ResourceSlice,
)
from workers.plugins import Cluster, Index
from workers.plugins.devices.catalog import Selectors
from workers.plugins.devices.pools import CounterId, Pool, PoolId, Pools
from workers.plugins.toolkit import Journal, SetsByKey

_SEARCHES_BYTES = 16 * 2**20
_REMEMBERED_SEARCHES = 256


def _size_of(searches: Any) -> int:
    """The least size bounds their number. The cache would refuse one that is larger than itself."""
    size: int = searches.size
    return min(max(size, _SEARCHES_BYTES // _REMEMBERED_SEARCHES), _SEARCHES_BYTES)


class Assumed(NamedTuple):
    """An allocation that the claim's status does not show yet."""

    claim: ResourceClaim
    allocation: Allocation
    written: Json
    to_create: Json | None = None
    """The claim, if it does not exist yet. Its key then stands in for its UID."""


class DeviceOwner(NamedTuple):
    claim: str
    """Its key."""
    shares: tuple[Amounts | None, ...]


class Devices(Index):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.holders: dict[DeviceId, dict[str, DeviceOwner]] = {}
        """By device, then by the claim's UID."""
        self.assumed: dict[str, Assumed] = {}
        """By the claim's UID, as are the next two."""
        self.users: dict[str, dict[str, Pod]] = {}
        """The unbound pods that hold room and count on the claim, by UID."""
        self.given_up: dict[str, set[str]] = {}
        """The UIDs of pods that lost their room, whose reservations are to be removed."""
        self.due: dict[str, None] = {}
        """The keys of claims that may need a write."""
        self.changes = Journal()
        """The rows of nodes whose own devices have changed, or changed hands."""
        self.epoch = 0
        """Moves with a change that can matter to any node."""
        self.searches: FIFOCache[Hashable, Any] = FIFOCache(_SEARCHES_BYTES, _size_of)
        """By problem. They are kept long after their claims have gone."""
        self.plan: tuple[int, dict[Hashable, Any]] = (0, {})
        """The same for one `cluster.planning`."""
        self.most_on_a_node: LRUCache[Hashable, int] = LRUCache(_REMEMBERED_SEARCHES)
        """Of a class's devices, by its name and the version of the classes and slices."""
        self.deserted: dict[str, float] = {}
        """By UID, since when a claim has been known to outlast its pods."""
        self._pools = Pools()
        self._claims_of: dict[str, tuple[ResourceClaim, ...]] = {}
        self._extended: SetsByKey[str, str] = SetsByKey()
        self._uses: dict[str, tuple[DeviceUse, ...]] = {}
        self._drawn: dict[PoolId, Counter[CounterId]] = {}

    def carry_over(self, old: Self, reserved: Collection[str]) -> None:
        self._claims_of = {uid: its for uid, its in old._claims_of.items() if uid in reserved}
        for claim_uid, pods in old.users.items():
            if users := {uid: pod for uid, pod in pods.items() if uid in reserved}:
                self.users[claim_uid] = users
        self.assumed = {uid: each for uid, each in old.assumed.items() if uid in self.users}
        for uid, assumed in self.assumed.items():
            self._recount(assumed.claim.key, uid)
        self.given_up, self.due, self.epoch = old.given_up, old.due, old.epoch + 1

    def claim(self, key: str) -> ResourceClaim | None:
        return cast("ResourceClaim | None", self.cluster.get(ResourceClaim.kind, key))

    def device_class(self, name: str) -> DeviceClass | None:
        return cast("DeviceClass | None", self.cluster.get(DeviceClass.kind, name))

    def selectors_of(self, request: Request) -> Selectors:
        """Its class must exist."""
        device_class = self.device_class(request.device_class)
        assert device_class
        return device_class.selectors + request.selectors

    def extended_claims(self, pod_uid: str) -> dict[str, ResourceClaim]:
        """By key, the claims that a scheduler has made for the pod's extended resources."""
        claims = map(self.claim, sorted(self._extended.get(pod_uid, ())))
        return {claim.key: claim for claim in claims if claim}

    def is_unmade(self, key: str) -> bool:
        return key in self.assumed and self.assumed[key].to_create is not None

    def allocation_of(self, claim: ResourceClaim) -> Allocation | None:
        assumed = self.assumed.get(claim.uid)
        return assumed.allocation if assumed else claim.allocation

    def uses_of(self, claim_uid: str) -> tuple[DeviceUse, ...]:
        return self._uses.get(claim_uid, ())

    def shares_of(self, device: DeviceId) -> list[Amounts | None]:
        """One for each allocation of it. None stands for the whole device."""
        holders = self.holders.get(device, {}).values()
        return [share for holder in holders for share in holder.shares]

    def is_taken_whole(self, device: DeviceId) -> bool:
        return device in self.holders and None in self.shares_of(device)

    def rival_of(self, claim: ResourceClaim) -> str:
        """The key of a claim that has turned out to hold a device which this one takes whole."""
        for use in self.uses_of(claim.uid):
            for uid, holder in self.holders[use.device].items():
                if uid != claim.uid and (use.share is None or None in holder.shares):
                    return holder.claim
        return ""

    def has_open_intent(self, claim: ResourceClaim) -> bool:
        intent = self.cluster.get(OpenClaimIntent.kind, claim.uid)
        return intent is not None and intent.resource_version == claim.resource_version

    def pools(self) -> Pools:
        """Call this before reading `changes` or `epoch`."""
        if self._pools.outdated:  # a set that was once large is slow to list even when empty
            for id in list(self._pools.outdated):
                for pool in self._pools.rebuild(id):
                    self._touch(pool)
        return self._pools

    def drawn_from(self, pool: Pool) -> Counter[CounterId]:
        """What the devices that are held take from the pool's counters."""
        if (drawn := self._drawn.get(pool.id)) is None:
            drawn = Counter()
            for device, draws in pool.draws.items():
                if device in self.holders:
                    drawn.update(draws)
            self._drawn[pool.id] = drawn
        return drawn

    # What the leader decides

    def reserve(self, pod: Pod, claims: Iterable[ResourceClaim], new: Iterable[Assumed]) -> None:
        self._claims_of[pod.uid] = claims = tuple(claims)
        self.assumed.update({assumed.claim.uid: assumed for assumed in new})
        for claim in claims:
            self.users.setdefault(claim.uid, {})[pod.uid] = pod
            self.due[claim.key] = None
            self._recount(claim.key, claim.uid)

    def claims_of(self, pod_uid: str) -> tuple[ResourceClaim, ...]:
        """As they were when the pod was placed."""
        return self._claims_of.get(pod_uid, ())

    def unreserve(self, pod: Pod) -> list[Assumed]:
        """Returns the allocations that no pod counts on any more."""
        dropped = []
        for claim in self._claims_of.pop(pod.uid, ()):
            users = self.users[claim.uid]
            del users[pod.uid]
            if not pod.node_name and self._lists(claim, pod):
                self.given_up.setdefault(claim.uid, set()).add(pod.uid)
                self.due[claim.key] = None
            if not users:
                del self.users[claim.uid]
                if claim.uid not in self.given_up:
                    self.due.pop(claim.key, None)
                if assumed := self.assumed.pop(claim.uid, None):
                    dropped.append(assumed)
                    self._recount(claim.key, claim.uid)
        return dropped

    def _lists(self, claim: ResourceClaim, pod: Pod) -> bool:
        current = self.claim(claim.key)
        return current is not None and current.is_reserved_for(pod.uid)

    # What the watches show

    def object_changed(self, old: Record | None, new: Record | None) -> None:
        record = new or old
        if isinstance(record, ResourceClaim):
            self._claim_changed(cast(Any, old), cast(Any, new))
        elif isinstance(record, OpenClaimIntent):
            self._recount(f"{record.namespace}/{record.name}", record.uid)
        elif isinstance(record, ResourceSlice):
            self._pools.slice_changed(cast(Any, old), cast(Any, new))
        elif isinstance(record, DeviceTaintRule):
            self._pools.rule_changed(cast(Any, old), cast(Any, new))
        elif isinstance(record, DeviceClass):
            self.epoch += 1

    def _claim_changed(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        if old:
            self._extended.remove(old.controller_uid, old.key)
        if old and not (new and new.uid == old.uid):
            self.assumed.pop(old.uid, None)
            self.given_up.pop(old.uid, None)
            self.due.pop(old.key, None)
            self._recount(old.key, old.uid)
        if new:
            if new.for_extended_resources:
                self._extended.add(new.controller_uid, new.key)
            if self.is_unmade(new.key) and new.controller_uid in self.users[new.key]:
                self._made(new)
            if new.allocation:
                self.assumed.pop(new.uid, None)
            self._recount(new.key, new.uid)

    def _made(self, claim: ResourceClaim) -> None:
        """It takes over from its stand-in."""
        key, pod = claim.key, claim.controller_uid
        self.users[claim.uid] = self.users.pop(key)
        self.assumed[claim.uid] = self.assumed.pop(key)._replace(claim=claim, to_create=None)
        self._claims_of[pod] = tuple(claim if c.key == key else c for c in self._claims_of[pod])
        self._recount(key, key)

    def _recount(self, key: str, uid: str) -> None:
        old, new = self.uses_of(uid), self._current_uses(key, uid)
        if old == new:
            return
        self.deserted.pop(uid, None)
        for device in {use.device for use in old}:
            del self.holders[device][uid]
            if not self.holders[device]:
                del self.holders[device]
        for device in {use.device for use in new}:
            shares = tuple(use.share for use in new if use.device == device)
            self.holders.setdefault(device, {})[uid] = DeviceOwner(key, shares)
        if new:
            self._uses[uid] = new
        else:
            del self._uses[uid]
        for id in {use.device[:2] for use in old + new}:
            if pool := self._pools.by_id.get(id):
                self._touch(pool)

    def _current_uses(self, key: str, uid: str) -> tuple[DeviceUse, ...]:
        claim = self.claim(key)
        if claim and claim.uid == uid and claim.allocation:
            return claim.allocation.uses
        intent = self.cluster.get(OpenClaimIntent.kind, uid)
        promised = intent.uses if isinstance(intent, OpenClaimIntent) else ()
        chosen = self.assumed[uid].allocation.uses if uid in self.assumed else ()
        return promised if chosen == promised else promised + chosen

    def _touch(self, pool: Pool) -> None:
        self._drawn.pop(pool.id, None)
        for offer in pool.offers:
            if not offer.reach.node_name:
                self.epoch += 1
            elif (row := self.cluster.table.row_of.get(offer.reach.node_name)) is not None:
                self.changes.touch(row)
