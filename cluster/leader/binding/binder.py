"""Sends committed binds, and gives up the ones that fail.

The room stays reserved until the watch shows the pod changed, so a failure is answered by making
that change happen: a fence. Only the intent of a pod that cannot be fenced ends any other way.
"""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from opentelemetry.trace import SpanKind

from cluster.coordination.commit_log import Intent
from cluster.extenders.verbs import Extenders
from cluster.kube.client import ApiError, retried
from cluster.leader.binding import fencer
from cluster.leader.binding.delegated_binds import DelegatedBinds
from cluster.leader.binding.fencer import Fence, Fencer
from cluster.leader.binding.window import Window
from cluster.leader.reporting.attempt import Attempt
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.leader.write_queue import WriteQueue
from workers.model import Pod

_log = logging.getLogger("berth")
_SLOTS = 32
_BIND_ATTEMPTS = 3
_LONGEST_PAUSE = 10.0
_ANNOTATION_LIMIT = 256 * 1024


@dataclass(slots=True)
class Binding:
    intent: Intent
    attempt: Attempt | None  # None if an earlier leader made the intent
    annotations: dict[str, str]
    opened: float = field(default_factory=time.monotonic)
    # When a bind last went without a clear answer, so that it may still take effect.
    in_doubt_at: float | None = None
    delegated: bool = False
    error: str = ""
    settled: bool = False


def annotations_for(pod: Pod, epoch: int, trace_id: str) -> dict[str, str]:
    """None where they do not fit. A bind is not held to the limit, but every later update is."""
    annotations = {"berth/epoch": str(epoch), "berth/trace-id": trace_id}
    size = sum(len(key) + len(value) for key, value in annotations.items())
    return annotations if pod.annotation_bytes + size <= _ANNOTATION_LIMIT else {}


