"""Advice for a pod that a taint keeps off a node. Tolerating it is not always the answer."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from msgspec import structs

from workers.model import Pod, Taint, Toleration
from workers.plugins import NodeTable, Obstacle, Rows
from workers.plugins.advice.typos import is_typo, is_typo_of_key
from workers.plugins.toolkit import IMPOSSIBLE, SLIP, Advice, Floats, distance_of

CORDONED = Obstacle("is cordoned", "uncordon it")

_TOLERATE = 2.5
"""People mean their taints: making room on a node without one is the likelier change."""
_RESERVED = 5.0
# How far typos are looked for, so that a huge pod or node costs little more than a usual one.
_TOLERATIONS_CHECKED, _TAINTS_CHECKED = 16, 64
_WELL_KNOWN = {
    "node.kubernetes.io/unschedulable": CORDONED,
    "node.kubernetes.io/not-ready": Obstacle("is not ready", "make it ready again", 2),
    "node.kubernetes.io/unreachable": Obstacle("is unreachable", "bring it back", 2),
    "node.kubernetes.io/network-unavailable": Obstacle("has no network", "repair its network", 2),
    "node.kubernetes.io/disk-pressure": Obstacle("is under disk pressure", "clear its disk", 2),
    "node.kubernetes.io/memory-pressure": Obstacle(
        "is under memory pressure", "relieve its memory pressure", 2
    ),
    "node.kubernetes.io/pid-pressure": Obstacle(
        "is short of process IDs", "end some of its processes", 2
    ),
    "node.cloudprovider.kubernetes.io/uninitialized": Obstacle(
        "is not initialized", "wait for the cloud provider to initialize it"
    ),
    "node.cloudprovider.kubernetes.io/shutdown": Obstacle("is shut down", "start it", 2),
    "node.kubernetes.io/out-of-service": Obstacle("is out of service", "", IMPOSSIBLE),
    "ToBeDeletedByClusterAutoscaler": Obstacle("is being removed", "", IMPOSSIBLE),
    "karpenter.sh/disrupted": Obstacle("is being removed", "", IMPOSSIBLE),
}
_CONTROL_PLANE = ("node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master")


class TaintAdvice(Advice):
    def __init__(
        self,
        tolerations: Sequence[Toleration],
        untolerated: Callable[[Sequence[Taint]], list[Taint]],
        table: NodeTable,
    ) -> None:
        self._table, self._untolerated = table, untolerated
        self._groups = table.domains("taints", lambda node: node.taints or None)
        in_use = Counter(taint for info in table.infos for taint in info.node.taints)
        # Only a toleration that answers no taint anywhere is suspected of a typo.
        unused = [
            toleration
            for toleration in tolerations[:_TOLERATIONS_CHECKED]
            if not any(map(toleration.tolerates, in_use))
        ]
        commonest = [taint for taint, _ in in_use.most_common(_TAINTS_CHECKED)]
        self._corrections = {taint: _correction(taint, unused) for taint in commonest}

    def distances(self, rows: Rows) -> Floats:
        by_group = [distance_of(self._obstacles(taints or ())) for taints in self._groups.code_of]
        return np.array(by_group, np.float64).take(self._groups.codes.take(rows))

    def obstacles(self, row: int) -> Iterator[Obstacle]:
        return self._obstacles(self._table.infos[row].node.taints)

    def _obstacles(self, taints: Sequence[Taint]) -> Iterator[Obstacle]:
        for taint in self._untolerated(taints):
            detail, edit = f"has the taint {taint}", partial(_tolerating, taint)
            if taint.key in _WELL_KNOWN:
                yield _WELL_KNOWN[taint.key]
            elif correction := self._corrections.get(taint):
                yield Obstacle(detail, correction, SLIP, edit=edit)
            else:
                distance = _RESERVED if taint.key in _CONTROL_PLANE else _TOLERATE
                yield Obstacle(detail, f"tolerate {taint}", distance, edit=edit)


def _tolerating(taint: Taint, pod: Pod) -> Pod:
    tolerations = (*pod.spec.tolerations, Toleration(taint.key, "Equal", taint.value, taint.effect))
    return structs.replace(pod, spec=structs.replace(pod.spec, tolerations=tolerations))


def _correction(taint: Taint, tolerations: Sequence[Toleration]) -> str | None:
    """The one field to change in a toleration that was probably meant for this taint."""
    for toleration in tolerations:
        key, value, effect = toleration.key, toleration.value, toleration.effect
        value_fits = structs.replace(toleration, key="", effect="").tolerates(taint)
        compares = toleration.operator in ("Gt", "Lt")
        effect_fits = effect in ("", taint.effect)
        if key != taint.key:
            if value_fits and effect_fits and is_typo_of_key(key, taint.key):
                return f"change the toleration's key from {key} to {taint.key}"
        elif value_fits:
            return f"change the effect of the toleration of {key} to {taint.effect}"
        elif compares:
            continue  # a bound that the taint misses is no typo
        elif effect_fits and (not value or not taint.value or is_typo(value, taint.value)):
            return f'change the value of the toleration of {key} to "{taint.value}"'
    return None
