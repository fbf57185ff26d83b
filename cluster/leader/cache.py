"""This replica's view of the cluster.

Watches fill an inbox at any time, but the engine changes only in `apply`, which one task calls:
the standby's, or the leader's between two cycles. So the state never moves during a cycle.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

from cachetools import TTLCache

from cluster.coordination.commit_log import Intent
from cluster.kube.client import ApiClient, ApiError, retried
from cluster.kube.reflector import ABSENT, UNKNOWN, Reflector
from cluster.leader.claim_view import ClaimView
from workers.engine import Engine, SchedulerConfig
from workers.model import Pod, Record
from workers.model.claims import ResourceClaim
from workers.runtime.outage import Outage
from workers.state.overrun import PLUGIN_FAULTS, Unlimited

_log = logging.getLogger("berth")
_EVENTS_PER_TURN = 256
_SECONDS_PER_TURN = 0.01
_ABSENT_FOR = 0.25  # how long a look at an absent kind counts as fresh
QUICK_TO_LIST = 2_000  # pods
INBOX_LIMIT = 10_000  # events, past which the watches are not read; a list arrives whole


class _Event(NamedTuple):
    kind: str
    key: str
    record: Record | None
    version: int


class _Mark(NamedTuple):
    """A bookmark, or with `keys` the end of a list."""

    kind: str
    version: int
    keys: list[str] | None = None
    newest: int = 0


class Cache:
    def __init__(
        self,
        client: ApiClient,
        config: SchedulerConfig,
        outage: Outage,
        limit: Unlimited | None = None,
    ) -> None:
        self.engine = Engine(config, limit)
        self.pending: dict[str, tuple[Pod, float]] = {}  # ours to place, and since when, by UID
        self.gated: dict[str, Pod] = {}  # ours, but held back by a PreEnqueue plugin
        # By UID, the marked victims that have lately begun to leave, and when. For a takeover.
        self.evicted: TTLCache[str, tuple[Pod, float]] = TTLCache(maxsize=4096, ttl=120)
        self.position = 0
        self.watermark = 0
        self.listed_at = 0  # every change to a pod after this version came through the watch
        self.on_bound: Callable[[Pod], None] | None = None  # one of ours, with Berth's annotations
        self.on_pod: Callable[[Pod, bool], None] | None = None  # the pod, and whether it is gone
        self.reflectors = {
            name: Reflector(client, kind, self, outage) for name, kind in config.kinds.items()
        }
        self.claims = ClaimView(self.engine, self.reflectors)
        self._news = asyncio.Event()
        self._applied = asyncio.Event()
        self._profiles = config.profiles
        self._inbox: deque[_Event | Record | _Mark] = deque()  # a bare record is a list's
        kinds = config.kinds.values()
        self._needed = {kind.name: asyncio.Event() for kind in kinds if kind.only_with}
        self._unlisted = self.reflectors.keys() - self._needed.keys()
        self._absent_at: dict[str, float] = {}  # when an optional kind was last found absent
        self._unsure: dict[str, set[str]] = {}  # by such a kind, the UIDs of pods that name it
        self._not_rehearsed = ""
        self._ever_synced = False
        self._pod_lists_received = 0
        self._pod_lists_applied = 0

    @property
    def synced(self) -> bool:
        return not self._unlisted

    def pod(self, key: str) -> Pod | None:
        return cast("Pod | None", self.engine.get("Pod", key))

    def unplaced(self, uid: str) -> Pod | None:
        """A pod of ours that has no node, be it pending or gated."""
        return self.pending[uid][0] if uid in self.pending else self.gated.get(uid)

    async def run(self) -> None:
        await asyncio.gather(*(self._follow(reflector) for reflector in self.reflectors.values()))

    async def _follow(self, reflector: Reflector) -> None:
        if reflector.kind.only_with:
            await self._needed[reflector.kind.name].wait()
        await reflector.run()

    async def apply(self) -> None:
        """Apply what has arrived so far. That never ends inside a list, which arrives whole."""
        turn_ends = time.monotonic() + _SECONDS_PER_TURN
        for done in range(1, len(self._inbox) + 1):
            event = self._inbox.popleft()
            if isinstance(event, _Event):
                self._change(event.kind, event.key, event.record, event.version)
            elif isinstance(event, _Mark):
                self._mark(event)
            else:
                self._change(event.kind, event.key, event, 0)  # a list is in no order of version
            if done % _EVENTS_PER_TURN == 0 or time.monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + _SECONDS_PER_TURN
        self._applied.set()
        for pod in self.engine.regated(for_seconds(_SECONDS_PER_TURN)):
            self.track(pod)

    def rehearse(self) -> None:
        """So that a takeover finds the engine's lazy columns up to date."""
        pod, _ = next(reversed(self.pending.values()), (None, 0.0))
        if pod is None or pod.uid == self._not_rehearsed:
            return
        if pod.scheduled_condition and pod.scheduled_condition.reason == "SchedulerError":
            return  # it may be the very pod that overruns its time
        try:
            self.engine.rehearse(pod)
        except PLUGIN_FAULTS:  # the leader reports whatever fails for this pod
            self._not_rehearsed = pod.uid

    async def wait(self, timeout: float) -> None:
        """Until there is something to apply, or someone calls `interrupt_wait`."""
        if self._inbox or timeout <= 0:
            await asyncio.sleep(0)  # a caller that loops on this must not starve the others
        else:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._news.wait()
        self._news.clear()

    def interrupt_wait(self) -> None:
        self._news.set()

    # What the reflectors call.

    async def room(self) -> None:
        """Until the inbox can take more. Whoever waits for a watch applies it, so this ends."""
        while len(self._inbox) >= INBOX_LIMIT:
            self._applied.clear()
            await self._applied.wait()

    def get(self, kind: str, key: str) -> Record | None:
        return self.engine.get(kind, key)

    def listed(self, kind: str, records: list[Record], version: int) -> None:
        self._inbox.extend(records)
        newest = max((record.resource_version for record in records), default=0)
        self._inbox.append(_Mark(kind, version, [record.key for record in records], newest))
        if kind == "Pod":
            self._pod_lists_received += 1
        elif kind == ResourceClaim.kind:
            self.claims.lists_received += 1
        self._news.set()

    def watched(self, kind: str, key: str, record: Record | None, version: int) -> None:
        self._inbox.append(_Event(kind, key, record, version))
        self._news.set()

    def bookmarked(self, kind: str, version: int) -> None:
        if kind == "Pod":
            self._inbox.append(_Mark(kind, version))
            self._news.set()

    # What the commit log calls.

    def unchanged(self, intent: Intent) -> bool:
        pod = self.pod(intent.key)
        return bool(
            pod and (pod.uid, pod.resource_version) == (intent.uid, intent.resource_version)
        )

    def bindable(self, intent: Intent) -> bool:
        pod = self.pod(intent.key)
        return bool(pod and pod.uid == intent.uid and not (pod.node_name or pod.terminating))

    def unbound(self) -> Iterable[Intent]:
        # A plugin's gate may have been open for an earlier leader. The API server's cannot.
        held_back = (pod for pod in self.gated.values() if not pod.gated)
        pending = (pod for pod, _ in self.pending.values())
        return (intent_for(pod, "") for pod in itertools.chain(pending, held_back))

    async def advance(self, timeout: float) -> bool:
        before, deadline = self.position, time.monotonic() + timeout
        while self.position == before and (left := deadline - time.monotonic()) > 0:
            await self.wait(left)
            await self.apply()
        return self.position != before

    async def latest_version(self) -> int:
        """Lists the pods if they are few, since an idle watch may take long to get that far."""
        if len(self.engine.records("Pod")) > QUICK_TO_LIST:
            try:
                version = await retried(self.reflectors["Pod"].latest_version)
            except ApiError as error:
                _log.warning("Listing every pod, for want of their latest version: %s", error)
            else:
                if version >= self.position:  # unless etcd was restored
                    return version
        await self.relist()
        return self.position

    async def relist(self) -> None:
        self.reflectors["Pod"].relist()
        wanted = self._pod_lists_received + 1
        while self._pod_lists_applied < wanted:
            await self.wait(1)
            await self.apply()

    def _mark(self, mark: _Mark) -> None:
        if mark.keys is not None:
            known = self.engine.records(mark.kind)  # which by now has all that were listed
            for key in known.keys() - mark.keys if len(known) > len(mark.keys) else ():
                self._change(mark.kind, key, None, 0)
            self._unlisted.discard(mark.kind)
            self._note_served(mark.kind, mark.version)
            if mark.kind == ResourceClaim.kind:
                self.claims.listed(mark.version, mark.newest)
        if mark.kind == "Pod":
            if mark.keys is not None:
                self._pod_lists_applied += 1
                self.listed_at = mark.version
                # Lower than before only if etcd was restored.
                self.watermark = min(max(self.watermark, mark.newest), mark.version)
            self.position = mark.version

    def _note_served(self, kind: str, version: int) -> None:
        served = version != ABSENT
        self.engine.set_served(kind, served=served, listed=version != UNKNOWN)
        if served:
            self._absent_at.pop(kind, None)
            self._watch_what_goes_with(kind)
        else:
            self._absent_at[kind] = time.monotonic()
        self._ever_synced = self.synced
        for uid in self._unsure.pop(kind, ()):
            if pod := self.gated.get(uid):
                self.track(pod)

    def _watch_what_goes_with(self, kind: str) -> None:
        for name, needed in self._needed.items():
            if not needed.is_set() and kind in self.reflectors[name].kind.only_with:
                needed.set()
                self.engine.set_served(name, served=False)  # until it has been listed
                if not self._ever_synced:
                    self._unlisted.add(name)

    def _names_a_kind_that_may_be_new(self, pod: Pod) -> bool:
        """A CRD and its first pods are often applied together, so such a pod waits for a look."""
        kind = pod.membership.kind if pod.membership else ""
        if kind not in self._absent_at or time.monotonic() - self._absent_at[kind] < _ABSENT_FOR:
            return False
        self._unsure.setdefault(kind, set()).add(pod.uid)
        self.reflectors[kind].look_again()
        return True

    def _change(self, kind: str, key: str, record: Record | None, version: int) -> None:
        old = self.engine.get(kind, key)
        if record is None:
            if old is not None:
                self.engine.delete(kind, key)
        elif record is not old:
            self.engine.apply(record)
        if kind == "Pod" and version:
            self.position = self.watermark = version
        elif kind == ResourceClaim.kind:
            self.claims.changed(key, version)
        if record is old:
            return
        if isinstance(old, Pod) and (record is None or record.uid != old.uid):
            self.track(old, gone=True)
        if isinstance(record, Pod):
            if record.membership and record.membership.size:
                self._watch_what_goes_with(record.membership.format)
            self.track(record)

    def preempted(self) -> list[tuple[Pod, float]]:
        """Those of `evicted` that a scheduler deleted. The others may have been drained."""
        return [(pod, left_at) for pod, left_at in self.evicted.values() if pod.preempted]

    def track(self, pod: Pod, *, gone: bool = False) -> None:
        """File the pod as pending, gated or neither."""
        waits = pod.scheduler_name in self._profiles and not (
            gone or pod.node_name or pod.terminating
        )
        is_victim = pod.preempted or pod.evicted_by_api
        if is_victim and (gone or pod.terminating) and pod.uid not in self.evicted:
            self.evicted[pod.uid] = (pod, time.time())
        elif gone:
            self.evicted.expire()  # or old victims would stay until the next one came
        known = self.pending.pop(pod.uid, None)
        if gated := self.gated.pop(pod.uid, None):
            self.engine.forget_gate(pod.uid)
        if (known or gated) and pod.bound_by_berth and self.on_bound:
            self.on_bound(pod)
        if waits and (
            self.engine.gate(pod) or (not known and self._names_a_kind_that_may_be_new(pod))
        ):
            self.gated[pod.uid] = pod
        elif waits:
            # Creation times are whole seconds, so they serve only for pods older than the watch.
            since = known[1] if known else time.time() if self.synced else pod.created
            self.pending[pod.uid] = (pod, since)
        if self.on_pod:
            self.on_pod(pod, gone)


def for_seconds(seconds: float) -> Callable[[], bool]:
    """For the engine's `keep_going`."""
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() < deadline


def intent_for(pod: Pod, node: str) -> Intent:
    return Intent(pod.namespace, pod.name, pod.uid, pod.resource_version, node)
