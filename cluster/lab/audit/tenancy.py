"""What the checks read from Queues, and from whatever leads pods to them or lets pods move."""

from typing import Any, NamedTuple

import msgspec

from cluster.lab.audit.labels import Json, Labels, Selector, label_selector
from cluster.lab.audit.resources import Amounts, amounts

ROOT = "root"
_PINS = {
    "volcano.sh/preemptable": "false",
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
_PREFERS_NO_EVICTION = "descheduler.alpha.kubernetes.io/prefer-no-eviction"


class Tenancy(NamedTuple):
    queue: str = ""
    movable: bool | None = None  # None leaves that to the namespace
    pinned: bool = False
    promises_an_end: bool = False  # so it may be evicted for running longer


_PLAIN = Tenancy()


def read_tenancy(meta: Json) -> Tenancy:
    notes, labels = meta.get("annotations") or {}, meta.get("labels") or {}
    pins = (notes.get(key, "").lower() == value for key, value in _PINS.items())
    found = Tenancy(
        notes.get("scheduling.volcano.sh/queue-name") or labels.get("kai.scheduler/queue", ""),
        movable={"true": True, "false": False}.get(notes.get("berth/movable", "").lower()),
        pinned=_PREFERS_NO_EVICTION in notes or any(pins),
        promises_an_end="berth/run-seconds" in notes,
    )
    return _PLAIN if found == _PLAIN else found


class Namespace(NamedTuple):
    labels: Labels
    tenancy: Tenancy


def read_namespace(namespace: Json) -> Namespace:
    meta = namespace["metadata"]
    return Namespace(meta.get("labels") or {}, read_tenancy(meta))


class Queue(NamedTuple):
    name: str
    parent: str
    namespaces: frozenset[str] | None  # None is everyone
    is_open: bool
    malformed: bool
    guarantee: Amounts
    deserved: Amounts
    capability: Amounts

    def admits(self, namespace: str) -> bool:
        return self.namespaces is None or namespace in self.namespaces


class _Spec(msgspec.Struct):
    parent: str = ""
    guarantee: dict[str, dict[str, Any]] = {}
    deserved: dict[str, Any] = {}
    capability: dict[str, Any] = {}
    affinity: dict[str, Any] = {}


def read_queue(queue: Json) -> Queue:
    meta = queue["metadata"]
    try:
        spec = msgspec.convert(queue.get("spec") or {}, _Spec)
        least, deserved, most = map(
            amounts, (spec.guarantee.get("resource"), spec.deserved, spec.capability)
        )
        malformed = any(spec.affinity.values()) or any(
            amount > most.get(name, amount) for name, amount in least.items()
        )
        malformed |= not all(map(_is_a_resource, (*least, *deserved, *most)))
    except (ValueError, TypeError, ArithmeticError):  # a loose definition let it in
        spec, least, deserved, most, malformed = _Spec(), {}, {}, {}, True
    listed = (meta.get("annotations") or {}).get("berth/namespaces")
    return Queue(
        name=meta["name"],
        parent=spec.parent or ROOT,
        namespaces=None if listed is None else frozenset(listed.replace(",", " ").split()),
        is_open=((queue.get("status") or {}).get("state") or "Open") == "Open",
        malformed=malformed,
        guarantee=least,
        deserved=deserved,
        capability=most,
    )


def _is_a_resource(name: str) -> bool:
    native = name in ("cpu", "memory", "pods", "ephemeral-storage")
    return native or "/" in name or name.startswith(("hugepages-", "attachable-volumes-"))


class Budget(NamedTuple):
    selector: Selector | None
    allowed: int


def read_budget(budget: Json) -> Budget:
    return Budget(
        label_selector((budget.get("spec") or {}).get("selector")),
        (budget.get("status") or {}).get("disruptionsAllowed", 0),
    )
