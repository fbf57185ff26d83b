"""Schedules the same pods on the same cluster with Berth, kube-scheduler and the reference.

Berth must equal the plain reference, and kube-scheduler the reference with its quirks. So a
difference between Berth and kube-scheduler is explained only if the quirks reproduce it exactly.
"""

import itertools
import re
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace

from cluster.lab.sandbox.waiting import wait_until
from tests.differential import berth_engine
from tests.differential.kube_scheduler import KubeScheduler
from tests.differential.upload import upload
from tests.reference import scheduler, volumes
from tests.reference.attempt import Quirk
from tests.reference.generator.world import World
from tests.reference.objects import annotations, dig, key, name, namespace
from tests.support.wipe import wipe
from workers.engine import Placed

NO_CLAIMS, NOT_FOUND = " no new claims to deallocate,", " not found"
_UNHELPFUL = re.compile(
    r" preemption: (0/(\d+) [^:]+: \2 Preemption is not helpful|not eligible).*"
)


@dataclass
class Tally:
    outcomes: Counter = field(default_factory=Counter)
    rejections: Counter = field(default_factory=Counter)  # plugin -> nodes that it rejected
    preferences: Counter = field(default_factory=Counter)  # plugin -> pods with unequal scores
    explained: Counter = field(default_factory=Counter)
    unexplained: list = field(default_factory=list)

    def count(self, verdict, rejected_by):
        self.outcomes["pods"] += 1
        self.outcomes["placed" if verdict.feasible else "unschedulable"] += 1
        self.outcomes["node scores"] += len(verdict.scores)
        self.outcomes["preemptions"] += bool(verdict.victims)
        self.outcomes["victims"] += len(verdict.victims)
        self.rejections.update(rejected_by.values())
        for plugin in scheduler.SCORERS:
            self.preferences[plugin] += len({s.get(plugin) for s in verdict.scores.values()}) > 1

    def report(self):
        sections = {
            "Compared": self.outcomes,
            "Nodes rejected, by plugin": self.rejections,
            "Pods whose nodes a plugin scored unequally": self.preferences,
            "Deliberate differences": self.explained,
        }
        lines = []
        for title, counts in sections.items():
            lines += [title, *(f"{n:9}  {what}" for what, n in counts.most_common())]
        return "\n".join([*lines, f"Unexplained: {len(self.unexplained)}", *self.unexplained])


def describe(**verdicts):
    """The fields in which the named verdicts differ."""
    lines = []
    for part in ("feasible", "message", "nominated", "victims"):
        lines += _differing(part, {who: getattr(v, part) for who, v in verdicts.items()})
    for part in ("scores", "reasons"):
        known = {who: getattr(v, part) for who, v in verdicts.items() if getattr(v, part)}
        for node in sorted(set().union(*known.values())):
            lines += _differing(f"{part} of {node}", {w: k.get(node) for w, k in known.items()})
    return "\n".join(lines[:20])


def _differing(what, values):
    if all(a == b for a, b in itertools.pairwise(values.values())):
        return []
    return [f"  {what}, {who}: {value}" for who, value in values.items()]


