"""Which of a batch's work goes to the workers, and how much of it makes one task."""

from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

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


class WorkItems:
    """The open items. No query is asked again while its answer is on the way."""

    def __init__(self, engine: Engine) -> None:
        self._state = engine.state
        self._by_key: dict[Hashable, WorkItem] = {}  # of a query, or a shortlist

    def raised_by(
        self, batch: Batch, ahead: int = 0
    ) -> tuple[dict[PodClass, list[WorkItem]], list[WorkItem]]:
        """The items that each class depends on, and those of them that are new.

        So many pods go `ahead` of the batch.
        """
        self._by_key = {key: each for key, each in self._by_key.items() if each.unanswered}
        evaluator = self._state.evaluator
        if not ahead and (asked_for := evaluator.shortlists):  # the others' pods have gone or wait
            evaluator.shortlists = {
                pod.uid: asked_for[pod.uid] for pod in batch.pods if pod.uid in asked_for
            }
        by_key, has_answer = self._by_key, evaluator.has_answer
        settled: set[Query] = set()
        needs: dict[PodClass, list[WorkItem]] = {}
        new, turns = [], _sole_pods(batch)
        for cls in batch.classes:
            awaited, unknown = [], []
            for query in cls.filters + cls.scores:
                if query in settled or not query.step.local:
                    continue
                if item := by_key.get(query.key):
                    awaited.append(item)
                elif has_answer(query):
                    settled.add(query)
                else:
                    unknown.append(query)
            turn = turns.get(cls) if unknown else None
            if turn is not None and (asked := self._asked_about(batch.pods[turn], cls)):
                awaited += [by_key[asked]] if asked in by_key else []
            elif unknown:
                item = None
                if turn is not None:
                    item = self._in_short(batch.pods[turn], cls, unknown, ahead + turn)
                new.append(item := item or self._in_full(cls, unknown))
                awaited.append(item)
                keys = [item.shortlist] if item.shortlist else [query.key for query in unknown]
                by_key.update(dict.fromkeys(keys, item))
            if awaited:
                needs[cls] = awaited
        return needs, new

    def _asked_about(self, pod: Pod, cls: PodClass) -> Shortlist | None:
        """The pod's shortlist from an earlier batch, if that has answers or will get some."""
        asked = self._state.evaluator.shortlists.get(pod.uid)
        usable = asked and (asked.listings or asked in self._by_key) and asked.is_for(cls)
        return asked if usable else None

    def _in_short(
        self, pod: Pod, cls: PodClass, unknown: list[Query], ahead: int
    ) -> WorkItem | None:
        """None if every node's value is needed, or is likely to serve other pods too."""
        state, evaluator = self._state, self._state.evaluator
        if state.ties.round_robin or not can_be_shortlisted(cls, state.cluster):
            return None
        if state.extenders and deciding_for(pod, state.extenders):
            return None
        repeated = [query for query in unknown if evaluator.meet(query)]
        if repeated:
            return None
        new_steps = frozenset([query.step for query in unknown])
        shortlist = Shortlist(cls, new_steps, state.ties.key_of(pod), ahead)
        evaluator.shortlists[pod.uid] = shortlist
        return WorkItem(cls, [], (), shortlist)

    def _in_full(self, cls: PodClass, unknown: list[Query]) -> WorkItem:
        if not cls.pipeline.has_external:
            return WorkItem(cls, unknown, ())
        # A new filter may let in nodes that an on-demand query has no values for yet.
        new_nodes = any(query.step.is_filter for query in unknown)
        covers = self._state.evaluator.covers_most_nodes
        on_demand = [
            query
            for query in cls.filters + cls.scores
            if query.step.on_demand and (query in unknown or (new_nodes and not covers(query)))
        ]
        guards = [query for query in cls.filters if query.step.local] if on_demand else []
        queries = list(dict.fromkeys(unknown + on_demand + guards))
        return WorkItem(cls, queries, tuple(query.step for query in on_demand))


def _sole_pods(batch: Batch) -> dict[PodClass, int | None]:
    """For a class whose only pod is a unit by itself, that pod's position."""
    turns: dict[PodClass, int | None] = {}
    for turn, cls in enumerate(batch.class_of):
        turns[cls] = None if cls in turns else turn
    for first, planned in batch.groups.items():
        turns.update(dict.fromkeys(batch.class_of[first : first + len(planned.group.members)]))
    return turns


def as_batch(items: Iterable[WorkItem]) -> Batch:
    """What `ShardSender.request` needs to ask them."""
    batch = Batch()
    for item in items:
        if item.shortlist:
            batch.shortlists.append(item.shortlist)
        else:
            batch.classes.append(item.cls)
            batch.queries += item.queries
    return batch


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
