"""Fences pods, so that no bind made for them so far can succeed, and reports those that resist."""

import asyncio
import enum
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from cluster.coordination.commit_log import Intent
from cluster.kube.client import ApiError, retried
from cluster.kube.writes import SERVER_TIMEOUT
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.leader.write_queue import WriteQueue

_log = logging.getLogger("berth")

# How long a pod that cannot be fenced is waited for. Any bind that had reached the API server when
# the wait began is over by its end, so what remains is a bind that was held up on its way there.
WAIT_FOR_LATE_BINDS = SERVER_TIMEOUT + 1.0
# The wait at a first start, when neither the Lease, Redis nor a replica knows of an earlier leader.
WAIT_AT_FIRST_START = 5.0

_SLOTS = 16  # few, so that a takeover's own binds go first
_PER_NAMESPACE = 128
_PROMPT = 1.0
_LONGEST_PAUSE = 30.0
_NAMED_IN_A_LINE = 5


class Fence(enum.Enum):
    CHANGED = enum.auto()  # by this fence or by anything else, says the API server
    REFUSED = enum.auto()
    UNANSWERED = enum.auto()


class Fencer:
    def __init__(self, services: Services, scope: Scope) -> None:
        self._services = services
        self._cache = services.cache
        self._scope = scope
        self._queue = WriteQueue(scope, slots=_SLOTS, per_namespace=_PER_NAMESPACE)
        self._unfenced: dict[str, Intent] = {}  # by pod UID
        self._suspects: Sequence[Intent] = ()
        self._wait = WAIT_FOR_LATE_BINDS
        self._progress_at = 0.0

    def fence(
        self, intent: Intent, on_slow: Callable[[], None] | None = None
    ) -> asyncio.Future[Fence]:
        return self._queue.submit(intent.namespace, partial(self._fence, intent), on_slow)

    def count_unfenced(self) -> int:
        """The pods that a fence has failed to change, and that nothing else has changed since."""
        return sum(self._cache.unchanged(intent) for intent in self._unfenced.values())

    def forget(self, uid: str) -> None:
        if (intent := self._unfenced.get(uid)) and not self._cache.unchanged(intent):
            del self._unfenced[uid]

    def count_suspects(self) -> int:
        """The pods that the recovery of a lost log has yet to see changed."""
        return sum(self._cache.unchanged(intent) for intent in self._suspects)

    # What the commit log calls when the log was lost.

    def fence_all(self, intents: Sequence[Intent], *, first_start: bool) -> None:
        self._suspects = intents
        self._wait = WAIT_AT_FIRST_START if first_start else WAIT_FOR_LATE_BINDS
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

    def go_on_without(self, intents: Sequence[Intent]) -> None:
        self._suspects = ()
        if not intents:
            return
        for intent in intents:
            self._note_unfenced(intent, "the API server is slow to answer")
        _log.error(
            "Going on after %g s without fencing %d pending pods (%s). If an earlier leader's bind "
            "of one is still on its way, it can overcommit a node.",
            self._wait,
            len(intents),
            ", ".join(intent.key for intent in intents[:_NAMED_IN_A_LINE]),
        )

    async def _fence_until_changed(self, intents: list[Intent]) -> None:
        """Goes on after the term has, since the risk lasts for as long as a pod is unchanged."""
        pause = 1.0
        while intents := [intent for intent in intents if self._cache.unchanged(intent)]:
            for result in [self.fence(intent) for intent in intents]:
                await result
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _fence(self, intent: Intent) -> Fence:
        if not self._cache.unchanged(intent):
            return Fence.CHANGED
        started = time.monotonic()
        try:
            changed = await retried(self._services.writer.fence, intent, attempts=2)
        except ApiError as error:
            if error.moved_on:
                return Fence.CHANGED
            self._report(intent, str(error))
            # 500 is how the server says that a webhook which fails closed did not answer.
            refused = not error.transient or error.status == 500
            return Fence.REFUSED if refused else Fence.UNANSWERED
        if not changed:
            self._report(intent, "a mutating webhook undid the change to its status")
            return Fence.REFUSED
        if time.monotonic() - started < _PROMPT:
            self._progress_at = time.monotonic()
        return Fence.CHANGED

    def _report(self, intent: Intent, problem: str) -> None:
        if self._note_unfenced(intent, problem):
            _log.warning("Cannot fence %s: %s", intent.key, problem)

    def _note_unfenced(self, intent: Intent, problem: str) -> bool:
        """Returns whether this is news."""
        pod = self._cache.pod(intent.key)
        if pod is None or not self._cache.unchanged(intent):
            return False
        known = self._unfenced.get(intent.uid)
        if known and known.resource_version == intent.resource_version:
            return False
        self._unfenced[intent.uid] = intent
        message = f"cannot fence the pod against late binds, which needs pods/status: {problem}"
        self._services.events.failed(pod, message)
        return True
