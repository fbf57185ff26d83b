"""Fences pods and claims, so that no write made for them so far can succeed."""

import asyncio
import enum
import logging
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from http import HTTPStatus
from typing import Generic, TypeVar

from cluster.coordination.claim_log import ClaimIntent
from cluster.coordination.commit_log import Intent
from cluster.kube.client import ApiError, retried
from cluster.kube.forbidden import Forbidden, confirmed
from cluster.kube.writes import Patch, Preconditions
from cluster.leader.binding import doubt
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.leader.write_queue import WriteQueue
from workers.model.claims import ResourceClaim
from workers.model.kinds import DEVICE_KINDS

_log = logging.getLogger("berth")

IntentT = TypeVar("IntentT", Intent, ClaimIntent)
FENCE_ANNOTATION = "berth/fenced"

# The wait at a first start, when neither the Lease, Redis nor a replica knows of an earlier leader.
WAIT_AT_FIRST_START = 5.0

_SLOTS = 16  # few, so that a takeover's own binds go first
_PER_NAMESPACE = 128
_PROMPT = 1.0
_NAMED_IN_A_LINE = 5


class Fence(enum.Enum):
    CHANGED = enum.auto()  # by this fence or by anything else, says the API server
    REFUSED = enum.auto()
    UNANSWERED = enum.auto()


class Fencer(ABC, Generic[IntentT]):
    """For one kind of object. It reports those that resist."""

    _kind: str
    _risk: str

    def __init__(
        self, services: Services, scope: Scope, unchanged: Callable[[IntentT], bool]
    ) -> None:
        self._services = services
        self._unchanged: Callable[[IntentT], bool] = unchanged
        self._scope = scope
        self._queue = WriteQueue(scope, slots=_SLOTS, per_namespace=_PER_NAMESPACE)
        self._unfenced: dict[str, IntentT] = {}  # by UID
        self._suspects: Sequence[IntentT] = ()
        self._wait = doubt.WAIT_FOR_LATE_WRITES
        self._progress_at = 0.0

    @abstractmethod
    async def _write(self, intent: IntentT) -> bool:
        """False if a mutating webhook undid it."""

    def _tell_owner(self, intent: IntentT, problem: str) -> None:
        return

    def fence(
        self, intent: IntentT, on_slow: Callable[[], None] | None = None
    ) -> asyncio.Future[Fence]:
        return self._queue.submit(intent.namespace, partial(self._fence, intent), on_slow)

    def count_unfenced(self) -> int:
        """The objects that a fence has failed to change, and that are unchanged still."""
        return sum(self._unchanged(intent) for intent in self._unfenced.values())

    def forget(self, uid: str) -> None:
        if (intent := self._unfenced.get(uid)) and not self._unchanged(intent):
            del self._unfenced[uid]

    def count_suspects(self) -> int:
        """The objects that the recovery of a lost log has yet to see changed."""
        return sum(self._unchanged(intent) for intent in self._suspects)

    # What the commit log calls when the log was lost.

    def fence_all(self, intents: Sequence[IntentT], *, first_start: bool) -> None:
        self._suspects = intents
        self._wait = WAIT_AT_FIRST_START if first_start else doubt.WAIT_FOR_LATE_WRITES
        self._progress_at = time.monotonic()
        by_namespace = defaultdict(list)
        for intent in intents:
            by_namespace[intent.namespace].append(intent)
        for neighbours in by_namespace.values():
            self._scope.create_task(self._fence_until_changed(neighbours))

    def waited_enough(self) -> bool:
        """No fence has gone through promptly for the whole wait, though the server is there."""
        now = time.monotonic()
        if now - self._services.client.heard_at > self._services.settings.lock_ttl:
            self._progress_at = now
        return now - self._progress_at > self._wait

    def go_on_without(self, intents: Sequence[IntentT]) -> None:
        self._suspects = ()
        if not intents:
            return
        for intent in intents:
            self._note_unfenced(intent, "the API server is slow to answer")
        _log.error(
            "Going on after %g s without fencing %d %s (%s). If an earlier leader's write to one "
            "is still on its way, %s.",
            self._wait,
            len(intents),
            self._kind,
            ", ".join(intent.key for intent in intents[:_NAMED_IN_A_LINE]),
            self._risk,
        )

    async def _fence_until_changed(self, intents: list[IntentT]) -> None:
        """It outlasts the recovery, since the risk does for as long as an object is unchanged."""
        async for _ in doubt.tries():
            if not (intents := list(filter(self._unchanged, intents))):
                return
            for result in [self.fence(intent) for intent in intents]:
                await result

    async def _fence(self, intent: IntentT) -> Fence:
        if not self._unchanged(intent):
            return Fence.CHANGED
        started = time.monotonic()
        try:
            write = partial(retried, self._write, intent, attempts=2)
            changed = await confirmed(self._services.client, write)
        except ApiError as error:
            if error.moved_on:
                return Fence.CHANGED
            if error.status == HTTPStatus.FORBIDDEN and not isinstance(error, Forbidden):
                # A server that is starting forbids everything, which says nothing of this object.
                self._services.api_outage.failed(error)
                self._progress_at = time.monotonic()
                return Fence.UNANSWERED
            self._report(intent, str(error))
            # 500 is how the server says that a webhook which fails closed did not answer.
            refused = not error.transient or error.status == 500
            return Fence.REFUSED if refused else Fence.UNANSWERED
        if not changed:
            self._report(intent, "a mutating webhook undid the change")
            return Fence.REFUSED
        if time.monotonic() - started < _PROMPT:
            self._progress_at = time.monotonic()
        return Fence.CHANGED

    def _report(self, intent: IntentT, problem: str) -> None:
        if self._note_unfenced(intent, problem):
            _log.warning("Cannot fence %s: %s", intent.key, problem)

    def _note_unfenced(self, intent: IntentT, problem: str) -> bool:
        """Returns whether this is news."""
        known = self._unfenced.get(intent.uid)
        if not self._unchanged(intent) or (known and self._unchanged(known)):
            return False
        self._unfenced[intent.uid] = intent
        self._tell_owner(intent, problem)
        return True


