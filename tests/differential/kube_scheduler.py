"""Drives the real kube-scheduler one pod at a time, and reads its verdicts from its log.

Pending pods wait behind a scheduling gate and are let through one by one. A backoff of an hour
gives each exactly one attempt, so the cluster's state at every attempt is known.
"""

import itertools
import json
from collections import defaultdict
from dataclasses import dataclass, field

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.waiting import wait_until
from tests.reference.objects import condition, dig, name, namespace
from tests.reference.scheduler import Verdict

SETTINGS = {
    "percentageOfNodesToScore": 100,
    "podInitialBackoffSeconds": 3600,
    "podMaxBackoffSeconds": 3600,
}
FLAGS = ["-v=10", "--logging-format=json", "--feature-gates=SchedulerPopFromBackoffQ=false"]

SCORED = "Plugin scored node for pod"
BOUND = "Successfully bound pod to node"
BINDING_VOLUMES = "BindPodVolumes"
REFUSED = "Unable to schedule pod; no fit; waiting"
ERROR = "Error scheduling pod; retrying"
EVICTED = "Preemptor Pod preempted victim Pod"
EVICTIONS_DONE = "Async Preemption finished completely"
SAW_BOUND_POD = "Add event for scheduled pod"


@dataclass
class Outcome:
    verdict: Verdict
    node: str = ""
    waits_for_volumes: bool = False
    changed_pods: list = field(default_factory=list)


class KubeScheduler:
    def __init__(self, sandbox, config):
        self.api = sandbox.api
        self.process = sandbox.start_kube_scheduler(config | SETTINGS, *FLAGS)
        self._log = self.process.log_path.open()
        self._partial = ""
        self._markers = itertools.count()

    def close(self):
        self.process.kill()
        self._log.close()
        self.process.log_path.write_text("")

    def attempt(self, pod):
        """Let the pod through and return once kube-scheduler has seen all that follows."""
        self.api.patch("Pod", name(pod), {"spec": {"schedulingGates": None}}, namespace(pod))
        *lines, last = self._read_until((BOUND, BINDING_VOLUMES, REFUSED, ERROR), name(pod))
        if last["msg"] in (REFUSED, ERROR):
            return self._refusal(pod, lines)
        scores = scored(lines)
        node = last["node"] if last["msg"] == BOUND else last["node"]["name"]
        verdict = Verdict(feasible=frozenset(scores or [node]), scores=scores)
        return Outcome(verdict, node, waits_for_volumes=last["msg"] == BINDING_VOLUMES)

    def _refusal(self, pod, lines):
        def reported():
            latest = self.api.get("Pod", name(pod), namespace(pod))
            return condition(latest, "PodScheduled")["reason"] != "SchedulingGated" and latest

        latest = wait_until(reported, f"the status of {name(pod)}", interval=0.002)
        verdict = Verdict(
            message=condition(latest, "PodScheduled")["message"],
            nominated=dig(latest, "status.nominatedNodeName", ""),
        )
        if not _found_victims(verdict):
            return Outcome(verdict, changed_pods=[latest])
        if not any(line["msg"] == EVICTIONS_DONE for line in lines):
            lines += self._read_until([EVICTIONS_DONE])
        victims = [line["victim"] for line in lines if line["msg"] == EVICTED]
        verdict.victims = frozenset(f"{v['namespace']}/{v['name']}" for v in victims)
        evicted = [self.api.get("Pod", v["name"], v["namespace"]) for v in victims]
        self._catch_up()
        return Outcome(verdict, changed_pods=[latest, *evicted])

    def _catch_up(self):
        """Pod events are handled in order: once it logs a new pod, it has applied the rest."""
        marker = f"marker-{next(self._markers)}"
        self.api.create(objects.pod(marker, nodeName="nowhere"))
        self._read_until([SAW_BOUND_POD], marker)

    def _read_until(self, messages, pod_name=None):
        lines, wanted = [], (SCORED, EVICTED, EVICTIONS_DONE, *messages)

        def arrived():
            assert self.process.alive, self.process.log(10)
            while text := self._log.readline():
                text, self._partial = self._partial + text, ""
                if not text.endswith("\n"):
                    self._partial = text
                elif text.startswith("{") and any(f'"msg":"{m}"' in text for m in wanted):
                    lines.append(line := json.loads(text))
                    if line["msg"] in messages and pod_name in (None, dig(line, "pod.name")):
                        return True
            return False

        wait_until(arrived, f"kube-scheduler to log one of {messages}", interval=0.002)
        return lines


def scored(lines):
    scores = defaultdict(dict)
    for line in lines:
        if line["msg"] == SCORED:
            scores[line["node"]] |= {line["plugin"]: line["score"]} if line["score"] else {}
    return dict(scores)


def _found_victims(verdict):
    """Only a preemption that found a node adds nothing to the message."""
    return (
        verdict.nominated and verdict.message.endswith(".") and "preemption:" not in verdict.message
    )
