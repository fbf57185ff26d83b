"""Which devices the workers are to match for a batch, cut into work items."""

from collections.abc import Iterator
from typing import cast

from workers.engine import Batch, Engine
from workers.engine.classes import PodClass
from workers.framework.cluster_rules import DeviceFilter
from workers.framework.queries import Query
from workers.sharding.matching import Matching
from workers.sharding.work import WorkItem
from workers.state.device_set import DeviceSet, Selectors

_DEVICES_WORTH_ASKING = 64
_DEVICES_PER_TASK = 512
_SELECTORS_PER_BATCH = 16  # or the replies for later pods would push out those for earlier ones


class MatchItems:
    """The open items. No selectors are asked about again while their answer is on the way."""

    def __init__(self, engine: Engine) -> None:
        self._cluster = engine.state.cluster
        self._by_selectors: dict[Selectors, list[WorkItem]] = {}

    def raised_by(
        self, batch: Batch, workers: int
    ) -> tuple[dict[PodClass, list[WorkItem]], list[WorkItem]]:
        """The items that each class depends on, and those of them that are new."""
        self._by_selectors = known = {
            selectors: items
            for selectors, items in self._by_selectors.items()
            if any(item.unanswered for item in items)
        }
        needs: dict[PodClass, list[WorkItem]] = {}
        new: list[WorkItem] = []
        awaited: set[Selectors] = set()
        for cls in batch.classes:
            for query in cls.device_filters:
                for selectors in self._selectors_of(query):
                    if selectors not in known and len(awaited) < _SELECTORS_PER_BATCH:
                        parts = self._unmatched(query, selectors, workers * _DEVICES_PER_TASK)
                        known[selectors] = [WorkItem(cls, [], (query.step,), m) for m in parts]
                        new += known[selectors]
                    if items := known.get(selectors):
                        awaited.add(selectors)
                        needs.setdefault(cls, []).extend(items)
        return needs, new

    def _selectors_of(self, query: Query) -> list[Selectors]:
        rule = cast("DeviceFilter[object]", query.step.rule)
        listed = query.step.call(rule.selectors, query.input, self._cluster)
        return [selectors for selectors in dict.fromkeys(listed) if selectors]

    def _unmatched(self, query: Query, selectors: Selectors, most: int) -> Iterator[Matching]:
        """The device sets that nobody has matched against these, about `most` devices at a time."""
        rule = cast("DeviceFilter[object]", query.step.rule)
        sets = query.step.call(rule.device_sets, self._cluster)
        unmatched = [each for each in sets if each.is_unmatched(selectors)]
        if sum(len(each.devices) for each in unmatched) < _DEVICES_WORTH_ASKING:
            return
        part: list[DeviceSet] = []
        size = 0
        for each in unmatched:
            part.append(each)
            size += len(each.devices)
            if size >= most or each is unmatched[-1]:
                yield Matching(query.step, selectors, part)
                part, size = [], 0
