"""Asks the PostFilter plugins what would help a pod that no node fits."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np
from msgspec import structs

from workers.engine.classes import PodClass
from workers.engine.consultation import Consultation
from workers.engine.decisions import Unschedulable
from workers.engine.diagnosis import Diagnosis
from workers.engine.filter_runner import DryRun, FilterRunner
from workers.engine.state import EngineState
from workers.framework import points
from workers.framework.claim_writes import ClaimWrite
from workers.framework.points import PostFilterResult, Verdict, Victims
from workers.model import Pod
from workers.state.cluster import Cluster
from workers.state.table import Mask, Rows

_RETRY_AFTER_WRITES = 5.0  # in case they fail. Their success wakes the pod sooner.


class VictimRules:
    """The engine's side of `points.VictimRules`."""

    def __init__(self, preemptor: Pod, cls: PodClass, cluster: Cluster) -> None:
        self._preemptor, self._cluster = preemptor, cluster
        steps = cls.pipeline.victim_rules
        self._rules = [s.extension for s in steps if s.call(s.extension.is_active, cluster)]
        self.active = bool(self._rules)

    def concern(self, victims: Iterable[Pod]) -> bool:
        return any(rule.concerns(pod, self._cluster) for pod in victims for rule in self._rules)

    def priority_of(self, victim: Pod) -> int:
        said = (rule.priority_of(victim, self._cluster) for rule in self._rules)
        return max((priority for priority in said if priority is not None), default=victim.priority)

    def protect(self, victim: Pod) -> bool:
        return any(rule.protects(victim, self._preemptor, self._cluster) for rule in self._rules)

    def is_spare(self, victim: Pod) -> bool:
        return any(rule.is_spare(victim, self._cluster) for rule in self._rules)

    def entailed(self, victims: Sequence[Pod]) -> list[Pod]:
        more = {p.uid: p for rule in self._rules for p in rule.entailed(victims, self._cluster)}
        for victim in victims:
            more.pop(victim.uid, None)
        return list(more.values())


class FailedAttempt:
    """The engine's side of `points.FailedAttempt`, which documents the methods."""

    def __init__(
        self,
        engine: EngineState,
        pod: Pod,
        cls: PodClass,
        nominated_node: str,
        runner: FilterRunner | None,
        diagnosis: Diagnosis,
    ) -> None:
        """There is no `runner` for a pod that was rejected before any node was looked at."""
        self.pod = pod
        self.cluster = engine.cluster
        self.resolvable = diagnosis.resolvable
        self.rest: Sequence[Pod] | None = None
        self.consultation: Consultation | None = None
        self.victim_rules: points.VictimRules = VictimRules(pod, cls, engine.cluster)
        self.engine = engine
        self._nominated_node = nominated_node
        self._maybe_runner = runner
        self._diagnosis = diagnosis

    def refusal(self) -> Unschedulable:
        """The decision if no plugin helps."""
        runner, diagnosis = self._maybe_runner, self._diagnosis
        cluster_wide = bool(runner and runner.has_cluster_wide_say())
        return Unschedulable(
            self.pod, diagnosis.message, diagnosis.plugins, cluster_wide=cluster_wide
        )

    @property
    def awaits_victims(self) -> bool:
        node = self._nominated_node
        if not (node and self.engine.nominations.awaits_victims(self.pod, node)):
            return False
        return self.engine.table.row_of[node] in self.resolvable

    @property
    def running_out_of_time(self) -> bool:
        return self.engine.limit.running_out

    @property
    def needs_review(self) -> bool:
        return bool(self.consultation and self.consultation.reviews_victims)

    def review(self, candidates: Mapping[str, Victims]) -> Mapping[str, Victims]:
        if self.consultation and self.needs_review:
            return self.consultation.review(self.pod, candidates)
        return candidates

    def rejected_by(self, plugin: str) -> Rows:
        rejected = (each.rows for each in self._diagnosis.rejections if each.plugin == plugin)
        return np.concatenate([np.zeros(0, np.intp), *rejected])

    def dry_run(self, row: int) -> AbstractContextManager[DryRun]:
        return self._runner.dry_run(row)

    def screen(self, rows: Rows) -> tuple[Rows, Mapping[Verdict, int]]:
        rows, failures = self._runner.screen(rows, evicted=True)
        return rows, Counter({verdict: len(failed) for verdict, failed in failures})

    def shuffled(self, rows: Rows) -> Rows:
        return rows.take(self.engine.ties.random_ranks(self.pod, rows).argsort()[::-1])

    def repeatable(self) -> tuple[Hashable, Mask]:
        runner = self._runner
        if runner.checks:  # a change elsewhere in the cluster could alter any row's result
            return None, np.zeros(len(self.engine.table.infos), np.bool_)
        return (
            runner.cls.filter_key(),
            self.pod.namespace,
            self._rules_token(),
        ), ~runner.rows_with_reactions()

    def _rules_token(self) -> Hashable:
        steps = self._runner.cls.pipeline.victim_rules
        return tuple(step.wake_token(self.cluster) for step in steps)

    @property
    def _runner(self) -> FilterRunner:
        if self._maybe_runner is None:
            raise ValueError("the pod was rejected as a whole, so no node can be tried")
        return self._maybe_runner


def run_post_filters(attempt: FailedAttempt, cls: PodClass) -> Unschedulable:
    steps, decision = cls.pipeline.post_filters, attempt.refusal()
    result = PostFilterResult(node="")
    messages = [decision.message]
    notes: list[str] = []
    claim_writes: list[ClaimWrite] = []
    for step in steps:
        said = step.returning(PostFilterResult, step.call(step.extension.post_filter, attempt))
        step.call(_check, said, attempt.engine)
        notes += [str(said.note)] if said.note else []
        claim_writes += (step.returning(ClaimWrite, write) for write in said.claim_writes)
        if said.node:
            result, messages = said, [decision.message, said.message]
            break
        node = None if said.node is None else result.node  # one plugin's wish to keep it suffices
        result = PostFilterResult(node, unfinished=result.unfinished or said.unfinished)
        messages.append(said.message)
    rivals = attempt.engine.nominations.on(result.node) if result.node else ()
    preemption = " ".join(str(message) for message in messages[1:] if message)
    remarks = ", ".join(filter(None, (*notes, preemption)))
    return structs.replace(
        decision,
        claim_writes=tuple(claim_writes),
        retry_after=_RETRY_AFTER_WRITES if claim_writes else 0,
        message=f"{decision.message} {remarks}" if remarks else decision.message,
        nominated_node=result.node,
        victims=tuple(result.victims),
        displaced=tuple(rival for rival in rivals if rival.priority < attempt.pod.priority),
        preemption_tried=bool(result.node) or any(messages[1:]),
        unfinished=result.unfinished,
    )


def _check(result: PostFilterResult, engine: EngineState) -> None:
    if result.node and engine.cluster.get("Node", result.node) is None:
        raise ValueError(f"it nominated {result.node!r}, which is no node")
    if result.victims and not result.node:
        raise ValueError("it named victims but no node")
    for victim in result.victims:
        if victim.uid not in engine.cluster.pods.by_uid:
            raise ValueError(f"its victim {victim.key} is on no node")
