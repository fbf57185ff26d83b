"""Sends committed binds, and gives up the ones that fail.

The room stays reserved until the watch shows the pod changed, so a failure is answered by making
that change happen: a fence. Some binds cannot be fenced: those of a pod whose status a policy
locks, and every bind that an extender makes, since it binds by UID alone. While one of those is in
doubt, the only safe step is to ask for the same node again.
"""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from opentelemetry.trace import SpanKind

from cluster.coordination.commit_log import CommitLog, Intent
from cluster.extenders.client import ExtenderError
from cluster.extenders.verbs import Extenders
from cluster.kube.client import ApiError, retried
from cluster.leader.binding import doubt
from cluster.leader.binding.fencer import Fence, PodFencer
from cluster.leader.binding.window import Window
from cluster.leader.cache import intent_for
from cluster.leader.reporting.attempt import Attempt
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.leader.write_queue import WriteQueue
from cluster.observe.pod_spans import Attributes
from workers.framework.extenders import Extender, binder_for
from workers.model import Pod

_log = logging.getLogger("berth")
_SLOTS = 32
# A bind that a webhook holds keeps a seat of API Priority and Fairness, and by default the
# scheduler's priority level has 98. If slow binds had them all, every other request would wait.
_PER_NAMESPACE = 64
_BIND_ATTEMPTS = 3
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
        self,
        services: Services,
        log: CommitLog,
        window: Window,
        fencer: PodFencer,
        extenders: Extenders,
        scope: Scope,
    ) -> None:
        self.bindings: dict[str, Binding] = {}  # by pod UID, oldest first
        # When the API server said that a pod had changed, for those that the watch has yet to show.
        self.unseen: dict[str, float] = {}
        self.abandoned: deque[Binding] = deque()  # for the cycle to close
        self._writer = services.writer
        self._cache = services.cache
        self._metrics = services.metrics
        self._log = log
        self._window = window
        self._fencer = fencer
        self._events = services.events
        self._extenders = extenders
        self._configured = services.settings.config.extenders
        self._scope = scope
        self._queue = WriteQueue(scope, slots=_SLOTS, per_namespace=_PER_NAMESPACE)

    @property
    def has_extenders(self) -> bool:
        """A batch's size then says too little: an extender's line knows of no slow binds."""
        return bool(self._configured)

    def has_room_for(self, pod: Pod) -> bool:
        window = self._window
        free = window.free_for_delegated if self._delegates(pod) else window.free_for(pod.namespace)
        return free > 0 and not self._log.full

    def open(self, pod: Pod, node: str) -> None:
        """Put the pod's intent in the log, for the next commit."""
        if self._delegates(pod):
            self._log.add(intent_for(pod, node), delegated=True)
        else:
            self._window.open(intent_for(pod, node))

    def _delegates(self, pod: Pod) -> bool:
        return bool(self._configured and binder_for(pod, self._configured))

    def bind(self, attempt: Attempt) -> asyncio.Future[None]:
        """Only once the pod's intent is in the Lease."""
        intent = self._log.open[attempt.pod.uid]
        if intent.uid in self._log.delegated:
            binding = self.bindings[intent.uid] = Binding(intent, attempt, {}, delegated=True)
            return self._scope.create_task(self._bind(binding))
        annotations = annotations_for(attempt.pod, self._log.epoch, attempt.trace.id)
        binding = self.bindings[intent.uid] = Binding(intent, attempt, annotations)
        return self._queue.submit(
            intent.namespace, partial(self._bind, binding), partial(self._overdue, binding)
        )

    def inherit(self, intent: Intent) -> None:
        delegated = intent.uid in self._log.delegated
        self.bindings[intent.uid] = Binding(
            intent, None, {}, in_doubt_at=time.monotonic(), delegated=delegated
        )

    def give_up_inherited(self) -> None:
        for binding in self.bindings.values():
            if binding.attempt is None:
                self._scope.create_task(self._see_through(binding))

    def settle(self, uid: str) -> Binding | None:
        self.unseen.pop(uid, None)
        if binding := self.bindings.pop(uid, None):
            binding.settled = True
            self._window.closed(binding.intent)
        return binding

    # Sending

    async def _bind(self, binding: Binding) -> None:
        if binding.delegated:
            await self._ask_extender(binding)
        elif await self._try_to_bind(binding):
            return
        self._scope.create_task(self._see_through(binding))

    async def _ask_extender(self, binding: Binding) -> None:
        if binding.settled:
            return
        if extender := self._extender_for(binding):
            started, result = time.time(), "bound"
            try:
                await self._extenders.bind(extender, binding.intent)
            except ExtenderError as error:
                binding.error = f"binding rejected: {error}"
                result = "unknown" if error.in_doubt else "refused"
            self._note(binding, result, started, binding.error, {})
        if extender is None or (binding.error and extender.ignorable):
            binding.error = ""
            await self._try_to_bind(binding)

    def _extender_for(self, binding: Binding) -> Extender | None:
        """None also if the intent is from a leader with another configuration."""
        pod = self._cache.pod(binding.intent.key)
        return binder_for(pod, self._configured) if pod and binding.delegated else None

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
        # A delegated intent covers every version of the pod.
        intent = (
            binding.intent._replace(resource_version=0) if binding.delegated else binding.intent
        )
        started, result, status, message = time.time(), "bound", 201, ""
        try:
            await self._writer.bind(intent, binding.annotations, parent)
        except ApiError as error:
            status, message = error.status, str(error)
            refusal = "conflict" if status in (404, 409) else "refused"
            result = "unknown" if error.in_doubt else refusal
            raise
        finally:
            self._note(binding, result, started, message, {"http.response.status_code": status})
            if binding.attempt:
                self._metrics.extension_points.observe(
                    "Bind", binding.attempt.pod, time.time() - started, failed=bool(message)
                )

    def _note(
        self, binding: Binding, result: str, started: float, error: str, more: Attributes
    ) -> None:
        self._metrics.binds.labels(result).inc()
        # An extender that says yes may still bind later.
        if result == "unknown" or (result == "bound" and binding.delegated):
            binding.in_doubt_at = time.monotonic()
        if binding.attempt:
            attributes = {"k8s.node.name": binding.intent.node, **more}
            binding.attempt.trace.span(
                "bind", started, time.time(), attributes, error=error, kind=SpanKind.CLIENT
            )

    # Ending the doubt

    async def _see_through(self, binding: Binding) -> None:
        """After the first try, or a takeover, until the watch shows the intent closed."""
        if binding.delegated and binding.in_doubt_at is not None:
            await asyncio.sleep(doubt.FIRST_PAUSE)  # the watch will most likely show the pod bound
        async for _ in doubt.tries():
            if binding.settled:
                return
            stays_open = self._is_unbound if binding.delegated else self._resists_a_fence
            if await stays_open(binding) and not binding.settled:
                extender = self._extender_for(binding)
                timeout = extender.timeout if extender else 0
                if binding.error and not doubt.may_still_land(binding.in_doubt_at, timeout):
                    self._abandon(binding)
                    return
                await self._bind_again(binding)

    async def _resists_a_fence(self, binding: Binding) -> bool:
        fence = await self._fencer.fence(binding.intent, partial(self._overdue, binding))
        if fence is Fence.CHANGED:  # a proxy may have answered in the server's name, so go on
            self._expect_change(binding)
        elif fence is Fence.REFUSED and binding.intent.uid not in self.unseen:
            self._overdue(binding)
            return True
        return False

    async def _is_unbound(self, binding: Binding) -> bool:
        """By the API server's own word, since the watch may lag behind a bind."""
        pod = self._cache.pod(binding.intent.key)
        try:
            found = await self._extenders.objects.pod(pod) if pod else None
        except ApiError as error:
            _log.warning("Cannot tell whether %s is bound: %s", binding.intent.key, error)
            return False
        return found is not None and not found["spec"].get("nodeName")

    async def _bind_again(self, binding: Binding) -> None:
        """It is safe, since the room is held for this very bind."""
        intent, binding.error = binding.intent, ""
        if problem := self._cache.engine.recheck(intent.uid):
            binding.error = f"the pod no longer fits {intent.node}: {problem}"
        else:
            _log.info("%s is still unbound. Binding it to %s again.", intent.key, intent.node)
            if binding.delegated:
                await self._ask_extender(binding)
            else:
                await self._queue.submit(intent.namespace, partial(self._try_to_bind, binding))
        if binding.error and not binding.settled and (pod := self._cache.pod(intent.key)):
            note = f"Keeps its room on {intent.node}, since an earlier bind may yet land"
            _log.warning("%s: %s: %s", intent.key, note, binding.error)
            self._events.waiting(pod, f"{note}: {binding.error}")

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
