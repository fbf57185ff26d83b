"""Runs every check of a bind or an eviction over a history, and says how far they reached."""

from collections.abc import Callable, Collection, Iterator

from cluster.lab.audit import on_node
from cluster.lab.audit.between_pods import BetweenPods
from cluster.lab.audit.devices import DeviceChecks
from cluster.lab.audit.history import NEVER, History
from cluster.lab.audit.moves import Moves
from cluster.lab.audit.profiles import DEFAULT, Profiles
from cluster.lab.audit.queue_limits import QueueBinds
from cluster.lab.audit.quotas import QuotaBinds
from cluster.lab.audit.reclaims import Reclaims
from cluster.lab.audit.result import Check, Violation, counted
from cluster.lab.audit.stays import Decision, Placements

_APPLIES: dict[Check, Callable[[Decision], object]] = {
    Check.CAPACITY: lambda decision: True,
    Check.HOST_PORTS: lambda decision: decision.stay.pod.ports,
    Check.VOLUME_LIMITS: lambda decision: decision.stay.pod.claims,
    Check.NODE_RULES: lambda decision: decision.watched,
    Check.ANTI_AFFINITY: lambda decision: True,
    Check.SKEW: lambda decision: decision.ordered and decision.stay.pod.rules.spread,
    Check.AFFINITY: lambda decision: decision.ordered and decision.stay.pod.rules.affinity,
}


class BindChecks:
    """Judges the binds up to resourceVersion `horizon`, as far as every watch is known to reach."""

    def __init__(
        self,
        history: History,
        schedulers: Collection[str],
        lag: float,
        horizon: int = NEVER,
        configured: Profiles | None = None,
    ) -> None:
        self._history = history
        profiles = dict.fromkeys(schedulers, DEFAULT) | dict(configured or {})
        placements = Placements(history, profiles, lag)
        placements.decisions = decisions = [
            decision for decision in placements.decisions if decision.stay.start <= horizon
        ]
        logged = [decision for decision in decisions if self._must_be_logged(decision)]
        quotas = QuotaBinds(history, placements)
        devices = DeviceChecks(history)
        queues, moves = QueueBinds(history, placements), Moves(history, lag)
        reclaims = Reclaims(history, placements, profiles, lag)
        found = [
            *on_node.check_binds(history, placements),
            *BetweenPods(history, placements).check_binds(),
            *quotas.check_binds(),
            *queues.check_binds(),
            *reclaims.check(),
            *moves.check(),
            *devices.check_allocations(),
            *devices.check_binds(decisions),
            *self._unlogged(logged),
        ]
        # Two pods that avoid each other are one mistake, not one for each direction.
        once = {(each.check, each.subject, each.at): each for each in reversed(found)}
        self.violations = sorted(once.values(), key=lambda each: (each.at, each.check))

        scopes = _APPLIES | {Check.QUOTA: quotas.applies, Check.CLAIMS: devices.applies}
        self.judged = {
            check: sum(
                bool(applies(decision)) and check not in decision.profile.unchecked
                for decision in decisions
            )
            for check, applies in scopes.items()
        }
        self.judged[Check.COMMIT_LOG] = len(logged)
        self.judged[Check.DEVICES] = devices.allocations
        self.judged[Check.QUEUE_LIMIT] = queues.judged
        self.judged[Check.RECLAIM] = reclaims.judged
        self.judged[Check.MOVES] = moves.judged
        self.notes = []
        if unordered := sum(
            bool(decision.stay.pod.rules.spread or decision.stay.pod.rules.affinity)
            for decision in decisions
            if not decision.ordered
        ):
            self.notes.append(
                f"Skew and affinity were not checked for {counted(unordered, 'bind')}: "
                "the recorded commit log does not show what was decided before them."
            )
        if not history.lease.versions and any(d.stay.pod.epoch is not None for d in decisions):
            self.notes.append("No Lease was found. Check --scheduler-name and --lease-namespace.")

    def _must_be_logged(self, decision: Decision) -> bool:
        """Berth made the bind, and the audit saw every write of the Lease that could name it."""
        lease, stay = self._history.lease, decision.stay
        if not (lease.versions and decision.watched and stay.pod.epoch is not None):
            return False
        # An intent that was open at the first list is in it, however old.
        began = lease.blind[0].end
        return stay.start > began and not lease.is_blind(max(decision.view.pods, began), stay.start)

    def _unlogged(self, decisions: list[Decision]) -> Iterator[Violation]:
        for decision in decisions:
            if decision.stay.order == NEVER or decision.view.taken > decision.stay.start:
                yield on_node.violation(Check.COMMIT_LOG, decision, "no intent had announced it")
