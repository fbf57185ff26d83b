"""Which of a batch's work goes to the workers, and how much of it makes one task."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from workers.engine import Batch, Engine
from workers.engine.classes import PodClass
from workers.engine.shortlist import Shortlist, can_be_shortlisted
from workers.framework.extenders import deciding_for
from workers.framework.queries import Query, RuleStep
from workers.model import Pod

_FIRST_TASK_SECONDS = 0.005
_TASK_SECONDS = 0.1
_GROWTH = 3
_BUSY_FOR_AT_MOST = 1.0  # other pods wait behind the one that is asked about


@dataclass(eq=False)
class WorkItem:
    """The node-local queries of one pod class that the leader has no answer to."""

    cls: PodClass
    queries: list[Query]
    kind: tuple[RuleStep, ...]
    """Its on-demand steps. Items of one kind are taken to cost about the same."""
    shortlist: Shortlist | None = None
    """In place of the queries, if only the best nodes for one pod are asked for."""
    unanswered: set[str] = field(default_factory=set)
    """The workers that owe an answer. The item is open until none is left."""
    begun: bool = False
    """It has been sent to one of them."""

    @classmethod
    def all_of(cls, batch: Batch) -> list["WorkItem"]:
        """Every node-local query of the batch, whatever the leader knows already."""
        return [cls(each, list(each.local), _kind_of(each.local)) for each in batch.classes]


def _kind_of(queries: Iterable[Query]) -> tuple[RuleStep, ...]:
    return tuple([query.step for query in queries if query.step.on_demand])


class _Turn(NamedTuple):
    pod: Pod
    ahead: int


class WorkItems:
    """The open items. No query is asked again while its answer is on the way."""

    def __init__(self, engine: Engine) -> None:
        self._state = engine.state
        self._by_key: dict[Hashable, WorkItem] = {}  # of a query, or a shortlist

    def raised_by(self, batch: Batch) -> tuple[dict[PodClass, list[WorkItem]], list[WorkItem]]:
        """The items that each class depends on, and those of them that are new."""
        self._by_key = {key: each for key, each in self._by_key.items() if each.unanswered}
        self._state.evaluator.keep_shortlists_of(batch.pods)
        needs: dict[PodClass, list[WorkItem]] = {}
        new, sole = [], _sole_pods(batch)
        for cls, awaited, unknown in self._unanswered(batch):
            turn = sole.get(cls) if unknown else None
            if turn and (asked := self._asked_about(turn.pod, cls)):
                awaited += [self._by_key[asked]] if asked in self._by_key else []
            elif unknown:
                item = (turn and self._in_short(turn, cls, unknown)) or self._in_full(cls, unknown)
                new.append(item)
                awaited.append(item)
            if awaited:
                needs[cls] = awaited
        return needs, new

    def guessed_from(self, batch: Batch) -> list[WorkItem]:
        """New items for pods that may come next. Only an outside plugin's work is worth that."""
        return [
            self._in_full(cls, unknown)
            for cls, _, unknown in self._unanswered(batch)
            if any(query.step.on_demand for query in unknown)
        ]

    def _unanswered(self, batch: Batch) -> Iterator[tuple[PodClass, list[WorkItem], list[Query]]]:
        """Each class, with the open items that it awaits and the queries that nobody has asked."""
        has_answer, answered = self._state.evaluator.has_answer, set[Query]()
        for cls in batch.classes:
            awaited, unknown = [], []
            for query in cls.local:
                if query in answered:
                    continue
                if item := self._by_key.get(query.key):
                    awaited.append(item)
                elif has_answer(query):
                    answered.add(query)
                else:
                    unknown.append(query)
            yield cls, awaited, unknown

    def _asked_about(self, pod: Pod, cls: PodClass) -> Shortlist | None:
        """The pod's shortlist from an earlier batch, if that has answers or will get some."""
        asked = self._state.evaluator.shortlists.get(pod.uid)
        usable = asked and (asked.listings or asked in self._by_key) and asked.is_for(cls)
        return asked if usable else None

    def _in_short(self, turn: _Turn, cls: PodClass, unknown: list[Query]) -> WorkItem | None:
        """None if every node's value is needed, or is likely to serve other pods too."""
        state, evaluator, pod = self._state, self._state.evaluator, turn.pod
        if state.ties.round_robin or not can_be_shortlisted(cls, state.cluster):
            return None
        if state.extenders and deciding_for(pod, state.extenders):
            return None
        repeated = [query for query in unknown if evaluator.meet(query)]
        if repeated:
            return None
        new_steps = frozenset([query.step for query in unknown])
        shortlist = Shortlist(cls, new_steps, state.ties.key_of(pod), turn.ahead)
        evaluator.shortlists[pod.uid] = shortlist
        item = self._by_key[shortlist] = WorkItem(cls, [], (), shortlist)
        return item

    def _in_full(self, cls: PodClass, unknown: list[Query]) -> WorkItem:
        # A new filter may let in nodes that an on-demand query has no values for yet.
        new_nodes = any(query.step.is_filter for query in unknown)
        covers = self._state.evaluator.covers_most_nodes
        on_demand = [
            query
            for query in cls.local
            if query.step.on_demand and (query in unknown or (new_nodes and not covers(query)))
        ]
        guards = [query for query in cls.local if query.step.is_filter] if on_demand else []
        queries = list(dict.fromkeys(unknown + on_demand + guards))
        item = WorkItem(cls, queries, _kind_of(on_demand))
        self._by_key.update({query.key: item for query in unknown})
        return item


def _sole_pods(batch: Batch) -> dict[PodClass, _Turn | None]:
    """For a class whose only pod is a unit by itself, that pod's turn."""
    turns: dict[PodClass, _Turn | None] = {}
    for ahead, cls in enumerate(batch.class_of):
        turns[cls] = None if cls in turns else _Turn(batch.pods[ahead], ahead)
    for first, planned in batch.groups.items():
        turns.update(dict.fromkeys(batch.class_of[first : first + len(planned.group.members)]))
    return turns


class TaskSizer:
    """Cuts one worker's items into tasks, by what such items last cost it.

    An idle worker gets a short task first, so that the leader can start placing. The next ones
    are longer, since each task has a fixed cost on the leader.
    """

    def __init__(self) -> None:
        self._seconds: dict[tuple[RuleStep, ...], float] = {}  # for one item, by kind
        self._budget = _FIRST_TASK_SECONDS

    def expected(self, items: Iterable[WorkItem]) -> float:
        return sum([self._seconds.get(item.kind, 0.0) for item in items])

    def allowance(self, task: list[WorkItem]) -> float:
        """How long the worker may be busy with a task before its timeout starts."""
        if any(item.kind not in self._seconds for item in task):
            return _BUSY_FOR_AT_MOST
        return min(2 * self.expected(task), _BUSY_FOR_AT_MOST)

    def take(self, waiting: deque[WorkItem], *, urgent: bool) -> list[WorkItem]:
        """An item of a kind that has not been measured goes alone."""
        self._budget = _FIRST_TASK_SECONDS if urgent else min(_TASK_SECONDS, self._budget * _GROWTH)
        task = [waiting.popleft()]
        left = self._budget - self._seconds.get(task[0].kind, self._budget)
        while waiting and (left := left - self._seconds.get(waiting[0].kind, self._budget)) > 0:
            task.append(waiting.popleft())
        return task

    def measured(self, task: list[WorkItem], seconds: float) -> None:
        expected = self.expected(task)
        for kind in {item.kind for item in task}:
            share = self._seconds.get(kind, 0.0) / expected if expected else 1 / len(task)
            self._seconds[kind] = seconds * share
