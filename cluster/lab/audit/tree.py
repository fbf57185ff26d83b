"""The tree of Queues, and which pod counts in which, as far as that stood still for a while."""

from collections import defaultdict
from functools import cached_property

from cluster.lab.audit.history import History
from cluster.lab.audit.objects import Pod
from cluster.lab.audit.tenancy import ROOT, Queue

_MAX_DEPTH = 16

Path = tuple[Queue, ...]
"""From a queue up to a child of the root."""


class Tree:
    """Gives only what held at every resourceVersion from `low` to `high`."""

    def __init__(self, history: History, low: int, high: int) -> None:
        self._history, self._low, self._high = history, low, high

    def queue(self, name: str) -> Queue | None:
        return self._history.queues.steady(name, self._low, self._high)

    def path(self, name: str) -> Path:
        """Empty if the queue changed, is not attached to the root, or takes part in no shares."""
        path: list[Queue] = []
        while name != ROOT:
            queue = self.queue(name)
            if queue is None or queue.malformed or len(path) >= _MAX_DEPTH:
                return ()
            path.append(queue)
            name = queue.parent
        return tuple(path)

    @cached_property
    def versions(self) -> list[Queue]:
        """All that any queue was meanwhile."""
        log = self._history.queues
        found = (log.during(name, self._low, self._high) for name in log.versions if name != ROOT)
        return [queue for versions in found for queue in versions]

    @cached_property
    def children(self) -> dict[str, list[Queue]]:
        """The same by parent."""
        found: defaultdict[str, list[Queue]] = defaultdict(list)
        for queue in self.versions:
            found[queue.parent].append(queue)
        return found

    @cached_property
    def _with_a_quota(self) -> set[str]:
        quotas = self._history.quotas.all_versions()
        return {v.value.namespace for v in quotas if v.start <= self._high and v.end > self._low}

    def named_by(self, pod: Pod) -> str | None:
        """The queue that the pod asks for: "" if none, and None if that is not sure."""
        history, span = self._history, (self._low, self._high)
        if pod.namespace in self._with_a_quota:
            return None
        by_group = ""
        if pod.group and pod.group.kind in history.logs:
            if (group := history.logs[pod.group.kind].steady(pod.group.key, *span)) is None:
                return None
            by_group = group.queue
        if by_group not in ("", "default"):
            return str(by_group)
        own = {each.tenancy.queue for each in history.pods.during(pod.uid, *span)}
        if len(own | {pod.tenancy.queue}) > 1:
            return None
        if pod.tenancy.queue:
            return pod.tenancy.queue
        if (namespace := history.namespaces.steady(pod.namespace, *span)) is None:
            return None
        if namespace.tenancy.queue or not by_group:
            return namespace.tenancy.queue
        return by_group if self.queue(by_group) else None

    def forbids(self, path: Path, namespace: str) -> Queue | None:
        root = self.queue(ROOT)
        return next((each for each in (*path, root) if each and not each.admits(namespace)), None)

    def path_of(self, pod: Pod) -> Path | None:
        """Of the queue that the pod counts in. Empty outside the tree, and None if not sure."""
        if pod.namespace in self._with_a_quota:
            quotas = self._history.quotas
            lasting = (quotas.steady(key, self._low, self._high) for key in quotas.versions)
            return () if any(each and each.namespace == pod.namespace for each in lasting) else None
        if not (name := self.named_by(pod)):
            return None if name is None else ()
        path = self.path(name)
        return path if path and not self.forbids(path, pod.namespace) else None
