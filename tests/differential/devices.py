"""Allocates the same claims with Berth and with the real kube-scheduler.

For each pod they must find the same nodes or give the same message, and on the node that
kube-scheduler chooses they must write the same status to each claim. The claim for an
extended resource has a random name, so for such a pod only the nodes are compared.
"""

import argparse
import difflib
import itertools
import json
import re
import sys
from collections import Counter
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field

from kubernetes.utils import parse_quantity

from cluster.lab.sandbox import Sandbox, devices
from cluster.lab.sandbox.api import in_parallel
from tests.differential import berth_engine
from tests.differential.compare import NO_CLAIMS, describe
from tests.differential.device_world import NAMESPACE, SPLIT, DeviceWorld
from tests.differential.kube_scheduler import BOUND, ERROR, REFUSED, KubeScheduler, Outcome, scored
from tests.differential.upload import GATE
from tests.reference.objects import dig, key, name
from tests.reference.scheduler import Verdict
from tests.support.wipe import wipe
from workers.engine import Unschedulable
from workers.framework.calls import PluginError
from workers.model import parse

PODS = 30
CONFIG = {
    "apiVersion": "kubescheduler.config.k8s.io/v1",
    "kind": "KubeSchedulerConfiguration",
    "profiles": [{"schedulerName": "berth"}],
}
_RESERVED = "reserved"  # logged for each claim, once its status is written
_ERROR = re.compile(r'^running (Filter plugin "\w+"|"\w+" filter plugin): ')
_STILL = " still not schedulable,"
_PANIC = re.compile(r"^(panic|fatal error): .*", re.MULTILINE)


@dataclass
class DeviceTally:
    outcomes: Counter = field(default_factory=Counter)
    allocated: Counter = field(default_factory=Counter)  # feature -> pods
    refused: Counter = field(default_factory=Counter)
    explained: Counter = field(default_factory=Counter)
    unexplained: list = field(default_factory=list)

    def report(self):
        sections = {
            "Compared": self.outcomes,
            "Pods placed alike, by feature": self.allocated,
            "Pods refused alike, by feature": self.refused,
            "Deliberate differences": self.explained,
        }
        lines = []
        for title, counts in sections.items():
            lines += [title, *(f"{n:9}  {what}" for what, n in counts.most_common())]
        return "\n".join([*lines, f"Unexplained: {len(self.unexplained)}", *self.unexplained])


class DeviceScheduler(KubeScheduler):
    def attempt_with(self, pod, claim_count):
        """No driver reports binding conditions here, so a pod that awaits them counts as placed."""
        self.api.patch("Pod", name(pod), {"spec": {"schedulingGates": None}}, NAMESPACE)
        lines = []
        for _ in range(claim_count):
            lines += self._read_until((_RESERVED, REFUSED, ERROR), name(pod))
            if lines[-1]["msg"] != _RESERVED:
                return self._refusal(pod, lines)
        node, scores = lines[-1]["node"], scored(lines)
        claims = (line for line in lines if line["msg"] == _RESERVED)
        if "bindingconditions" not in json.dumps(list(claims)).lower():
            self._read_until([BOUND], name(pod))
        return Outcome(Verdict(feasible=frozenset(scores or [node]), scores=scores), node)


