"""What extenders have said about a pod in its present attempt, and what they must still be asked.

The engine does no I/O and never waits. Where it needs an extender's word it gives a question in
place of a decision. The caller brings the reply later, and the pod is decided again from the start.
So a reply only ever narrows or ranks what the plugins allow at that time, and no room is held
while an extender thinks.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from workers.engine.diagnosis import NodeRejection
from workers.framework.calls import PluginError
from workers.framework.extenders import Extender, deciding_for
from workers.framework.points import NodeVictims
from workers.model import Pod
from workers.state.cluster import Cluster
from workers.state.table import Ints, Rows

EXTENDER = "extender"
"""Stands for any extender among the plugins that rejected a pod."""
_MAX_OUTDATED = 8
_MAX_REASONS = 32  # an extender may give each node a reason of its own


class Refusal(NamedTuple):
    reason: str
    resolvable: bool


class NodesReply(Struct, frozen=True):
    """From the filter and prioritize verbs. Each node that was asked about is passed or refused."""

    passed: frozenset[str]
    refused: Mapping[str, Refusal]
    scores: Mapping[Extender, Mapping[str, int]]
    """On the plugins' scale, on which 100 is best, and before weighting."""


class VictimsReply(Struct, frozen=True):
    """From the preempt verb: by node, the candidates that are left."""

    approved: Mapping[str, NodeVictims]


class ErrorReply(Struct, frozen=True):
    message: str


Reply = NodesReply | VictimsReply | ErrorReply


class Question(Struct, frozen=True):
    """About `nodes` for the filter and prioritize verbs, or `candidates` for the preempt verb."""

    pod: Pod
    consultation: "Consultation"
    nodes: tuple[str, ...] = ()
    candidates: Mapping[str, NodeVictims] = {}
    residents: Mapping[str, Mapping[str, Pod]] = {}
    """By UID, the pods on each candidate's node, of which the extender may name any."""

    @property
    def extenders(self) -> tuple[Extender, ...]:
        return self.consultation.extenders


