"""The commit log's part for ResourceClaims: why a stale leader cannot give a device out twice.

1. A write that allocates devices, or takes a claim from a pod, is sent only after its intent is
   in the Lease. It names the claim's version, so it can succeed only while the claim is unchanged.
2. An intent holds its devices until the watch of claims shows a change, whatever becomes of the
   pod. It then leaves the log together with the claims' own watermark.
3. A successor inherits the open intents, and touches no claim until it reaches that watermark.
   Pods without claims do not wait for it.
4. A late removal could free a bound pod's devices. So none is opened while the pod's bind is
   open, and no pod is bound while its claim has an open intent.

As in `commit_log`, there is no I/O and no clock here.
"""

from collections.abc import Awaitable, Callable, Container, Iterable, Sequence
from typing import NamedTuple, Protocol

import msgspec

_CHECK_EVERY = 0.05
_CHECKS_BEFORE_RELIST = 20

DeviceUse = tuple[tuple[str, str, str], tuple[tuple[str, int], ...] | None]
"""A device's driver, pool and name, and the capacity that is consumed, unless it is all taken."""


class ClaimIntent(NamedTuple):
    namespace: str
    name: str
    uid: str
    resource_version: int
    takes: tuple[DeviceUse, ...] = ()
    releases: tuple[str, ...] = ()  # pod UIDs

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def size(self) -> int:
        return len(msgspec.json.encode(self)) + 1


class ClaimSource(Protocol):
    """This replica's view of the claims."""

    @property
    def position(self) -> int:
        """Every change up to this version has been applied. 0 while claims cannot be read."""

    @property
    def watermark(self) -> int: ...

    def unchanged(self, intent: ClaimIntent) -> bool: ...

    def suspects(self) -> Iterable[ClaimIntent]:
        """Each claim that a leader could have an intent for."""

    async def relist(self) -> None:
        """Until a consistent list that begins after this call has been applied."""


class _NoClaims:
    position = watermark = 0

    def unchanged(self, intent: ClaimIntent) -> bool:
        return False

    def suspects(self) -> Iterable[ClaimIntent]:
        return ()

    async def relist(self) -> None:
        pass


NO_CLAIMS = _NoClaims()
"""For a log whose owner does not watch claims. It is never `ready`."""


class ClaimLog:
    def __init__(self, claims: ClaimSource, open_binds: Container[str]) -> None:
        self.open: dict[str, ClaimIntent] = {}  # by the claim's UID
        self.bytes = 0
        self._claims = claims
        self._open_binds = open_binds
        self._inherited: int | None = None
        self._caught_up = False

    @property
    def ready(self) -> bool:
        """Whether the view, with the open intents, shows every device that may be taken."""
        return self._caught_up and self._claims.position > 0

    @property
    def watermark(self) -> int | None:
        """For the Lease. None says that anything may be on its way, as after the log was lost."""
        return self._claims.watermark if self._caught_up else self._inherited

    def inherit(self, intents: Iterable[ClaimIntent], watermark: int | None) -> None:
        self._inherited = watermark
        self._caught_up = self._has_reached_watermark()
        for intent in intents:
            self.add(intent)

    async def catch_up(
        self,
        sleep: Callable[[float], Awaitable[None]],
        fence_all: Callable[[Sequence[ClaimIntent]], Awaitable[None]],
    ) -> None:
        """Runs beside the cycle. `fence_all` returns when the view shows the claims changed."""
        if self._inherited is None:
            await self._claims.relist()
            await fence_all(list(self._claims.suspects()))
        else:
            for _ in range(_CHECKS_BEFORE_RELIST):
                if self._has_reached_watermark():
                    break
                await sleep(_CHECK_EVERY)
            else:
                await self._claims.relist()  # the whole truth, even if etcd was restored
        self._caught_up = True

    def _has_reached_watermark(self) -> bool:
        return self._inherited is not None and self._claims.position >= max(self._inherited, 1)

    def may_open(self, intent: ClaimIntent) -> bool:
        binding = any(uid in self._open_binds for uid in intent.releases)
        return self.ready and intent.uid not in self.open and not binding

    def add(self, intent: ClaimIntent) -> None:
        self.open[intent.uid] = intent
        self.bytes += intent.size

    def settle(self) -> list[ClaimIntent]:
        """Close the intents whose claims the watch has shown changed or gone."""
        if not self.ready:  # a view that lags shows an earlier version, which also differs
            return []
        closed = [intent for intent in self.open.values() if not self._claims.unchanged(intent)]
        for intent in closed:
            self.abandon(intent.uid)
        return closed

    def abandon(self, uid: str) -> None:
        """Safe only if no write for the intent is on its way."""
        self.bytes -= self.open.pop(uid).size
