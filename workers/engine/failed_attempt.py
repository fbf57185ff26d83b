"""A pod that no node fits, with the means to find out what would help."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Self

import numpy as np

from workers.engine.classes import PodClass, PodRejection
from workers.engine.consultation import Consultation
from workers.engine.diagnosis import Diagnosis
from workers.engine.filter_runner import DryRun, FilterRunner
from workers.engine.state import EngineState
from workers.engine.victim_rules import VictimRules
from workers.engine.what_if import WORTH_A_TABLE
from workers.framework.calls import Step
from workers.framework.claim_writes import ClaimWrite
from workers.framework.points import NodeVictims, PostFilter, PostFilterResult, Verdict
from workers.model import Pod
from workers.state.table import Mask, Rows


class FailedAttempt:
    """The engine's side of `points.FailedAttempt`, which documents the methods."""

    def __init__(
        self,
        engine: EngineState,
        pod: Pod,
        cls: PodClass,
        diagnosis: Diagnosis,
        runner: FilterRunner | None = None,
        rejection: PodRejection | None = None,
    ) -> None:
        """There is no `runner` for a pod that was refused before any node was looked at."""
        self.engine, self.cluster = engine, engine.cluster
        self.pod, self.cls = pod, cls
        self.message, self.plugins = diagnosis.message, diagnosis.plugins
        self.rejection = rejection
        self.resolvable = diagnosis.resolvable
        self.cluster_wide = runner.has_cluster_wide_say() if runner else bool(rejection)
        self.within: Mask | None = None
        self.rest: Sequence[Pod] | None = None
        self.awaits_victims = False
        self.consultation: Consultation | None = None
        self._maybe_runner = runner
        self._diagnosis = diagnosis

    @classmethod
    def rejected(
        cls, engine: EngineState, pod: Pod, of: PodClass, rejection: PodRejection
    ) -> "FailedAttempt":
        diagnosis = Diagnosis.of_all(engine.layout.rows(), rejection)
        return cls(engine, pod, of, diagnosis, rejection=rejection)

    def tried_with(self, within: Mask | None, consultation: Consultation | None) -> Self:
        self.within, self.consultation = within, consultation
        if within is not None:
            self.resolvable = self.resolvable[within.take(self.resolvable)]
        return self

    def ask(self, step: Step[PostFilter]) -> PostFilterResult:
        with self.engine.limit:
            said = step.returning(PostFilterResult, step.call(step.extension.post_filter, self))
        step.call(self._check, said)
        for write in said.claim_writes:
            step.returning(ClaimWrite, write)
        return said

    def _check(self, result: PostFilterResult) -> None:
        if result.node and self.cluster.get("Node", result.node) is None:
            raise ValueError(f"it nominated {result.node!r}, which is no node")
        if result.victims and not result.node:
            raise ValueError("it named victims but no node")
        for victim in result.victims:
            if victim.uid not in self.cluster.pods.by_uid:
                raise ValueError(f"its victim {victim.key} is on no node")

    @cached_property
    def victim_rules(self) -> VictimRules:
        return VictimRules(self.pod, self.cls.pipeline, self.cluster)

    @property
    def running_out_of_time(self) -> bool:
        return self.engine.limit.running_out

    @property
    def needs_review(self) -> bool:
        return bool(self.consultation and self.consultation.reviews_victims)

    def review(self, candidates: Mapping[str, NodeVictims]) -> Mapping[str, NodeVictims]:
        if self.consultation and self.needs_review:
            return self.consultation.review(self.pod, candidates)
        return candidates

    def rejected_by(self, plugin: str) -> Rows:
        rejected = (each.rows for each in self._diagnosis.rejections if each.plugin == plugin)
        return np.concatenate([np.zeros(0, np.intp), *rejected])

    def dry_run(self, row: int) -> AbstractContextManager[DryRun]:
        return self._runner.dry_run(row)

    def screen(self, rows: Rows, below: int | None = None) -> tuple[Rows, Mapping[Verdict, int]]:
        rows, failures = self._runner.screen(rows, self.cls.priority if below is None else below)
        return rows, Counter({verdict: len(failed) for verdict, failed in failures})

    def would_all_pass(self, screened: Rows) -> bool:
        """Whether these rows, which `screen` has left, are sure to pass a dry run too."""
        runner = self._runner
        return (
            len(screened) >= WORTH_A_TABLE
            and runner.is_all_screened()
            and not runner.rows_with_reactions().take(screened).any()
        )

    def shuffled(self, rows: Rows) -> Rows:
        return rows.take(self.engine.ties.random_ranks(self.pod, rows).argsort()[::-1])

    def repeatable(self) -> tuple[Hashable, Mask]:
        runner = self._runner
        if runner.checks:  # a change elsewhere in the cluster could alter any row's result
            return None, np.zeros(len(self.engine.table.infos), np.bool_)
        key = (self.cls.filter_key(), self.pod.namespace, self.victim_rules.token())
        return key, ~runner.rows_with_reactions()

    @property
    def _runner(self) -> FilterRunner:
        if self._maybe_runner is None:
            raise ValueError("the pod was rejected as a whole, so no node can be tried")
        return self._maybe_runner