class Consultation:
    """For one pod that extenders manage. It ends with the pod's next real decision."""

    def __init__(self, extenders: tuple[Extender, ...], cluster: Cluster, events: int) -> None:
        self.extenders = extenders
        self.events = events
        """How many changes the cluster had seen when this began."""
        self.question: Question | None = None
        """What the latest try left open. Its decision does not stand until that is answered."""
        self._tentative = False
        self._cluster = cluster
        self._passed: frozenset[str] = frozenset()
        self._refused: dict[str, Refusal] = {}
        self._scores: Mapping[Extender, Mapping[str, int]] = {}
        self._proposed: Mapping[str, NodeVictims] = {}
        self._approved: Mapping[str, NodeVictims] | None = None
        self._error = ""
        self._outdated = 0

    def record(self, question: Question, reply: Reply) -> None:
        if isinstance(reply, ErrorReply):
            self._error = reply.message
        elif isinstance(reply, VictimsReply):
            self._outdated += bool(self._approved)
            self._proposed, self._approved = question.candidates, reply.approved
        else:
            # An extender that reserves something keeps only its latest choice. Refusals add up.
            self._outdated += bool(self._passed)
            self._passed, self._scores = reply.passed, reply.scores
            self._refused.update(reply.refused)
            for node in reply.passed:
                self._refused.pop(node, None)

    @property
    def objected(self) -> bool:
        """An extender has ruled something out, for reasons that any change might end."""
        return bool(self._refused) or self._approved is not None

    def begin_try(self, *, tentative: bool) -> None:
        """Raises PluginError if an extender has failed the attempt."""
        self.question, self._tentative = None, tentative
        if self._error:
            raise PluginError(self._error)

    # Filter and prioritize

    def narrow(self, pod: Pod, rows: Rows) -> Rows:
        """Those of the feasible rows that the pod may take, subject to `question`."""
        self.question = None
        filters = any(extender.filter_verb for extender in self.extenders)
        ranks = len(rows) > 1 and any(extender.prioritize_verb for extender in self.extenders)
        if not (filters or ranks):
            return rows
        names = self._names(rows)
        if len(passed := rows[[name in self._passed for name in names]]):
            return passed
        untried = rows[[name not in self._refused for name in names]]
        if len(untried):
            self._ask(Question(pod, self, nodes=tuple(sorted(names))))
        return untried

    def scores(self, rows: Rows) -> Iterator[tuple[Extender, Ints]]:
        for extender, by_node in self._scores.items():
            yield extender, np.array([by_node.get(n, 0) for n in self._names(rows)], np.int64)

    def rejections(self, rows: Rows) -> list[NodeRejection]:
        """For feasible rows of which `narrow` has left none."""
        by_refusal: dict[Refusal, list[int]] = {}
        for row, name in zip(rows.tolist(), self._names(rows), strict=True):
            refusal = self._refused[name]
            if refusal not in by_refusal and len(by_refusal) >= _MAX_REASONS:
                refusal = refusal._replace(reason="node(s) failed an extender for other reasons")
            by_refusal.setdefault(refusal, []).append(row)
        return [
            NodeRejection(EXTENDER, (refusal.reason,), refusal.resolvable, np.array(listed))
            for refusal, listed in by_refusal.items()
        ]

    # Preempt

    @property
    def reviews_victims(self) -> bool:
        return any(extender.preempt_verb for extender in self.extenders)

    def review(self, pod: Pod, candidates: Mapping[str, NodeVictims]) -> Mapping[str, NodeVictims]:
        """The candidates as the extenders would have them. None is left while they are asked."""
        # The verb takes one pod and the real cluster, so it cannot judge a group's plan.
        if self._tentative or self.question:
            return {}
        if self._approved is not None:
            current = {
                node: victims
                for node, victims in self._approved.items()
                if self._still_holds(node, victims, candidates)
            }
            if current or not self._approved:
                return current
        residents = {node: self._residents(node) for node in candidates}
        self._ask(Question(pod, self, candidates=candidates, residents=residents))
        return {}

    def _still_holds(
        self, node: str, approved: NodeVictims, candidates: Mapping[str, NodeVictims]
    ) -> bool:
        """The plugins need what they needed when the extender was asked, and its victims remain."""
        if node not in candidates or _uids(candidates[node]) != _uids(self._proposed[node]):
            return False
        return _uids(approved) <= self._residents(node).keys()

    def _residents(self, node: str) -> dict[str, Pod]:
        placements = self._cluster.pods.on(self._cluster.table.row_of[node])
        return {placement.pod.uid: placement.pod for placement in placements}

    def _ask(self, question: Question) -> None:
        if self._outdated >= _MAX_OUTDATED:
            raise PluginError(f"the extenders' reply came too late to fit, {_MAX_OUTDATED} times")
        self.question = question

    def _names(self, rows: Rows) -> list[str]:
        infos = self._cluster.table.infos
        return [infos[row].node.name for row in rows.tolist()]


class Consultations:
    """Those under way, by pod UID. Only a leader has any."""

    def __init__(
        self, extenders: tuple[Extender, ...], cluster: Cluster, events: Callable[[], int]
    ) -> None:
        self._extenders, self._cluster, self._events = extenders, cluster, events
        self._by_uid: dict[str, Consultation] = {}

    def of(self, pod: Pod) -> Consultation | None:
        """None if no extender has a say about the pod."""
        if pod.uid not in self._by_uid and (extenders := deciding_for(pod, self._extenders)):
            self._by_uid[pod.uid] = Consultation(extenders, self._cluster, self._events())
        return self._by_uid.get(pod.uid)

    def end(self, uid: str) -> Consultation | None:
        return self._by_uid.pop(uid, None)

    def clear(self) -> None:
        self._by_uid.clear()


def _uids(victims: NodeVictims) -> set[str]:
    return {pod.uid for pod in victims.pods}
