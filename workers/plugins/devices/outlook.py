"""The devices as they would be held once some pods had left. Nothing is allocated from this.

A claim is deallocated by Kubernetes' controller, some time after the last of its pods has gone.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from workers.model import Pod
from workers.model.claims import DeviceUse
from workers.model.devices import DeviceId
from workers.plugins import Placement
from workers.plugins.devices.index import DeviceOwner, Devices
from workers.plugins.toolkit import STUCK_AFTER

Owners = dict[str, DeviceOwner]
_HELD = "held"


class Outlook(Mapping[DeviceId, Owners]):
    """Stands in for `Devices.holders`. It is valid until the cluster changes."""

    def __init__(
        self,
        index: Devices,
        leaves: Callable[[Placement], bool] | None = lambda placement: False,
        kept: Collection[str] = (),
        taken: Iterable[DeviceUse] = (),
    ) -> None:
        """Pods that are on no node count as gone, as do those that `leaves` names.

        With None, no claim is freed, and those with UIDs in `kept` never are. `taken` is held too.
        """
        self._index, self._leaves = index, leaves
        self._freed = dict.fromkeys(kept, False)
        self._taken: dict[DeviceId, DeviceOwner] = {}
        for use in taken:
            before = self._taken.get(use.device, DeviceOwner(_HELD, ()))
            self._taken[use.device] = DeviceOwner(_HELD, (*before.shares, use.share))

    def devices(self) -> Devices:
        """An index for the allocator to read."""
        self._index.pools()
        view = copy.copy(self._index)
        vars(view).update(holders=self, _drawn={})
        return view

    def __getitem__(self, device: DeviceId) -> Owners:
        holders = self._index.holders.get(device, {}).items()
        owners = {uid: owner for uid, owner in holders if not self.frees(uid, owner.claim)}
        if device in self._taken:
            owners[_HELD] = self._taken[device]
        if not owners:
            raise KeyError(device)
        return owners

    def __iter__(self) -> Iterator[DeviceId]:
        return (device for device in {*self._index.holders, *self._taken} if device in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def frees(self, uid: str, key: str) -> bool:
        """Whether the claim would have no users left."""
        if self._leaves is None:
            return False
        if uid not in self._freed:
            self._freed[uid] = self._is_left(uid, key, self._leaves)
        return self._freed[uid]

    def _is_left(self, uid: str, key: str, leaves: Callable[[Placement], bool]) -> bool:
        index, cluster = self._index, self._index.cluster
        claim, unbound = index.claim(key), index.users.get(uid, {})
        if claim is None or claim.uid != uid or index.has_open_intent(claim):
            return False
        if any(user.resource != "pods" or user.api_group for user in claim.reserved_for):
            return False
        names = {user.uid: user.name for user in claim.reserved_for}
        names |= {pod.uid: pod.name for pod in unbound.values()}
        victims = []
        for user, name in names.items():
            placement = cluster.pods.by_uid.get(user)
            if placement and not leaves(placement):
                return False
            pod = cluster.get(Pod.kind, f"{claim.namespace}/{name}")
            if isinstance(pod, Pod) and pod.uid == user:
                if not (pod.node_name or user in unbound):
                    return False  # it is pending, and will use the claim again
                victims.append(pod)
        if victims:
            index.deserted.pop(uid, None)
            # As under kube-scheduler, a pod outside every queue and quota is not evicted for this.
            return all(pod.terminating or cluster.has_a_limit(pod) for pod in victims)
        since = max(index.deserted.setdefault(uid, cluster.now), cluster.term_began)
        return bool(names) and cluster.now <= since + STUCK_AFTER