class DeviceComparison:
    """One random cluster. After each pod, both go on from what kube-scheduler wrote."""

    def __init__(self, sandbox, seed, tally):
        self.api, self.seed, self.tally = sandbox.api, seed, tally
        self.gated = sandbox.device_gates
        world = DeviceWorld(seed, sandbox.device_gates)
        self.cases = [world.case(number) for number in range(PODS)]
        namespace, *rest = world.cluster
        stored = [self.api.create(namespace), *in_parallel(self._create, rest)]
        self.pods = in_parallel(self._create_pod, self.cases)
        self.engine = berth_engine.new_engine(CONFIG)
        self.engine.set_served("ResourceClaim", served=True)
        for obj in stored:
            self._put(obj)
        self.claims = {}
        self._follow_claims()

    def _create(self, obj):
        stored = self.api.create(obj, fieldValidation="Strict")
        if obj["kind"] == "ResourceClaim" and "status" in obj:
            return self.api.replace(stored | {"status": obj["status"]}, "status")
        return stored

    def _create_pod(self, case):
        """Plays the part of the controller that makes claims from templates."""
        own = [name(claim) for claim in case.claims]
        named, templates = ([], own) if case.from_template else (own, [])
        fields = {"namespace": NAMESPACE, "schedulingGates": GATE} | case.fields
        pod = self.api.create(
            devices.pod(case.name, *case.shared, *named, templates=templates, **fields)
        )
        for claim in deepcopy(case.claims):
            if templates:
                owner = {"apiVersion": "v1", "kind": "Pod", "name": case.name, "controller": True}
                claim["metadata"]["ownerReferences"] = [owner | {"uid": pod["metadata"]["uid"]}]
            self._create(claim)
        if not templates:
            return pod
        statuses = [
            {"name": entry["name"], "resourceClaimName": entry["resourceClaimTemplateName"]}
            for entry in pod["spec"]["resourceClaims"]
        ]
        patch = {"status": {"resourceClaimStatuses": statuses}}
        return self.api.patch("Pod", case.name, patch, NAMESPACE, "status")

    def _put(self, obj):
        self.engine.apply(parse(obj["kind"], obj))

    def _follow_claims(self):
        for claim in self.api.list("ResourceClaim"):
            if self.claims.get(name(claim)) != claim:
                self.claims[name(claim)] = claim
                self._put(claim | {"kind": "ResourceClaim"})

    def step(self, case, gated, kube_scheduler):
        pod = gated | {"spec": gated["spec"] | {"schedulingGates": []}}
        names = [*case.shared, *map(name, case.claims)]
        ours, writes = self._decide(pod)
        outcome = kube_scheduler.attempt_with(pod, max(1, len(names)))
        if outcome.node and outcome.node in ours.feasible:
            nominated = pod["status"] | {"nominatedNodeName": outcome.node}
            _, writes = self._decide(pod | {"status": nominated})
        before = {claim: self.claims[claim].get("status", {}) for claim in names}
        self._follow_claims()

        for verdict in (ours, outcome.verdict):  # two ways to say that nothing was deallocated
            verdict.message = verdict.message.replace(NO_CLAIMS, "").replace(_STILL, "")
        difference = describe(berth=ours, upstream=outcome.verdict)
        for claim in names if not difference else ():
            written = _comparable(before[claim] | writes.get(claim, {}), self.gated)
            if written != (theirs := _comparable(self.claims[claim].get("status", {}), self.gated)):
                difference += _diff(claim, written, theirs)
        self._count(case, ours, outcome, difference)
        if outcome.node:
            latest = self.api.get("Pod", case.name, NAMESPACE)
            self._put(latest | {"spec": latest["spec"] | {"nodeName": outcome.node}})
        else:
            self.engine.delete("Pod", key(pod))

    def _decide(self, pod):
        """Berth's verdict, and the status that it would write to each claim."""
        self.engine.delete("Pod", key(pod))
        self._put(pod)
        try:
            decision, verdict = berth_engine.decide(self.engine, pod)
        except PluginError as error:
            return Verdict(message=str(error)), {}
        refused = isinstance(decision, Unschedulable)
        writes = decision.claim_writes if refused else self.engine.claim_writes(())
        self.engine.reset()
        verdict.reasons = {}  # kube-scheduler does not show them
        return verdict, {
            write.claim.name: write.patch["status"] for write in writes if not write.creates
        }

    def _count(self, case, ours, outcome, difference):
        tally = self.tally
        tally.outcomes.update(pods=1, claims=len(case.claims))
        names = [*case.shared, *map(name, case.claims)]
        specs = [self.claims[claim]["spec"]["devices"] for claim in names]
        if not difference:
            (tally.allocated if outcome.node else tally.refused).update(case.features)
            tally.outcomes["placed alike" if outcome.node else "refused alike"] += 1
        elif cause := _by_messages(ours, outcome.verdict) or _by_claims(specs):
            tally.explained[cause] += 1
        else:
            details = f"{difference}\n{json.dumps(specs)}"
            tally.unexplained.append(f"seed {self.seed}, {case.name}:\n{details}")


