"""Which pods a selector picks and which domain a node is in, when both may have changed."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cluster.lab.audit.history import History
from cluster.lab.audit.labels import matches
from cluster.lab.audit.objects import Pod
from cluster.lab.audit.rules import PodSelector, Topology
from cluster.lab.audit.stays import ANYWHERE

Ints = NDArray[np.int64]

OUTSIDE = -1  # in no domain
UNSURE = -2  # depends on the view


class Matcher:
    """Finds the pods of a list that a selector picks."""

    def __init__(self, history: History, pods: Sequence[Pod]) -> None:
        self._namespaces = history.namespaces.versions
        self._pods = pods
        self._by_label: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index, pod in enumerate(pods):
            for label in pod.labels.items():
                self._by_label[label].append(index)

    def picks(self, selector: PodSelector, pod: Pod, surely: bool) -> bool:
        """A relabelled namespace is picked `surely` only if it matched before and after."""
        if not matches(selector.labels, pod.labels):
            return False
        if pod.namespace in selector.namespaces:
            return True
        if not selector.namespace_labels:
            return selector.namespace_labels is not None
        versions = self._namespaces.get(pod.namespace)
        if not versions:
            return not surely
        verdicts = (matches(selector.namespace_labels, each.value.labels) for each in versions)
        return all(verdicts) if surely else any(verdicts)

    def select(self, selectors: Sequence[PodSelector], surely: bool) -> list[int]:
        """The positions of the pods that all of `selectors` pick."""
        narrowed: list[Sequence[int]] = [
            [index for value in part.values for index in self._by_label.get((part.key, value), ())]
            for selector in selectors
            for part in selector.labels or ()
            if part.operator == "In"
        ]
        return [
            index
            for index in min(narrowed, key=len, default=range(len(self._pods)))
            if all(self.picks(selector, self._pods[index], surely) for selector in selectors)
        ]


class NodeIndex:
    """Numbers the nodes. Two more numbers stand for an unknown node, and for any."""

    def __init__(self, history: History) -> None:
        self._numbers = {name: number for number, name in enumerate(history.nodes.versions)}
        self.unknown, self.anywhere = len(self._numbers), len(self._numbers) + 1
        self._numbers[ANYWHERE] = self.anywhere

    def __getitem__(self, name: str) -> int:
        return self._numbers.get(name, self.unknown)


class Layout:
    """The domains of one topology over time."""

    def __init__(self, history: History, index: NodeIndex, topology: Topology) -> None:
        numbers: dict[str, int] = {}
        spans: list[list[int]] = []  # node, domain, start, end
        for name, versions in history.nodes.versions.items():
            for version in versions:
                if (value := topology.domain(version.value)) is None:
                    continue
                place = [index[name], numbers.setdefault(value, len(numbers))]
                if spans and spans[-1][:2] == place and spans[-1][3] == version.start:
                    spans[-1][3] = version.end
                else:
                    spans.append([*place, version.start, version.end])
        self.names = [f"{topology.key}={value}" for value in numbers]
        self._node, self._domain, self._start, self._end = (
            np.array(spans, np.int64).reshape(-1, 4).T
        )
        self._changes = np.union1d(self._start, self._end)
        self._anywhere = index.anywhere
        self._window = (-1, -1)
        self.of_node: Ints = np.empty(0, np.int64)
        self.sure: Ints = np.empty(0, np.int64)  # the domains that exist in every view
        self.unsure_nodes = 0

    def look(self, low: int, high: int) -> None:
        """Set the attributes for the views from resourceVersion `low` to `high`."""
        first, last = self._changes.searchsorted((low, high), "right")
        if (first, last) == self._window:
            return
        self._window = (first, last)
        steady = (self._start <= low) & (self._end > high)
        self.of_node = np.full(self._anywhere + 1, OUTSIDE, np.int64)
        self.of_node[self._node[(self._start <= high) & (self._end > low)]] = UNSURE
        self.of_node[self._node[steady]] = self._domain[steady]
        self.unsure_nodes = int(np.count_nonzero(self.of_node == UNSURE))
        self.of_node[self._anywhere] = UNSURE
        self.sure = np.flatnonzero(np.bincount(self._domain[steady]))