class PodFencer(Fencer[Intent]):
    _kind, _risk = "pending pods", "it can overcommit a node"

    def __init__(self, services: Services, scope: Scope) -> None:
        super().__init__(services, scope, services.cache.unchanged)

    async def _write(self, intent: Intent) -> bool:
        return await self._services.writer.fence(intent)

    def _tell_owner(self, intent: Intent, problem: str) -> None:
        if pod := self._services.cache.pod(intent.key):
            message = f"cannot fence the pod against late binds, which needs pods/status: {problem}"
            self._services.events.failed(pod, message)


class ClaimFencer(Fencer[ClaimIntent]):
    _kind, _risk = "ResourceClaims", "a device can be given out twice"

    def __init__(self, services: Services, scope: Scope) -> None:
        super().__init__(services, scope, services.cache.claims.unchanged)
        self._accepted: set[Preconditions] = set()

    async def _write(self, intent: ClaimIntent) -> bool:
        """Annotates the claim itself, since a write to its status discards metadata."""
        changes = {"metadata": {"annotations": {FENCE_ANNOTATION: str(intent.resource_version)}}}
        exactly = Preconditions(intent.uid, intent.resource_version)
        await self._services.writer.patch(Patch(path_of(intent), changes, exactly, strategic=False))
        # The version is a precondition, so a second fence passes only if the first was undone.
        is_first = exactly not in self._accepted
        self._accepted.add(exactly)
        return is_first


def path_of(claim: ResourceClaim | ClaimIntent) -> str:
    group, _, plural = DEVICE_KINDS[ResourceClaim.kind].path.rpartition("/")
    return f"{group}/namespaces/{claim.namespace}/{plural}/{claim.name}"
