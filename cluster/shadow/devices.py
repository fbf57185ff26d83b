"""A scheduler allocates a pod's claims before it binds the pod.

By then only one node can take the pod, and every bind would agree. So a bind is judged with those
allocations taken back.
"""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from cluster.shadow.timeline import Event, Timeline
from workers.engine import Engine
from workers.model import Pod
from workers.model.claims import ResourceClaim
from workers.model.kinds import DEVICE_KINDS

_NEEDED = ("DeviceClass", "ResourceSlice", "ResourceClaim")


class Allocations:
    """Those made for pods that are not bound yet."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._by_pod: dict[str, list[Event]] = {}

    def note(self, event: Event) -> None:
        """After the engine has applied it."""
        if isinstance(event.old, Pod) and (event.new is None or event.pending_since):
            self._by_pod.pop(event.old.uid, None)
        elif (uid := _allocated_for(event)) in self._engine.state.pods.pending:
            self._by_pod.setdefault(uid, []).append(event)

    def made_for(self, pod: Pod) -> list[Event]:
        return self._by_pod.get(pod.uid, [])

    def nodes(self, but_for: Pod) -> set[str]:
        """Where the other scheduler holds room for a pod that it has yet to bind."""
        others = (events for uid, events in self._by_pod.items() if uid != but_for.uid)
        return {event.node for events in others for event in events}

    def had_a_say(self, event: Event, pod: Pod, bind: Event) -> bool:
        """Whether a change to devices can have mattered to the pod's bind."""
        if not (pod.resource_claims or pod.spec.extended_requests):
            return False
        if event.kind != ResourceClaim.kind:
            return True
        if not _changes_allocation(event):
            return event.key in claims(pod) and getattr(event.new, "terminating", False)
        uid, state = _allocated_for(event), self._engine.state
        if uid and event.at > bind.at and uid not in state.pods.pending:
            return uid in state.cluster.pods.by_uid  # or else that pod came after the bind
        return uid != pod.uid

    @contextlib.contextmanager
    def taken_back(self, pod: Pod) -> Iterator[None]:
        known = (self._engine.get(ResourceClaim.kind, event.key) for event in self.made_for(pod))
        claims = [claim for claim in known if isinstance(claim, ResourceClaim)]
        for claim in claims:
            self._engine.apply(replace(claim, allocation=None, reserved_for=()))
        try:
            yield
        finally:
            for claim in claims:
                self._engine.apply(claim)


def claims(pod: Pod) -> list[str]:
    return [f"{pod.namespace}/{entry.claim_name}" for entry in pod.resource_claims]


def _allocated_for(event: Event) -> str:
    """If the event allocates a claim, the UID of the pod that it was done for."""
    claim = event.new
    if isinstance(claim, ResourceClaim) and claim.reserved_for and _changes_allocation(event):
        return claim.reserved_for[0].uid
    return ""


def _changes_allocation(event: Event) -> bool:
    before, after = (getattr(claim, "allocation", None) for claim in (event.old, event.new))
    return before != after


def unreadable(pod: Pod, timeline: Timeline) -> str:
    """What keeps a pod with claims from being judged, if anything does."""
    if pod.resource_claims or pod.extended_claim:
        for kind in _NEEDED:
            if not timeline.has_listed(kind):
                return f"its claims need {DEVICE_KINDS[kind].path}, which is absent or forbidden"
    return ""
