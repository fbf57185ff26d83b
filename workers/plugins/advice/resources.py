"""Advice for a pod that does not fit: what a node lacks, who holds it, and what could be done."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
from msgspec.structs import replace

from workers.model import Pod, format_quantity
from workers.model.quantity import is_extended
from workers.model.requests import Resources
from workers.plugins import Cluster, NodeInfo, Obstacle, Rows
from workers.plugins.advice.typos import value_meant
from workers.plugins.resource_usage import free
from workers.plugins.toolkit import IMPOSSIBLE, SLIP, Advice, Floats

_MOST_WEIGHED = 16
"""Nodes are ranked by this many of a pod's resources, which is more than real pods request."""
_SHRINKS_TO = 2 / 3
"""A request that is cut below this share of itself is no longer the same pod."""
_HOLDERS_NAMED = 3
_TIED_TO_NODE = ("DaemonSet", "Node")
"""The controllers whose pods come back to the same node if they are deleted."""


class ResourceAdvice(Advice):
    def __init__(self, requests: Resources, cluster: Cluster) -> None:
        self._requests, self._cluster, self._table = requests, cluster, cluster.table
        self._largest = {
            name: int(self._table.allocatable(name).max()) for name, _ in requests[:_MOST_WEIGHED]
        }
        self._meant: dict[str, str] = {}
        if unknown := [name for name, largest in self._largest.items() if not largest]:
            known = {name for node in cluster.nodes() for name in node.allocatable}
            self._meant = {name: meant for name in unknown if (meant := value_meant(name, known))}

    def distances(self, rows: Rows) -> Floats:
        table = self._table
        pods = table.column("pod count", lambda info: info.pods, table.changes).take(rows)
        limit = table.allocatable("pods").take(rows)
        total = np.where(limit == 0, IMPOSSIBLE, pods >= limit)
        for name, request in self._requests[:_MOST_WEIGHED]:
            name = self._meant.get(name, name)
            whole = table.allocatable(name).take(rows)
            room = (whole - table.requested(name).take(rows)).clip(0, request)
            too_small = whole < request
            hopeless = too_small & (room < request * _SHRINKS_TO)
            total += np.where(hopeless, IMPOSSIBLE, 1 - room / request + too_small)
        return total

    def obstacles(self, row: int) -> Iterator[Obstacle]:
        info = self._table.infos[row]
        node, limit = info.node.name, info.node.allocatable.get("pods", 0)
        if not limit:
            yield Obstacle("has no room for any pod", f"check the kubelet of {node}", IMPOSSIBLE)
        elif info.pods >= limit:
            yield Obstacle(f"holds {info.pods} of {limit} pods", f"make room for a pod on {node}")
        for name, request in self._requests:
            if (meant := self._meant.get(name)) and info.node.allocatable.get(meant):
                remedy = f"request {meant} in place of {name}"
                edit = partial(_renamed, name, meant)
                yield Obstacle(f"has {meant}, not {name}", remedy, SLIP, edit=edit)
                name = meant
            if request > free(info, name):
                yield self._shortage(info, name, request)

    def _shortage(self, info: NodeInfo, name: str, request: int) -> Obstacle:
        def amount(value: int) -> str:
            return f"{format_quantity(name, value)} {name}"

        node, whole, room = info.node.name, info.node.allocatable.get(name, 0), free(info, name)
        if not whole:
            note = f"no node has any {name}" if self._largest.get(name) == 0 else ""
            return Obstacle(f"has no {name}", "", IMPOSSIBLE, note)

        holders = self._holders(info, name)
        tied = sum(held for held, pod in holders if _is_tied_to_node(pod))
        lack, distance = amount(request - room), 1 - room / request
        if request > whole - tied:
            # No eviction helps, so either the request or the node must be another.
            detail = f"lacks {lack}, having only {format_quantity(name, whole)} in all"
            if request <= whole:
                detail += f", of which DaemonSet and static pods hold {format_quantity(name, tied)}"
            note = ""
            if (largest := self._largest.get(name, request)) < request:
                note = f"no node has more than {amount(largest)} in all"
            if room >= request * _SHRINKS_TO:
                return Obstacle(detail, f"request at most {amount(room)}", 1 + distance, note)
            return Obstacle(detail, "", IMPOSSIBLE, note)

        # A pod can often do with a little less cpu or memory, but seldom with fewer devices.
        can_shrink = room >= request * _SHRINKS_TO and not is_extended(name)
        remedy = f"request at most {amount(room)}" if can_shrink else f"free {lack} there"
        return Obstacle(f"lacks {lack}", remedy, distance, _who_holds(name, node, holders))

    def _holders(self, info: NodeInfo, name: str) -> list[tuple[int, Pod]]:
        """The node's pods that hold some of the resource, with the amount, largest first."""
        pods = (placement.pod for placement in self._cluster.pods.on(info.row))
        holders = [(held, pod) for pod in pods if (held := dict(pod.held.resources).get(name))]
        return sorted(holders, key=lambda holder: (-holder[0], holder[1].key))


def _renamed(typed: str, meant: str, pod: Pod) -> Pod:
    amounts = Counter(dict(pod.spec.requests.resources))
    amounts[meant] += amounts.pop(typed, 0)
    requests = replace(pod.spec.requests, resources=tuple(sorted((+amounts).items())))
    return replace(pod, spec=replace(pod.spec, requests=requests), held=requests)


def _is_tied_to_node(pod: Pod) -> bool:
    return pod.controller is not None and pod.controller.kind in _TIED_TO_NODE


def _who_holds(name: str, node: str, holders: list[tuple[int, Pod]]) -> str:
    named = []
    for held, pod in holders[:_HOLDERS_NAMED]:
        state = ", terminating" if pod.terminating else "" if pod.node_name else ", not yet bound"
        named.append(f"{pod.key} ({format_quantity(name, held)}{state})")
    others = len(holders) - len(named)
    return f"{name} on {node} is held by {', '.join(named)}" + (
        f" and {others} more" if others else ""
    )
