"""All that the leader knows of the cluster, as the plugins read it."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from msgspec import structs

from workers.model import (
    KINDS,
    CSINode,
    Labels,
    Namespace,
    Node,
    Pod,
    PodDisruptionBudget,
    PodSelector,
    Record,
    Service,
)
from workers.model.groups import NAMESPACE_NAME
from workers.state.attachments import Attachments
from workers.state.pod_index import Placement, PodIndex, SelectorIndex, bump
from workers.state.storage import Storage
from workers.state.table import ABSENT, NodeTable

R = TypeVar("R", bound=Record)


class Cluster:
    def __init__(self) -> None:
        self.objects: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
        self.table = NodeTable()
        self.pods = PodIndex(self.table, self.namespace_labels)
        self.storage = Storage(self.objects, self.table)
        self.attachments = Attachments(self.storage, self.table, self.objects[CSINode.kind])
        self.image_counts: dict[str, int] = {}
        self.term_keys: dict[str, int] = {}
        """The label keys that some pod's affinity terms read, be it placed or pending."""
        self.version = 0
        """Moves with every change that a plugin could notice."""
        self.policy_version = 0
        """Moves when a disruption budget or a namespace changes."""
        self._selecting: dict[str, SelectorIndex[str]] = {
            Service.kind: SelectorIndex(),
            PodDisruptionBudget.kind: SelectorIndex(),
        }

    @property
    def node_version(self) -> int:
        return self.table.node_changes.clock

    def nodes(self) -> Iterable[Node]:
        return self.objects[Node.kind].values()

    def get(self, kind: str, key: str) -> Record | None:
        return self.objects[kind].get(key)

    def records(self, kind: str) -> Mapping[str, Record]:
        return self.objects[kind]

    def namespace_labels(self, name: str) -> Labels:
        namespace: Namespace | None = self.objects[Namespace.kind].get(name)
        return namespace.labels if namespace else {NAMESPACE_NAME: name}

    def selecting(self, kind: type[R], pod: Pod) -> list[R]:
        """The Services, or the disruption budgets, that select the pod."""
        records = self.objects[kind.kind]
        keys = self._selecting[kind.kind].candidates(pod.namespace, pod.labels)
        return [records[key] for key in keys if records[key].selector.matches(pod.labels)]

    def store(self, kind: str, key: str, new: Record | None) -> bool:
        """Keep or drop an object other than a pod. False if nothing but its version changed."""
        records = self.objects[kind]
        old = records.pop(key, None) if new is None else records.get(key)
        if new is not None:
            records[key] = new
            if old and structs.replace(old, resource_version=new.resource_version) == new:
                return False
        elif old is None:
            return False

        self.version += 1
        self.policy_version += kind in (PodDisruptionBudget.kind, Namespace.kind)
        if kind == Node.kind:
            self._store_node(key, old or ABSENT, new if isinstance(new, Node) else ABSENT)
        elif kind == Namespace.kind:
            self.pods.namespace_relabelled()
        elif (index := self._selecting.get(kind)) is not None:
            index.remove(key)
            if isinstance(new, Service | PodDisruptionBudget):
                index.add(key, PodSelector(new.selector, (new.namespace,)))
        else:
            self.storage.changed(old, new)
        return True

    def _store_node(self, name: str, old: Node, new: Node) -> None:
        for image in old.images.keys() ^ new.images.keys():
            bump(self.image_counts, image, 1 if image in new.images else -1)
        self.storage.node_changed(self.table.row_for(name))
        self.table.set_node(name, new)

    def count_term_keys(self, pod: Pod, sign: int) -> None:
        for term in pod.spec.affinity_terms:
            for requirement in term.pods.labels.requirements:
                bump(self.term_keys, requirement.key, sign)

    def place(self, pod: Pod, node: str) -> Placement:
        placement = Placement(pod, node, self.table.row_for(node))
        self.pods.add(placement)
        self._count(placement, 1)
        return placement

    def unplace(self, placement: Placement) -> None:
        self.pods.remove(placement)
        self._count(placement, -1)
        self.table.vacate(placement.node)

    def _count(self, placement: Placement, sign: int) -> None:
        self.version += 1
        self.table.infos[placement.row].add(placement.pod, sign)
        self.table.changes.touch(placement.row)
        if placement.pod.spec.volumes:
            self.storage.count(placement, sign)
