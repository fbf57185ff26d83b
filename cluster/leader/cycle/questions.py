"""Puts the engine's questions to extenders, while the cycle goes on with other pods.

Units that have the same extenders stand in one line, which is a side lane of activeQ, and one
question of a line is open at a time. The next unit is decided again when its turn comes, so it is
asked about the nodes that its predecessor has left, as in kube-scheduler. A waiting unit holds no
room, so a successor simply starts its attempt afresh.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping

from opentelemetry.trace import SpanKind

from cluster.extenders.verbs import Extenders
from cluster.kube.client import ApiError
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.observe.pod_trace import PodTrace
from cluster.queue.driver import Driver
from cluster.queue.lanes import FIRST
from cluster.queue.stages import Stage
from cluster.queue.units import Entry
from workers.engine import ErrorReply, NodesReply, Question, Reply
from workers.framework.extenders import binder_for
from workers.runtime.outage import describe

_log = logging.getLogger("berth")
_LINE = "extenders/"  # and their places in the configuration
_WATCH_PATIENCE = 1.0
_LOOK_EVERY = 0.002


class Questions:
    def __init__(
        self, services: Services, queue: Driver, extenders: Extenders, scope: Scope
    ) -> None:
        self.open: dict[str, Question] = {}  # by line
        self._cache = services.cache
        self._configured = services.settings.config.extenders
        self._queue = queue
        self._extenders = extenders
        self._scope = scope
        self._replies: dict[str, Reply] = {}  # by line

    def count_pods(self) -> int:
        """Those that wait for a reply, or for their turn to ask."""
        staged = self._queue.units.staged
        waiting = (*staged[Stage.PAUSED], *staged[Stage.ACTIVE]) if self._configured else ()
        return sum(len(entry.pods) for entry in waiting if entry.side_lane.startswith(_LINE))

    def ask(self, question: Question, entry: Entry, trace: PodTrace) -> None:
        line = _LINE + ",".join(str(self._configured.index(each)) for each in question.extenders)
        its_turn = entry.side_lane in (line, FIRST) or line not in self._queue.units.side_lanes
        if line in self.open or not its_turn:
            self._queue.line_up(entry, line)
            return
        self.open[line] = question
        self._queue.pause(entry, lambda: self.open.get(line) is question, line)
        self._scope.create_task(self._ask(line, question, trace))

    def deliver(self) -> None:
        """Between cycles: give the engine the replies, which ends their units' pause."""
        while self._replies:
            line, reply = self._replies.popitem()
            self._cache.engine.reply(self.open.pop(line), reply)

    # What the queue calls.

    def lane_for(self, entry: Entry) -> str:
        return ""  # only an attempt shows whether a unit needs to ask

    def allowance(self, lane: str, waiting: Mapping[str, int], count: int) -> int | None:
        return int(lane not in self.open) if lane.startswith(_LINE) else None

    async def _ask(self, line: str, question: Question, trace: PodTrace) -> None:
        started = time.time()
        try:
            reply = await self._extenders.answer(question)
            if isinstance(reply, NodesReply) and reply.passed:
                await self._see_changes(question)
        except Exception as error:  # a bug that one pod sets off must not end the term
            _log.exception("Asking the extenders about %s failed.", question.pod.key)
            reply = ErrorReply(f"internal error: {describe(error)}")
        trace.span(
            "extenders",
            started,
            time.time(),
            {"berth.feasible_nodes": len(question.nodes or question.candidates)},
            error=reply.message if isinstance(reply, ErrorReply) else "",
            kind=SpanKind.CLIENT,
        )
        self._replies[line] = reply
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
