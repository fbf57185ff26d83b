"""Sends committed binds, and gives up the ones that fail.

No reply closes an intent. Whatever happens here, the room stays reserved until the watch shows
the pod changed, so all that a failure can do is to make that change happen.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, field

from opentelemetry.trace import SpanKind

from cluster.coordination.commit_log import Intent
from cluster.kube import writes
from cluster.kube.client import ApiClient, ApiError, retried
from cluster.leader.attempt import Attempt
from cluster.leader.scope import Scope
from cluster.observe.metrics import Metrics

_log = logging.getLogger("berth")
_BINDS_AT_ONCE = 32
_FENCES_AT_ONCE = 8  # few, so that a takeover's own binds go first
_BIND_ATTEMPTS = 3


@dataclass(slots=True)
class Binding:
    intent: Intent
    attempt: Attempt | None  # None if an earlier leader made the intent
    opened: float = field(default_factory=time.monotonic)
    error: str = ""
    settled: bool = False


class Binder:
    def __init__(self, client: ApiClient, metrics: Metrics, scope: Scope) -> None:
        self.bindings: dict[str, Binding] = {}  # by pod UID, oldest first
        self.inherited = 0
        # When the API server said that a pod had changed, for those that the watch has yet to show.
        self.unseen: dict[str, float] = {}
        self._client = client
        self._metrics = metrics
        self._scope = scope
        self._bind_slots = asyncio.Semaphore(_BINDS_AT_ONCE)
        self._fence_slots = asyncio.Semaphore(_FENCES_AT_ONCE)

    def bind(self, intent: Intent, attempt: Attempt, epoch: int) -> asyncio.Task[None]:
        """Only for an intent that is in the Lease."""
        binding = self.bindings[intent.uid] = Binding(intent, attempt)
        return self._scope.create_task(self._bind(binding, attempt, epoch))

    def inherit(self, intent: Intent) -> None:
        self.bindings[intent.uid] = Binding(intent, None)
        self.inherited += 1

    def give_up_inherited(self) -> None:
        for binding in self.bindings.values():
            if binding.attempt is None:
                self._scope.create_task(self._give_up(binding))

    def settle(self, uid: str) -> Binding | None:
        self.unseen.pop(uid, None)
        if binding := self.bindings.pop(uid, None):
            binding.settled = True
            self.inherited -= binding.attempt is None
        return binding

    async def _bind(self, binding: Binding, attempt: Attempt, epoch: int) -> None:
        annotations = {"berth/epoch": str(epoch), "berth/trace-id": attempt.trace.id}
        try:
            await retried(self._send, binding, attempt, annotations, attempts=_BIND_ATTEMPTS)
        except ApiError as error:
            if not error.moved_on:
                binding.error = f'running Bind plugin "DefaultBinder": {error}'
            self._scope.create_task(self._give_up(binding))
        else:
            self._expect(binding)

    async def _send(self, binding: Binding, attempt: Attempt, annotations: dict[str, str]) -> None:
        async with self._bind_slots:
            if binding.settled:
                return
            started, status, message = time.time(), 201, ""
            parent = attempt.trace.traceparent(busy=self._bind_slots.locked())
            try:
                await writes.bind(self._client, binding.intent, annotations, parent)
            except ApiError as error:
                status, message = error.status, str(error)
                raise
            finally:
                self._metrics.binds.labels(_result(status)).inc()
                attempt.trace.span(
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
            try:
                await retried(self._fence, binding)
            except ApiError as error:
                if not error.moved_on:
                    _log.warning("Cannot give up the bind of %s: %s", binding.intent.key, error)
                    await asyncio.sleep(pause := min(pause * 2, 10))
                    continue
            self._expect(binding)
            # A webhook may have undone the patch, or a proxy answered in the server's name.
            await asyncio.sleep(pause := min(max(pause * 2, 1), 10))

    async def _fence(self, binding: Binding) -> None:
        async with self._fence_slots:
            if not binding.settled:
                await writes.fence(self._client, binding.intent)

    def _expect(self, binding: Binding) -> None:
        if not binding.settled:
            self.unseen.setdefault(binding.intent.uid, time.monotonic())


def _result(status: int) -> str:
    if status == 201:
        return "bound"
    if status in (404, 409):
        return "conflict"
    return "unknown" if status == 0 or status >= 500 else "refused"
