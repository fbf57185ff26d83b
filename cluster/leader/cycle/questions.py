"""Puts the engine's questions to extenders, while the cycle goes on with other pods.

Pods that have the same extenders stand in one line, and one question of a line is open at a time.
The next pod is decided again when its turn comes, so it is asked about the nodes that its
predecessor has left, as in kube-scheduler. A waiting pod holds no room, and is in flight in Redis:
a successor simply starts its attempt afresh.
"""

import asyncio
import contextlib
import heapq
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace
from opentelemetry.trace import SpanKind

from cluster.coordination.queues import History, ticket_for
from cluster.extenders.verbs import Extenders
from cluster.kube.client import ApiError
from cluster.leader.reporting.attempt import Attempt
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from workers.engine import ErrorReply, NodesReply, Question, Reply
from workers.framework.extenders import Extender, binder_for
from workers.runtime.outage import describe

_log = logging.getLogger("berth")
_WATCH_PATIENCE = 1.0
_LOOK_EVERY = 0.002


@dataclass(slots=True)
class _Line:
    asking: Sequence[str] = ()  # the UID of a pod, or those of a group
    replied: tuple[Question, Reply] | None = None
    waiting: list[tuple[str, list[str]]] = field(default_factory=list)  # a heap of ticket and UIDs

    @property
    def can_move(self) -> bool:
        return bool(self.replied or (self.waiting and not self.asking))


class Questions:
    def __init__(self, services: Services, extenders: Extenders, scope: Scope) -> None:
        self.pods: dict[str, History] = {}  # by UID, those that wait for a reply or for their turn
        self._cache = services.cache
        self._configured = services.settings.config.extenders
        self._extenders = extenders
        self._scope = scope
        self._lines: defaultdict[tuple[Extender, ...], _Line] = defaultdict(_Line)
        self._called: set[str] = set()  # the UIDs that `due` last returned

    @property
    def any_due(self) -> bool:
        return any(line.can_move for line in self._lines.values())

    def ask(self, question: Question, attempts: Sequence[Attempt]) -> None:
        """The attempts, of one pod or one group, go on when `due` returns them."""
        for attempt in attempts:
            history = attempt.history
            self.pods[attempt.pod.uid] = replace(history, attempts=history.attempts - 1)
        line, uids = self._lines[question.extenders], [attempt.pod.uid for attempt in attempts]
        if line.asking or (line.waiting and self._called.isdisjoint(uids)):
            heapq.heappush(line.waiting, (ticket_for(attempts[0].pod), uids))
        else:
            line.asking = uids
            about = next(each for each in attempts if each.pod.uid == question.pod.uid)
            self._scope.create_task(self._ask(line, question, about))

    def due(self) -> list[tuple[str, History]]:
        """Between cycles: the pods that have their reply, each followed by the next in its line."""
        due: list[tuple[str, History]] = []
        for line in self._lines.values():
            if line.replied:
                self._cache.engine.reply(*line.replied)
                due += self._take(line.asking)
                line.asking, line.replied = (), None
            while line.waiting and not line.asking:
                if taken := self._take(heapq.heappop(line.waiting)[1]):
                    due += taken
                    break
        self._called = {uid for uid, _ in due}
        return due

    def _take(self, uids: Sequence[str]) -> list[tuple[str, History]]:
        """Those that have not left since."""
        return [(uid, self.pods.pop(uid)) for uid in uids if uid in self.pods]

    async def _ask(self, line: _Line, question: Question, attempt: Attempt) -> None:
        started = time.time()
        try:
            reply = await self._extenders.answer(question)
            if isinstance(reply, NodesReply) and reply.passed:
                await self._see_changes(question)
        except Exception as error:  # a bug that one pod sets off must not end the term
            _log.exception("Asking the extenders about %s failed.", question.pod.key)
            reply = ErrorReply(f"internal error: {describe(error)}")
        attempt.trace.span(
            "extenders",
            started,
            time.time(),
            {"berth.feasible_nodes": len(question.nodes or question.candidates)},
            error=reply.message if isinstance(reply, ErrorReply) else "",
            kind=SpanKind.CLIENT,
        )
        line.replied = (question, reply)
        self._cache.interrupt_wait()

    async def _see_changes(self, question: Question) -> None:
        """A filter may annotate the pod, and Berth's own bind names the version that it has seen.

        Without this wait the bind could fail each time, and each retry would annotate anew.
        """
        pod = question.pod
        if binder_for(pod, self._configured):
            return
        with contextlib.suppress(ApiError, TimeoutError):  # at worst, the pod is tried again
            async with asyncio.timeout(_WATCH_PATIENCE):
                if found := await self._extenders.objects.pod(pod):
                    version = int(found["metadata"]["resourceVersion"])
                    while (seen := self._cache.pod(pod.key)) and seen.resource_version < version:  # noqa: ASYNC110
                        await asyncio.sleep(_LOOK_EVERY)
