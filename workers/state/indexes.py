"""The plugins' indexes. One that has missed a change is never read until it has been rebuilt."""

import copy
import logging
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar

from workers.model import Pod, Record
from workers.state.changes import Observer
from workers.state.overrun import PLUGIN_FAULTS, Unlimited
from workers.state.table import Change

if TYPE_CHECKING:
    from workers.state.cluster import Cluster

IndexT = TypeVar("IndexT", bound="Index")
_log = logging.getLogger("berth")

# A rebuild reads every pod, so an index that fails again and again gets one ever more seldom.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_FORGIVEN_AFTER = 300.0


class Index(Observer):
    """What a plugin derives from the cluster. It sees every change, trial placements included."""

    def __init__(self, cluster: "Cluster") -> None:
        self.cluster = cluster

    def carry_over(self, old: Self, reserved: Collection[str]) -> None:
        """The index has been emptied for a rebuild, and will now hear of everything again.

        Take from `old` what cannot be heard again: choices made for the pods with these UIDs,
        which still hold room, and counters that must not go back.
        """

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        """The watch has shown a pod added, changed or gone, whether or not it has a node."""

    def gate_changed(self, uid: str) -> None:
        """A pending pod has joined or left `cluster.held_back`."""

    def nomination_changed(self, pod: Pod, change: Change) -> None:
        """A pod began or ceased to hold room by a nomination."""

    def settle(self) -> None:
        """A run of changes has ended, and no trial is open. Work that they share belongs here."""


class UnusableIndex(LookupError):
    """It fails the pods whose plugins read the index."""


class Indexes:
    def __init__(self, cluster: "Cluster", limit: Unlimited) -> None:
        self.broken: dict[type[Index], str] = {}
        """What each has failed on, the latest last."""
        self._cluster, self._limit = cluster, limit
        self._by_kind: dict[type[Index], Any] = {}
        self._listeners: dict[str, list[tuple[Index, Callable[..., None]]]] = {}
        self._pause = self._not_before = 0.0

    def add(self, kinds: Iterable[type[Index]]) -> None:
        for kind in kinds:
            self._by_kind[kind] = kind(self._cluster)

    def get(self, kind: type[IndexT]) -> IndexT:
        if self.broken and kind in self.broken:
            raise UnusableIndex(self.broken[kind])
        if kind not in self._by_kind:
            raise UnusableIndex(f"no enabled plugin lists {kind.__name__} among its indexes")
        index: IndexT = self._by_kind[kind]
        return index

    def tell(self, hook: str, subject: Record | None, *arguments: object) -> None:
        if (listeners := self._listeners.get(hook)) is None:
            listeners = self._listeners[hook] = [
                (index, getattr(index, hook))
                for kind, index in self._by_kind.items()
                if kind not in self.broken and getattr(kind, hook) is not getattr(Index, hook)
            ]
        # A limit costs more than most hooks, so they share one until any of it is used.
        told = 0
        while told < len(listeners):
            try:
                with self._limit.afresh:
                    for _, call in listeners[told:]:
                        told += 1
                        call(*arguments)
                        if self._limit.ticks:
                            break
            except PLUGIN_FAULTS as error:
                about = f" on {subject.kind} {subject.key}" if subject else ""
                self._break(type(listeners[told - 1][0]), f"{hook} failed{about}", error)

    @property
    def due(self) -> bool:
        """Whether one is broken, and may be rebuilt now."""
        return bool(self.broken) and self._cluster.now >= self._not_before

    def start_over(self, reserved: Collection[str]) -> None:
        """Empty each index. It stays the same object, since a plugin may have kept it."""
        if self.broken:
            now = self._cluster.now
            lately = self._pause and now < self._not_before + _FORGIVEN_AFTER
            self._pause = min(2 * self._pause, _LONGEST_PAUSE) if lately else _FIRST_PAUSE
            self._not_before = now + self._pause
        self.broken.clear()
        self._listeners.clear()
        for kind, index in self._by_kind.items():
            old = copy.copy(index)
            try:
                with self._limit.afresh:
                    vars(index).clear()
                    kind.__init__(index, self._cluster)
                    index.carry_over(old, reserved)
            except PLUGIN_FAULTS as error:
                vars(index).update(vars(old))
                self._break(kind, "__init__ or carry_over failed", error)

    def _break(self, kind: type[Index], what: str, error: BaseException) -> None:
        self.broken[kind] = f"{kind.__name__}.{what}: {type(error).__name__}: {error}"[:400]
        self._listeners.clear()
        message = "%s. Pods that need this index fail until it has been rebuilt."
        _log.error(message, self.broken[kind], exc_info=error)
