"""Makes the writes to ResourceClaims that plugins ask for, through the commit log where need be.

Level-triggered: whenever a claim changes, its plugin is asked for the next write. So a conflict is
never retried on a fresh version. It leads to a new intent, and a new commit.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from functools import partial

from cluster.coordination.claim_log import ClaimIntent
from cluster.coordination.commit_log import CommitLog
from cluster.kube.client import ApiError, retried
from cluster.kube.writes import Patch, Preconditions
from cluster.leader.binding import doubt
from cluster.leader.binding.fencer import ClaimFencer, path_of
from cluster.leader.binding.waits import Waits
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.leader.write_queue import WriteQueue
from workers.framework.claim_writes import ClaimWrite
from workers.model.claims import CLAIMS_BEHIND, DeviceUse, OpenClaimIntent
from workers.state.containers import add_count
from workers.state.table import Change

_log = logging.getLogger("berth")
_SLOTS = 32
_OPEN_PER_NAMESPACE = 192  # so that one namespace's slow writes leave room in the Lease
_ATTEMPTS = 3
_CHECK_FENCES_EVERY = 0.1
_WAIT_FOR_THE_WATCH = 5.0  # a write that never shows was undone by a webhook


class ClaimWrites:
    def __init__(self, services: Services, log: CommitLog, waits: Waits, scope: Scope) -> None:
        self._services = services
        self._cache = services.cache
        self._engine = services.cache.engine
        self._view = services.cache.claims
        self._commit_log = log
        self._log = log.claims
        self._waits = waits
        self._scope = scope
        self._queue = WriteQueue(scope, slots=_SLOTS, per_namespace=2 * _SLOTS)
        self._fencer = ClaimFencer(services, scope)
        self._changed: dict[str, None] = {}  # keys
        self._asked: list[ClaimWrite] = []  # by PostFilter plugins
        self._uncommitted: list[tuple[ClaimWrite, ClaimIntent]] = []
        self._being_written: dict[str, int] = {}  # without an intent: by key, at which version
        self._postponed: dict[str, deque[str]] = {}  # keys, by namespace
        self._open: dict[str, int] = {}  # by namespace
        self._refused: list[ClaimIntent] = []
        self._behind = False

    def take_over(self) -> None:
        self._view.on_change = self._on_change
        for intent in self._log.open.values():
            self._hold(intent)
            self._changed[intent.key] = None  # perhaps before this term began
            self._scope.create_task(self._give_up(intent, in_doubt=True))
        self.settle()
        self._scope.create_task(self._catch_up())

    def step_down(self) -> None:
        self._view.on_change = None
        for key in list(self._engine.records(OpenClaimIntent.kind)):
            self._engine.delete(OpenClaimIntent.kind, key)
        self._engine.delete(CLAIMS_BEHIND.kind, CLAIMS_BEHIND.key)

    def ask_for(self, writes: Sequence[ClaimWrite]) -> None:
        self._asked += writes

    def settle(self) -> None:
        """Between cycles: let go of what closed intents held."""
        if self._behind == self._log.ready:
            self._note_readiness()
        elif not (self._changed or self._refused):
            return
        closed = self._log.settle()
        while self._refused:
            if self._is_open(intent := self._refused.pop()):
                self._log.abandon(intent.uid)
                closed.append(intent)
        for intent in closed:
            add_count(self._open, intent.namespace, Change.REMOVE)
            self._fencer.forget(intent.uid)
            self._engine.delete(OpenClaimIntent.kind, intent.uid)
            self._changed[intent.key] = None
            self._cache.interrupt_wait()  # a gate may have opened

    def open_due(self) -> bool:
        """Begin the writes that have come due. True if some of them now await a commit."""
        asked, self._asked = self._asked, []
        if not self._log.ready:
            return False
        for namespace, keys in list(self._postponed.items()):
            for _ in range(min(len(keys), self._room_for(namespace))):
                self._changed[keys.popleft()] = None
            if not keys:
                del self._postponed[namespace]
        changed, self._changed = self._changed, {}
        for write in asked + self._engine.claim_writes(changed):
            claim = write.claim
            if write.needs_intent:
                self._open_intent(write)
            elif self._being_written.get(claim.key) != claim.resource_version:
                self._being_written[claim.key] = claim.resource_version
                self._queue.submit(claim.namespace, partial(self._write_plainly, write))
        return bool(self._uncommitted)

    def send_committed(self) -> None:
        for write, intent in self._uncommitted:
            self._queue.submit(intent.namespace, partial(self._write_committed, write, intent))
        self._uncommitted = []

    def _on_change(self, key: str) -> None:
        self._changed[key] = None
        self._being_written.pop(key, None)
        if claim := self._view.get(key):
            self._waits.check_soon(consumer.uid for consumer in claim.reserved_for)

    def _note_readiness(self) -> None:
        self._behind = not self._log.ready
        self._cache.interrupt_wait()
        if self._behind:
            self._engine.apply(CLAIMS_BEHIND)
        else:
            self._engine.delete(CLAIMS_BEHIND.kind, CLAIMS_BEHIND.key)

    def _room_for(self, namespace: str) -> int:
        return _OPEN_PER_NAMESPACE - self._open.get(namespace, 0)

    def _open_intent(self, write: ClaimWrite) -> None:
        claim = write.claim
        intent = ClaimIntent(
            claim.namespace,
            claim.name,
            claim.uid,
            claim.resource_version,
            write.takes,
            write.releases,
        )
        if not self._log.may_open(intent):
            return
        if self._room_for(claim.namespace) <= 0 or not self._commit_log.has_room_for(intent):
            self._postponed.setdefault(claim.namespace, deque()).append(claim.key)
            return
        self._log.add(intent)
        self._hold(intent)
        self._uncommitted.append((write, intent))

    def _hold(self, intent: ClaimIntent) -> None:
        add_count(self._open, intent.namespace, Change.ADD)
        note = OpenClaimIntent(
            uid=intent.uid,
            namespace=intent.namespace,
            name=intent.name,
            key=intent.uid,
            resource_version=intent.resource_version,
            uses=tuple(DeviceUse(*use) for use in intent.takes),
        )
        self._engine.apply(note)

    def _is_open(self, intent: ClaimIntent) -> bool:
        return self._log.open.get(intent.uid) is intent

    # Writing

    async def _write_plainly(self, write: ClaimWrite) -> None:
        writer = self._services.writer
        try:
            if write.creates:
                collection = path_of(write.claim).rpartition("/")[0]
                await retried(writer.create, collection, dict(write.patch), attempts=_ATTEMPTS)
            else:
                await retried(writer.patch, _patch(write), attempts=_ATTEMPTS)
        except ApiError as error:
            if not error.moved_on:
                self._being_written.pop(write.claim.key, None)
                self._fail(write, error)

    async def _write_committed(self, write: ClaimWrite, intent: ClaimIntent) -> None:
        in_doubt = False

        async def send() -> None:
            nonlocal in_doubt
            try:
                await self._services.writer.patch(_patch(write))
            except ApiError as error:
                in_doubt |= error.in_doubt
                raise

        pause = _WAIT_FOR_THE_WATCH
        try:
            await retried(send, attempts=_ATTEMPTS)
            in_doubt = True
        except ApiError as error:
            if error.moved_on:
                in_doubt = True  # a proxy may have answered in the server's name
            else:
                self._fail(write, error)
                pause = 0.0
        self._scope.create_task(self._give_up(intent, in_doubt=in_doubt, after=pause))

    def _fail(self, write: ClaimWrite, error: ApiError) -> None:
        problem = f"writing ResourceClaim {write.claim.key}: {error}"
        if not write.for_pods:
            _log.warning("Cannot release a claim: %s", problem)
        self._waits.fail(write.for_pods, problem)
        self._cache.interrupt_wait()

    async def _give_up(self, intent: ClaimIntent, *, in_doubt: bool, after: float = 0) -> None:
        """The devices stay held until the claim changes, so make it change."""
        await asyncio.sleep(after)
        if not in_doubt:
            self._refused.append(intent)
            self._cache.interrupt_wait()
            return
        async for _ in doubt.tries():
            if not self._is_open(intent):
                return
            await self._fencer.fence(intent)

    # Taking over

    async def _catch_up(self) -> None:
        await self._log.catch_up(asyncio.sleep, self._fence_all)
        self._cache.interrupt_wait()

    async def _fence_all(self, suspects: Sequence[ClaimIntent]) -> None:
        """As with pods, one that resists is waited for only while a late write could be served."""
        self._fencer.fence_all(suspects, first_start=False)
        while self._fencer.count_suspects() and not self._fencer.waited_enough():  # noqa: ASYNC110
            await asyncio.sleep(_CHECK_FENCES_EVERY)
        if left := list(filter(self._view.unchanged, suspects)):
            await self._view.relist()  # so that every write which has landed is counted
        self._fencer.go_on_without(list(filter(self._view.unchanged, left)))


def _patch(write: ClaimWrite) -> Patch:
    claim = write.claim
    path = "/".join(filter(None, (path_of(claim), write.subresource)))
    exactly = Preconditions(claim.uid, claim.resource_version)
    return Patch(path, dict(write.patch), exactly, strategic=False)
