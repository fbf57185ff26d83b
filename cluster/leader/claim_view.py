"""How far this replica's watch of ResourceClaims has got. The cache keeps it up to date."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import cast

from cluster.coordination.claim_log import ClaimIntent
from cluster.kube.reflector import ABSENT, UNKNOWN, Reflector
from workers.engine import Engine
from workers.model import Pod
from workers.model.claims import FINALIZER, ResourceClaim


class ClaimView:
    def __init__(self, engine: Engine, reflectors: Mapping[str, Reflector]) -> None:
        self.position = 0
        self.watermark = 0
        self.lists_received = 0
        self.on_change: Callable[[str], None] | None = None  # with the claim's key
        self._engine = engine
        self._reflectors = reflectors
        self._lists_applied = 0
        self._listed = asyncio.Event()

    def get(self, key: str) -> ResourceClaim | None:
        return cast("ResourceClaim | None", self._engine.get(ResourceClaim.kind, key))

    # What the cache calls, once it has applied the change.

    def changed(self, key: str, version: int) -> None:
        if version:
            self.position = self.watermark = version
        if self.on_change:
            self.on_change(key)

    def listed(self, version: int, newest: int) -> None:
        self._lists_applied += 1
        self._listed.set()
        self.position = 0 if version in (ABSENT, UNKNOWN) else version
        if self.position:  # lower than before only if etcd was restored
            self.watermark = min(max(self.watermark, newest), version)

    # What the commit log calls.

    def unchanged(self, intent: ClaimIntent) -> bool:
        claim = self.get(intent.key)
        wanted = (intent.uid, intent.resource_version)
        return claim is not None and (claim.uid, claim.resource_version) == wanted

    def suspects(self) -> Iterable[ClaimIntent]:
        """No allocation is committed before the finalizer, and no removal for a bound pod."""
        for claim in self._engine.records(ResourceClaim.kind).values():
            assert isinstance(claim, ResourceClaim)
            may_be_allocated = claim.allocation is None and FINALIZER in claim.finalizers
            if may_be_allocated or self._serves_a_pending_pod(claim):
                yield ClaimIntent(claim.namespace, claim.name, claim.uid, claim.resource_version)

    def _serves_a_pending_pod(self, claim: ResourceClaim) -> bool:
        keys = (f"{claim.namespace}/{consumer.name}" for consumer in claim.reserved_for)
        pods = (self._engine.get(Pod.kind, key) for key in keys)
        return any(isinstance(pod, Pod) and not pod.node_name for pod in pods)

    async def relist(self) -> None:
        """It lasts for as long as claims cannot be read."""
        if reflector := self._reflectors.get(ResourceClaim.kind):
            reflector.relist()
        wanted = self.lists_received + 1
        while self._lists_applied < wanted or not self.position:
            self._listed.clear()
            await self._listed.wait()
