"""Faults one after another on an installation, each after the one before has healed."""

import statistics
import time
from collections.abc import Callable, Sequence

from kubernetes import client

from cluster.lab.audit import Audit, Result
from cluster.lab.chaos.installation import probes
from cluster.lab.chaos.installation.api import api_errors
from cluster.lab.chaos.installation.target import Target
from cluster.lab.chaos.rig import Report, Row
from cluster.lab.sandbox.errors import InputError, LabError
from cluster.lab.sandbox.waiting import WaitTimeoutError, wait_until

_PATIENCE = 300  # seconds; a new pod may have to pull its image
_WATCHED = 2  # seconds of binds after each fault
_CHANGE_LEADER = {"kill-leader", "freeze-leader", "disconnect-leader", "delete-leader", "step-down"}


class Run:
    def __init__(
        self,
        api: client.ApiClient,
        target: Target,
        scheduler: str,
        lease_namespace: str,
        tolerated: Sequence[str],
    ) -> None:
        self._api, self._target = api, target
        self._lease = scheduler, lease_namespace
        self._probes = probes.Probes(api, scheduler, tolerated)
        holder = self._holder()
        if holder not in target.replicas:
            # The kubeconfig is for another cluster, or the scheduler is another installation.
            raise InputError(
                f"the Lease {lease_namespace}/{scheduler} is held by {holder or 'nobody'}, "
                f"which is no replica of {target.name}"
            )
        if not target.is_whole():
            raise LabError(f"part of {target.name} is not ready, so nothing was broken")

    def plan(self, order: Sequence[str]) -> str:
        faults = self._target.faults
        return "\n".join(
            [
                f"On {self._target.name}:",
                *(
                    f"  {order.count(kind)} x {kind}: {faults[kind].__doc__}"
                    for kind in dict.fromkeys(order)
                ),
                f"A namespace and a PriorityClass named {self._probes.namespace} are created, and "
                "deleted afterwards.",
                f"{probes.PER_SECOND} pods a second come and go there. They "
                "request nothing, run nothing and preempt nothing.",
            ]
        )

    def execute(
        self, order: Sequence[str], audit: Audit, on_progress: Callable[[int, int], None]
    ) -> Report:
        """Ctrl-C, or a wait that runs out, ends the faults. The run is still audited."""
        failures, kind = [], "before any fault"
        on_progress(0, len(order))
        with self._probes.installed():
            try:
                with api_errors(), self._probes.running():
                    self._wait_for_a_bind(audit, "a first pod to be bound", 30)
                    for done, kind in enumerate(order, start=1):
                        self._inject(kind, audit)
                        on_progress(done, len(order))
            except LabError as error:
                failures.append(f"{kind}: {error}")
            except KeyboardInterrupt:
                failures.append("the run was interrupted")
            result = audit.finish(settle=5 if failures else 60)
        tables = {"Seconds to recover": _rows(result)} if result.faults else {}
        return Report(result, tables, failures)

    def _inject(self, kind: str, audit: Audit) -> None:
        def holder_among_replicas() -> str | None:
            holder = self._holder()
            return holder if holder in self._target.replicas else None

        leader = wait_until(holder_among_replicas, "a leader", _PATIENCE, 0.5)
        audit.mark(kind, f"{leader} led")
        with self._target.faults[kind](leader):
            if kind in _CHANGE_LEADER:
                wait_until(lambda: self._holder() not in (leader, ""), "a new leader", _PATIENCE)
            time.sleep(_WATCHED)
            self._wait_for_a_bind(audit, "a pod to be bound", _PATIENCE)
        wait_until(self._target.is_whole, "every part to be ready again", _PATIENCE, 0.5)

    def _wait_for_a_bind(self, audit: Audit, what: str, timeout: float) -> None:
        now, ours = time.time(), f"{self._probes.namespace}/"

        def bound() -> bool:
            return any(bind.at > now and bind.pod.startswith(ours) for bind in audit.binds())

        try:
            wait_until(bound, what, timeout, 0.25)
        except WaitTimeoutError as error:
            raise LabError(f"{error}: {self._probes.obstacle()}") from None

    def _holder(self) -> str:
        leases = client.CoordinationV1Api(self._api)
        lease = leases.read_namespaced_lease(*self._lease)
        return lease.spec.holder_identity or ""


def _rows(result: Result) -> list[Row]:
    rows: list[Row] = []
    for kind in dict.fromkeys(fault.kind for fault in result.faults):
        faults = [fault for fault in result.faults if fault.kind == kind]
        takeovers = [fault.takeover for fault in faults if fault.takeover is not None]
        pauses = [fault.pause for fault in faults if fault.pause is not None]
        rows.append(
            {
                "fault": kind,
                "times": len(faults),
                "to a new leader's first bind, p50": (
                    round(statistics.median(takeovers), 2) if takeovers else ""
                ),
                "longest pause between binds": round(max(pauses), 2) if pauses else "",
            }
        )
    return rows
