"""Notices that pods wait while nothing is decided, and names the cause.

The check is on the symptom, so it also catches causes that nobody has thought of. A leader judges
by its queues. A standby repeats the leader's finding, and with no leader judges by the pods.
Either way the clock runs on through a change of leader.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from cluster.coordination.view import Stall
from cluster.leader.services import Services
from cluster.leader.term import Term
from cluster.observe.health import Health
from cluster.queue.stages import Stage
from cluster.replica.api_monitor import ApiMonitor
from cluster.replica.leadership import Leadership
from cluster.replica.presence import Presence
from workers.model import Pod

_log = logging.getLogger("berth")
_LOOK_EVERY = 0.5
_REMIND_EVERY = 60.0


class StallDetector:
    def __init__(
        self,
        services: Services,
        health: Health,
        presence: Presence,
        leadership: Leadership,
        api: ApiMonitor,
        current_term: Callable[[], Term | None],
    ) -> None:
        self.wait: Stall | None = None  # however short
        self._services = services
        self._health = health
        self._presence = presence
        self._leadership = leadership
        self._api = api
        self._current_term = current_term
        self._since: float | None = None
        self._decided_at = 0.0
        self._untried: set[str] = set()
        self._reported_at: float | None = None

    def stall(self) -> Stall | None:
        """For any thread, since a loop that is stuck cannot say so."""
        limit = self._services.settings.stall_after
        silence = time.monotonic() - self._health.ticked_at
        if silence >= limit:
            return Stall("loop", "its event loop is stuck", silence)
        wait = self.wait
        return wait if wait and wait.seconds >= limit else None

    def term_began(self, term: Term) -> None:
        self._decided_at = term.decided_at  # which is no decision yet

    async def run(self) -> None:
        while True:
            now = time.monotonic()
            term = self._current_term()
            self.wait = self._as_leader(term, now) if term else self._as_standby(now)
            self._report(now)
            await asyncio.sleep(_LOOK_EVERY)

    def _as_leader(self, term: Term, now: float) -> Stall | None:
        decided, self._decided_at = term.decided_at != self._decided_at, term.decided_at
        if decided or not self._pods_wait_for(term):
            self._since = None
            return None
        self._since = self._since or now
        return Stall(*self._leaders_cause(term), now - self._since)

    def _pods_wait_for(self, term: Term) -> bool:
        if self._api.stale_watches.get("Pod") or term.writing_since:
            return True  # it sees no new pods meanwhile, so it has to assume so
        return bool(
            term.pods_in[Stage.ACTIVE] or term.pods_in[Stage.DECIDING] or term.pods_in[Stage.PAUSED]
        )

    def _leaders_cause(self, term: Term) -> tuple[str, str]:
        services = self._services
        waiting = f"the leader is waiting on {term.waiting_on}"
        if term.writing_since or not term.claimed:
            return "lease", _with_detail(waiting, services.api_outage.cause)
        if stale := [kind for kind, seconds in self._api.stale_watches.items() if seconds]:
            failing = f"the leader's watch of {stale[0]} objects is failing or silent"
            return "watch", _with_detail(failing, services.api_outage.cause)
        if not term.waiting_on and term.pods_in[Stage.PAUSED]:
            asked = (e.url_prefix for q in term.parts.questions.open.values() for e in q.extenders)
            whom = ", ".join(dict.fromkeys(asked)) or "an extender"
            return "answer", f"the leader is waiting on an answer from {whom}"
        if not term.waiting_on:
            return "unknown", "the leader knows of no cause; try berth step-down"
        # A term has no open intents until it has caught up.
        return "window" if term.log.open else "takeover", waiting

    def _as_standby(self, now: float) -> Stall | None:
        leader = self._presence.leader or self._leadership.leader
        if leader and self._api.lease_holder in (None, leader.id):
            self._untried = set()
            self._since = now - leader.wait.seconds if leader.wait else None
            return leader.wait
        if not self._pods_wait_untried():
            self._since = None
            return None
        self._since = self._since or now
        if leader and leader.wait:
            return Stall(leader.wait.kind, leader.wait.cause, now - self._since)
        return Stall(*self._standbys_cause(), now - self._since)

    def _pods_wait_untried(self) -> bool:
        """Whether some pods have had no verdict, and none has got one since the last look."""
        cache = self._services.cache
        if not cache.synced or self._api.stale_watches.get("Pod"):
            return True  # it cannot see the pods, so it has to assume so
        before = self._untried
        self._untried = {pod.key for pod, _ in cache.pending.values() if not _has_verdict(pod)}
        changed = (cache.pod(key) for key in before - self._untried)
        return bool(self._untried) and not any(pod and _has_verdict(pod) for pod in changed)

    def _standbys_cause(self) -> tuple[str, str]:
        services, holder = self._services, self._presence.lock_holder
        if holder and self._presence.leader:
            return "no_leader", (
                f"{holder} holds the lock but not this cluster's Lease; "
                "does it serve another cluster, or another --lease-namespace?"
            )
        if holder:
            return "no_leader", f"{holder} holds the lock but is silent"
        if unready := self._health.unready():
            return "watch", _with_detail(f"no replica leads: {unready}", services.api_outage.cause)
        if self._health.barred:
            return "barred", f"no replica will lead while {self._health.barred}"
        if services.redis_outage.ongoing and not self._health.doubt():
            return (
                "redis",
                f"no leader has been elected without Redis: {services.redis_outage.cause}",
            )
        return "no_leader", _with_detail("no replica leads", self._health.doubt() or "")

    def _report(self, now: float) -> None:
        stall = self.stall()
        if stall and (self._reported_at is None or now - self._reported_at > _REMIND_EVERY):
            self._reported_at = now
            _log.error("Nothing has been decided for %.0f s: %s.", stall.seconds, stall.cause)
        elif not stall and self._reported_at is not None:
            self._reported_at = None
            _log.info("The stall is over.")


def _has_verdict(pod: Pod) -> bool:
    condition = pod.scheduled_condition
    # A pod whose gates were lifted keeps the API server's condition until it is first tried.
    return bool(pod.node_name or (condition and condition.reason != "SchedulingGated"))


def _with_detail(text: str, detail: str) -> str:
    return f"{text} ({detail:.300})" if detail else text
