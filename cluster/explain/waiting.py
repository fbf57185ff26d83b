"""What a pod waits for when it is not waiting for a node: a volume, or its bind."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from cluster.coordination.queues import RecordedDecision
from cluster.explain.section import Section, duration, some
from workers.model import PersistentVolume, PersistentVolumeClaim, Pod, Record, StorageClass

Lookup = Callable[[str, str], Record | None]
"""Finds an object by its kind and key."""
_NO_PROVISIONER = "kubernetes.io/no-provisioner"
_BIND = "its bind to complete"


class UnboundClaim(Struct, frozen=True):
    key: str
    storage_class: str
    provisioner: str
    """Empty if the claim needs a volume that exists already."""
    selected_node: str
    class_is_missing: bool


class Waiting(Struct, frozen=True, kw_only=True):
    node: str
    """Empty if no node can be chosen before the claims are bound."""
    holds_room: bool
    claims: tuple[UnboundClaim, ...]
    waiting_for: str
    since: float
    since_is_exact: bool
    """If not, the pod began to wait at some time after `since`."""
    member: str = ""
    """The key of the member of its gang that holds it back. `claims` are then that pod's."""


class GangWaits:
    """No member of a gang is bound until all can be, so one member's wait is the others' too."""

    def __init__(self, waits: Iterable[tuple[Pod, Waiting | None]] = ()) -> None:
        """`waits` are those of the pods that hold room."""
        self._unready: dict[tuple[str, str], tuple[str, Waiting]] = {}
        for pod, waiting in sorted(waits, key=lambda pair: pair[0].key):
            if (gang := pod.membership) and waiting and waiting.waiting_for != _BIND:
                self._unready.setdefault((gang.kind, gang.key), (pod.key, waiting))

    def explained(self, pod: Pod, own: Waiting | None) -> Waiting | None:
        gang = pod.membership
        unready = gang and self._unready.get((gang.kind, gang.key))
        if not (unready and own and own.waiting_for == _BIND):
            return own
        key, its = unready
        what = f"{key}, of the same gang, which waits for {its.waiting_for}"
        return replace(own, member=key, claims=its.claims, waiting_for=what)


def waiting_of(
    pod: Pod,
    find: Lookup,
    held_on: str,
    decision: RecordedDecision | None,
    selected_at: Mapping[str, float] | None = None,
) -> Waiting | None:
    """`held_on` is the node on which the leader holds room for the pod, if it does.

    `selected_at` has, by claim, the time at which its node was selected, where that is known.
    """
    claims = tuple(_unbound_claims(pod, find, has_node=bool(held_on)))
    if not (claims or held_on):
        return None
    times = [selected_at[c.key] for c in claims if selected_at and c.key in selected_at]
    if decision and decision.waiting_since:
        since, is_exact = decision.waiting_since, True
    elif decision and not claims:
        since, is_exact = decision.at, True
    elif times:
        # The claim may be older than the pod, and may have had its node chosen for another.
        since, is_exact = max(min(times), pod.created), True
    else:
        since, is_exact = pod.created, False
    described = some([_describe(claim) for claim in claims], shown=3) or _BIND
    return Waiting(
        node=held_on or next((claim.selected_node for claim in claims if claim.selected_node), ""),
        holds_room=bool(held_on),
        claims=claims,
        waiting_for=decision.waiting_for if decision and decision.waiting_for else described,
        since=since,
        since_is_exact=is_exact,
    )


def _claims(pod: Pod, find: Lookup) -> Iterator[PersistentVolumeClaim]:
    for name in pod.claim_names():
        claim = find(PersistentVolumeClaim.kind, f"{pod.namespace}/{name}")
        if isinstance(claim, PersistentVolumeClaim):
            yield claim


def _unbound_claims(pod: Pod, find: Lookup, *, has_node: bool) -> Iterator[UnboundClaim]:
    """Those that wait for something other than the scheduler."""
    for claim in _claims(pod, find):
        storage_class = find(StorageClass.kind, claim.storage_class)
        provisioner, waits_for_node = "", False
        if isinstance(storage_class, StorageClass):
            waits_for_node = storage_class.waits_for_consumer and not claim.selected_node
            if storage_class.provisioner != _NO_PROVISIONER and not claim.volume_name:
                provisioner = storage_class.provisioner
        if not claim.bound and (has_node or not waits_for_node):
            missing = bool(claim.storage_class) and storage_class is None
            yield UnboundClaim(
                claim.key, claim.storage_class, provisioner, claim.selected_node, missing
            )


def _describe(claim: UnboundClaim) -> str:
    if claim.provisioner:
        return f"the provisioner {claim.provisioner} to make a volume for the claim {claim.key}"
    missing = f" (there is no StorageClass {claim.storage_class})" if claim.class_is_missing else ""
    return f"the claim {claim.key} to be bound to a volume{missing}"


def section(waiting: Waiting, now: float) -> Section:
    waited = f"{'' if waiting.since_is_exact else 'up to '}{duration(now - waiting.since)}"
    lines = [f"For {waited}, it has been waiting for: {waiting.waiting_for}."]
    if waiting.holds_room:
        lines.append(f"The leader has chosen {waiting.node}, and holds room for it there.")
    elif waiting.node:
        lines.append(f"Its volume was asked for on {waiting.node}, so it can go nowhere else.")
    if waiting.claims:
        claim = waiting.claims[0]
        namespace, _, name = claim.key.partition("/")
        check = (
            f"Check that {claim.provisioner} is running, and see" if claim.provisioner else "See"
        )
        lines.append(f"{check} the claim's events: kubectl describe pvc -n {namespace} {name}")
    return Section("Waiting", lines)


def volume_ties(pod: Pod, find: Lookup) -> Iterator[str]:
    """A sentence for each volume that only some nodes can reach."""
    for claim in _claims(pod, find):
        volume = find(PersistentVolume.kind, claim.volume_name)
        if isinstance(volume, PersistentVolume) and volume.node_affinity:
            places = some([str(term.labels) for term in volume.node_affinity.terms], shown=3)
            yield f"Its claim {claim.name} has the volume {volume.name}, on nodes with {places}."