class Binder:
    def __init__(
        self, services: Services, window: Window, fencer: Fencer, extenders: Extenders, scope: Scope
    ) -> None:
        self.bindings: dict[str, Binding] = {}  # by pod UID, oldest first
        # When the API server said that a pod had changed, for those that the watch has yet to show.
        self.unseen: dict[str, float] = {}
        self.abandoned: deque[Binding] = deque()  # for the cycle to close
        self._writer = services.writer
        self._cache = services.cache
        self._metrics = services.metrics
        self._window = window
        self._fencer = fencer
        self._delegated = DelegatedBinds(services, extenders)
        self._scope = scope
        per_namespace = max(_SLOTS, window.largest_allowance)
        self._queue = WriteQueue(scope, slots=_SLOTS, per_namespace=per_namespace)

    def bind(
        self, intent: Intent, attempt: Attempt, epoch: int, *, delegated: bool
    ) -> asyncio.Future[None]:
        """Only for an intent that is in the Lease."""
        if delegated:
            binding = self.bindings[intent.uid] = Binding(intent, attempt, {}, delegated=True)
            return self._scope.create_task(self._delegate(binding))
        annotations = annotations_for(attempt.pod, epoch, attempt.trace.id)
        binding = self.bindings[intent.uid] = Binding(intent, attempt, annotations)
        return self._queue.submit(
            intent.namespace, partial(self._bind, binding), partial(self._overdue, binding)
        )

    def inherit(self, intent: Intent, *, delegated: bool) -> None:
        self.bindings[intent.uid] = Binding(
            intent, None, {}, in_doubt_at=time.monotonic(), delegated=delegated
        )

    def give_up_inherited(self) -> None:
        for binding in self.bindings.values():
            if binding.attempt is None:
                end = self._see_through if binding.delegated else self._give_up
                self._scope.create_task(end(binding))

    def settle(self, uid: str) -> Binding | None:
        self.unseen.pop(uid, None)
        if binding := self.bindings.pop(uid, None):
            binding.settled = True
            self._window.closed(binding.intent)
        return binding

    async def _delegate(self, binding: Binding) -> None:
        await self._delegated.send(binding)
        self._scope.create_task(self._see_through(binding))

    async def _see_through(self, binding: Binding) -> None:
        if not await self._delegated.see_through(binding):
            self._abandon(binding)

    async def _bind(self, binding: Binding) -> None:
        if not await self._try_to_bind(binding):
            self._scope.create_task(self._give_up(binding))

    async def _try_to_bind(self, binding: Binding) -> bool:
        try:
            await retried(self._send, binding, attempts=_BIND_ATTEMPTS)
        except ApiError as error:
            if error.moved_on:
                self._expect_change(binding)
                return False
            if binding.annotations and not error.transient:
                binding.annotations = {}  # they may be all that a policy objects to
                return await self._try_to_bind(binding)
            binding.error = f'running Bind plugin "DefaultBinder": {error}'
            return False
        self._expect_change(binding)
        return True

    async def _send(self, binding: Binding) -> None:
        if binding.settled:
            return
        trace = binding.attempt.trace if binding.attempt else None
        parent = trace.traceparent(busy=self._queue.busy) if trace else ""
        started, status, message = time.time(), 201, ""
        try:
            await self._writer.bind(binding.intent, binding.annotations, parent)
        except ApiError as error:
            status, message = error.status, str(error)
            if _result(status) == "unknown":
                binding.in_doubt_at = time.monotonic()
            raise
        finally:
            self._metrics.binds.labels(_result(status)).inc()
            if binding.attempt:
                self._metrics.extension_points.observe(
                    "Bind", binding.attempt.pod, time.time() - started, failed=bool(message)
                )
            if trace:
                trace.span(
                    "bind",
                    started,
                    time.time(),
                    {"k8s.node.name": binding.intent.node, "http.response.status_code": status},
                    error=message,
                    kind=SpanKind.CLIENT,
                )

    async def _give_up(self, binding: Binding) -> None:
        pause = 0.1
        while not binding.settled:
            fence = await self._fencer.fence(binding.intent, partial(self._overdue, binding))
            if fence is Fence.CHANGED:
                self._expect_change(binding)
                pause = max(pause, 1.0)  # a proxy may have answered in the server's name
            elif fence is Fence.REFUSED and self._is_open_question(binding):
                self._overdue(binding)
                if _no_bind_can_land(binding):
                    self._abandon(binding)
                    return
                await self._bind_again(binding)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _is_open_question(self, binding: Binding) -> bool:
        """Neither the watch nor the API server has said that the pod changed."""
        return not binding.settled and binding.intent.uid not in self.unseen

    async def _bind_again(self, binding: Binding) -> None:
        """The one safe way to end the doubt without a fence: the room is held for this bind."""
        intent = binding.intent
        if self._cache.engine.recheck(intent.uid) is None:
            await self._queue.submit(intent.namespace, partial(self._try_to_bind, binding))

    def _abandon(self, binding: Binding) -> None:
        if binding.in_doubt_at is not None:
            _log.error(
                "Freeing the room of %s on %s after %.0f s without a fence. If its bind is still "
                "on its way, it can overcommit that node.",
                binding.intent.key,
                binding.intent.node,
                time.monotonic() - binding.in_doubt_at,
            )
        self.abandoned.append(binding)
        self._cache.interrupt_wait()

    def _overdue(self, binding: Binding) -> None:
        if not binding.settled:
            self._window.mark_overdue(binding.intent)
            self._cache.interrupt_wait()  # the window may have room again

    def _expect_change(self, binding: Binding) -> None:
        if not binding.settled:
            self.unseen.setdefault(binding.intent.uid, time.monotonic())


def _no_bind_can_land(binding: Binding) -> bool:
    """Every bind was refused outright, or the last that was not has had its time."""
    since = binding.in_doubt_at
    return since is None or time.monotonic() - since > fencer.WAIT_FOR_LATE_BINDS


def _result(status: int) -> str:
    if status == 201:
        return "bound"
    if status in (404, 409):
        return "conflict"
    return "unknown" if status in (0, 408) or status >= 500 else "refused"