def _by_claims(specs):
    """This excuses any difference, so it is kept to one rare combination."""
    requests = [request for spec in specs for request in spec["requests"]]
    later = [option for request in requests for option in request.get("firstAvailable", [])[1:]]
    if any(option["allocationMode"] == "All" for option in later):
        return "1.34 miscounts All in a subrequest that is not the first"
    return None


def _by_messages(ours, theirs):
    if "a claim constraint would not be satisfied" in theirs.message:
        return "a constraint fails All on its own node, not on every node"
    if "timed out trying to allocate" in theirs.message and "timed out" not in ours.message:
        return "kube-scheduler's search timed out, and Berth's did not"
    if "is currently being updated" in theirs.message:
        return "an incomplete pool fails All on its own node, not on every node"
    if _ERROR.match(ours.message) and _ERROR.match(theirs.message):
        ours, theirs = (_ERROR.sub("", each.message) for each in (ours, theirs))
        if ours == theirs:
            return "the words before an error's cause"
        if all("exceeds the claim limit of 32" in each for each in (ours, theirs)):
            return "the number in the error about a claim's limit"
    elif "resourceclaim in use" in ours.message and "at most 256 items" in theirs.message:
        return "a claim with 256 reservations is refused before the write, not by it"
    return None


def _diff(claim, ours, theirs):
    texts = (json.dumps(each, indent=1, sort_keys=True, default=str) for each in (ours, theirs))
    lines = difflib.unified_diff(*map(str.splitlines, texts), f"{claim}, berth", "upstream", n=1)
    return " ".join(" ".join(lines).split()) + "\n"


def _comparable(status, stamped):
    """Without what is random or depends on the time, and with quantities as numbers."""
    status = deepcopy({part: value for part, value in status.items() if value})
    allocation = status.get("allocation", {})
    # Without its gate, the server drops the stamp.
    if allocation.pop("allocationTimestamp", None) and stamped:
        allocation["allocationTimestamp"] = "some time"
    if config := dig(allocation, "devices.config"):  # kube-scheduler repeats entries
        distinct = {json.dumps(entry, sort_keys=True): entry for entry in config}
        allocation["devices"]["config"] = list(distinct.values())
    for result in dig(allocation, "devices.results", []):
        result.pop("tolerations", None)  # the API asks for this copy, which 1.34 does not make
        if "shareID" in result:
            result["shareID"] = "some ID"
        if result["driver"] == SPLIT and not result["device"].startswith("old"):
            result["device"] = "some device"
        for capacity, amount in result.get("consumedCapacity", {}).items():
            result["consumedCapacity"][capacity] = parse_quantity(amount)
    return status


def compare_devices(sandbox, seed, tally):
    comparison = DeviceComparison(sandbox, seed, tally)
    with closing(DeviceScheduler(sandbox, CONFIG)) as kube_scheduler:
        for case, pod in zip(comparison.cases, comparison.pods, strict=True):
            try:
                comparison.step(case, pod, kube_scheduler)
            except AssertionError:
                log = kube_scheduler.process.log_path.read_text()
                if kube_scheduler.process.alive or not (panic := _PANIC.search(log)):
                    raise
                tally.explained[f"kube-scheduler crashed: {panic[0]}"] += 1
                break
    wipe(sandbox)


def main():
    parser = argparse.ArgumentParser("python -m tests.differential.devices", description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--claims", type=int, default=1000, help="a third without feature gates")
    options = parser.parse_args()
    tally, seeds = DeviceTally(), itertools.count(options.first_seed)
    for gates, claims in ((False, options.claims // 3), (True, options.claims)):
        with Sandbox(device_gates=gates) as sandbox:
            while tally.outcomes["claims"] < claims:
                compare_devices(sandbox, seed := next(seeds), tally)
                print(f"seed {seed}: {len(tally.unexplained)} unexplained so far", file=sys.stderr)
    print(tally.report())
    sys.exit(bool(tally.unexplained))


if __name__ == "__main__":
    main()
