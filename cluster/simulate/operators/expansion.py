"""Decides which operators' objects need pods, and makes those pods and their PodGroups.

An object of a dump has the pods that the dump shows. One that is written is created anew.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from cluster.explain.section import counted
from cluster.simulate import suspension
from cluster.simulate.objects import Inventory, Json, Manifest, Origin, dig
from cluster.simulate.operators.kinds import OPERATOR_KINDS, OperatorKind
from cluster.simulate.operators.plans import Plan, Role
from cluster.simulate.plugin_kinds import names_a_gang
from workers.model.membership import (
    GROUP_ANNOTATION,
    GROUP_LABEL,
    SCHEDULER_PLUGINS,
    TASK,
    VOLCANO,
)

_ENDED = {"Succeeded", "Complete", "Completed", "Failed", "Aborted", "Terminated"}
_DRAWN_SUFFIX = re.compile(r"(-raycluster)?-[a-z0-9]{5}\Z")

_Children = dict[tuple[str, str], list[Manifest]]
"""Pods, Jobs and StatefulSets, by the namespace and name of the object that they were made for."""


class NewPods(NamedTuple):
    owner: Manifest
    role: Role
    pods: Iterator[Manifest]


def expand(inventory: Inventory) -> list[NewPods]:
    """No pod is made until it is taken from the result."""
    found: list[NewPods] = []
    for kind in OPERATOR_KINDS.values():
        if kind.plan is None or not (objects := inventory.all(kind.name)):
            continue
        children = _children(kind, inventory)
        for obj in objects:
            if _needs_pods(obj, children.get((obj.namespace, obj.name), []), inventory):
                found += _expand(obj, kind.plan(obj, inventory), inventory)
    return found


def _children(kind: OperatorKind, inventory: Inventory) -> _Children:
    found: _Children = defaultdict(list)
    for child in (*inventory.all("Pod"), *inventory.all("Job"), *inventory.all("StatefulSet")):
        labels = dig(child.spec, "template", "metadata", "labels") or child.labels
        if child.exists and (name := labels.get(kind.label)):
            name = _DRAWN_SUFFIX.sub("", name) if kind.drawn_suffix else name
            found[child.namespace, name].append(child)
    return found


def _needs_pods(obj: Manifest, children: list[Manifest], inventory: Inventory) -> bool:
    # An object that another one made, such as a RayJob's RayCluster, has that one's pods.
    kind, name = obj.controller or ("", "")
    parents = (each.name for each in OPERATOR_KINDS.values() if each.kind == kind)
    if obj.terminating or any(f"{obj.namespace}/{name}" in inventory[each] for each in parents):
        return False
    if obj.stored and (children or _has_ended(obj.status)):
        return False
    if pods := sum(child.kind == "Pod" for child in children):
        inventory.note(f"{obj.origin}: is taken to be created anew, in place of its {pods} pods")
    for child in children:
        inventory[child.kind].pop(child.key, None)
    suspended = obj.spec.get("suspend") or dig(obj.spec, "runPolicy", "suspend")
    return suspension.runs(obj, inventory, suspended=bool(suspended))


def _has_ended(status: Json) -> bool:
    """No schema has checked the status, and each operator words it differently."""
    match status:
        case {"jobDeploymentStatus": str(phase)} | {"state": {"phase": str(phase)}}:
            return phase in _ENDED
        case {"conditions": [*_, {"type": str(last), "status": "True"}]}:
            return last in _ENDED
    return False


def _expand(obj: Manifest, plan: Plan, inventory: Inventory) -> Iterator[NewPods]:
    for what in plan.left_out:
        inventory.cannot_check(obj.kind, obj.origin, what)
    roles = [role for role in plan.roles if role.count]
    group_kind = _format(obj, plan, roles, inventory)
    if plan.group and group_kind:
        minimum = plan.group["minMember"]
        if not plan.group_is_certain and minimum > 1:
            inventory.note(
                f"{obj.origin}: {minimum} pods start together, as when its operator has gang"
                " scheduling on"
            )
        if (
            sum(role.count for role in roles if not role.starts_later)
            < minimum
            <= sum(role.count for role in roles)
        ):
            inventory.note(
                f"{obj.origin}: its gang counts pods that are made only once the others run, so"
                " with gang scheduling it waits for ever"
            )
            roles = [role for role in roles if not (role.starts_later and plan.group_is_certain)]
    if later := sum(role.count for role in roles if role.starts_later):
        pods = counted(later, "pod")
        inventory.note(f"{obj.origin}: room is sought at once for {pods} that would start later")
    for role in roles:
        yield NewPods(obj, role, _pods(obj, role, plan.group or {}, group_kind, inventory))


def _format(obj: Manifest, plan: Plan, roles: list[Role], inventory: Inventory) -> str:
    """The kind of its PodGroups. It has none if its templates name a gang of their own."""
    if plan.group is None or any(names_a_gang(role.template, _origin(obj, role)) for role in roles):
        return ""
    only_volcano_has = plan.group.keys() - {"minMember", "minResources"}
    by_name = any(role.template["spec"].get("schedulerName") == "volcano" for role in roles)
    kind = VOLCANO if plan.volcano or only_volcano_has or by_name else SCHEDULER_PLUGINS
    return kind if kind in inventory.plugin_kinds else ""


def _origin(obj: Manifest, role: Role) -> Origin:
    written = (role.written_in or obj).origin
    return replace(written, prefix=role.path, position=obj.origin.position)


def _pods(
    obj: Manifest, role: Role, group: Json, group_kind: str, inventory: Inventory
) -> Iterator[Manifest]:
    written, origin = role.template.get("metadata", {}), _origin(obj, role)
    for replica in map(role.replica, range(role.count)):
        labels = written.get("labels", {}) | dict(replica.labels)
        annotations = written.get("annotations", {})
        if group_kind and replica.gang:
            identity = {"name": replica.gang, "namespace": obj.namespace}
            inventory.put(Manifest(group_kind, {"metadata": identity, "spec": group}, obj.origin))
            if group_kind == VOLCANO:
                annotations = annotations | {GROUP_ANNOTATION: replica.gang, TASK: role.name}
            else:
                labels[GROUP_LABEL] = replica.gang
        kind, name = replica.controller or (obj.body["kind"], obj.name)
        owner = {"kind": kind, "name": name, "uid": f"{obj.key}/{kind}/{name}", "controller": True}
        metadata = {
            "name": replica.name,
            "namespace": obj.namespace,
            "labels": labels,
            "annotations": annotations,
            "ownerReferences": [owner],
        }
        spec = replica.spec or role.template["spec"]
        yield Manifest("Pod", {"metadata": metadata, "spec": spec}, origin)