class Comparison:
    """One random cluster. After each pod, all three go on from kube-scheduler's choice."""

    def __init__(self, api, seed, pod_count, tally):
        self.api, self.seed, self.tally = api, seed, tally
        world = World(seed)
        pending = world.pending_pods(pod_count)
        self.config = world.config
        self.cluster = upload(api, [*world.cluster, *pending])
        self.pending = [self.cluster.get("Pod", name(pod), namespace(pod)) for pod in pending]
        for pod in self.pending:
            self.cluster.remove(pod)
        self.engine = berth_engine.new_engine(self.config, self.cluster)

    def put(self, obj):
        self.cluster.put(obj)
        berth_engine.apply(self.engine, obj)

    def begin(self, pod, quirks=()):
        return scheduler.begin(self.cluster, self.config, pod, quirks)

    def step(self, gated, kube_scheduler):
        pod = gated | {"spec": gated["spec"] | {"schedulingGates": []}}
        self.put(pod)
        decision, ours = berth_engine.decide(self.engine, pod)
        self.engine.reset()
        outcome = kube_scheduler.attempt(pod)

        plain, quirky = (scheduler.schedule(self.begin(pod, quirks)) for quirks in ((), Quirk))
        theirs = self._without_suffix(outcome.verdict, quirky, pod)
        self.tally.count(theirs, quirky.rejected_by)
        if not berth_engine.agrees(ours, plain) or theirs != quirky:
            details = describe(berth=ours, reference=plain, upstream=theirs, with_quirks=quirky)
            self.tally.unexplained.append(f"seed {self.seed}, {key(pod)}:\n{details}")
        elif isinstance(decision, Placed) and decision.node not in ours.best_nodes():
            self.tally.unexplained.append(f"seed {self.seed}, {key(pod)}: not the best node")
        elif ours != theirs:
            self.tally.explained[self._quirks_behind(pod, theirs)] += 1
        self._follow(pod, outcome)

    def _without_suffix(self, theirs, expected, pod):
        """Undo what DynamicResources' PostFilter does to pods that have nothing to do with it."""
        if NO_CLAIMS in theirs.message:
            self.tally.explained[f"message suffix{NO_CLAIMS.rstrip(',')}"] += 1
            return replace(theirs, message=theirs.message.replace(NO_CLAIMS, ""))
        # After a PreFilter rejection it fails, so preemption neither reports nor clears anything.
        as_upstream = _UNHELPFUL.sub(NOT_FOUND, expected.message), scheduler.nomination(pod)
        if not expected.rejected_by and (theirs.message, theirs.nominated) == as_upstream:
            self.tally.explained[f"message suffix{NOT_FOUND}"] += 1
            return replace(theirs, message=expected.message, nominated=expected.nominated)
        return theirs

    def _quirks_behind(self, pod, theirs):
        subsets = (s for n in range(len(Quirk)) for s in itertools.combinations(Quirk, n + 1))
        fewest = next(s for s in subsets if scheduler.schedule(self.begin(pod, s)) == theirs)
        return "; ".join(quirk.value for quirk in fewest)

    def _follow(self, pod, outcome):
        if outcome.waits_for_volumes:
            self._follow_volume_writes(pod, outcome.node)
        if outcome.node:
            self.put(pod | {"spec": pod["spec"] | {"nodeName": outcome.node}})
        for changed in outcome.changed_pods:
            self.put(changed)
        if outcome.verdict.victims:
            for other in self.cluster.all("Pod"):
                if scheduler.nomination(other) == outcome.verdict.nominated:
                    self.put(self.api.get("Pod", name(other), namespace(other)))

    def _follow_volume_writes(self, pod, node):
        """kube-scheduler must make the writes that the reference would make for this node."""
        _, taken, provision = volumes.plan_claims(self.begin(pod), self.cluster.get("Node", node))
        self.tally.outcomes["volume writes"] += len(taken) + len(provision)
        for volume, claim in taken.items():
            self._await("PersistentVolume", volume, None, _claim_name, name(claim))
        for claim in provision:
            self._await("PersistentVolumeClaim", name(claim), namespace(claim), _selected, node)

    def _await(self, kind, object_name, space, read, expected):
        def written():
            latest = self.api.get(kind, object_name, space)
            return read(latest) == expected and latest

        self.put(wait_until(written, f"{object_name} to name {expected}", interval=0.005))


def _claim_name(volume):
    return dig(volume, "spec.claimRef.name")


def _selected(claim):
    return annotations(claim).get(volumes.SELECTED_NODE)


def compare(sandbox, seed, pod_count, tally):
    comparison = Comparison(sandbox.api, seed, pod_count, tally)
    with closing(KubeScheduler(sandbox, comparison.config)) as kube_scheduler:
        for pod in comparison.pending:
            comparison.step(pod, kube_scheduler)
    wipe(sandbox)
