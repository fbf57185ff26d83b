"""What a tenant can do with nothing but objects that the API server accepts.

Nothing breaks, so each of these faults checks that other pods are bound without delay.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from cluster.lab.chaos.rig import PATIENCE, Rig
from cluster.lab.sandbox import objects
from cluster.lab.sandbox.api import Object, in_parallel
from cluster.lab.sandbox.waiting import wait_until
from cluster.lab.sandbox.webhook import Webhook

ANNOTATION_LIMIT = 256 * 1024  # bytes of keys and values
SLOW_PODS = 300  # more than a leader's default --max-intents
WEBHOOK_DELAY = 6


def deep_objects(rig: Rig) -> None:
    """Create pods and a node whose managedFields nest 1,200 deep, or are not UTF-8."""
    pending, foreign = _pod(rig, "deep"), _pod(rig, "foreign", schedulerName="another")
    node = objects.node(rig.unique("deep"), cpu=0, unschedulable=True)
    for obj in (pending, foreign, node):
        obj["metadata"]["managedFields"] = objects.deep_managed_fields(1200)
    foreign["metadata"]["managedFields"][0]["fieldsV1"] = msgspec.Raw(b'{"f:\xff":{}}')
    with _present(rig, pending, foreign, node):
        rig.wait_bound(pending)


def full_annotations(rig: Rig) -> None:
    """Delete the Lease while a pod with 256 KiB of annotations is being bound."""
    pod = _pod(rig, "annotated")
    pod["metadata"]["annotations"] = {"a": "x" * (ANNOTATION_LIMIT - 1)}
    # The pod stays pending until the new term has fenced it, which must not need an annotation.
    with rig.inject(pod, hold=True) as leader:
        rig.delete_lease()
        leader.kill()
    rig.wait_takeover()
    rig.routes[leader].api.binds.open()
    leader.restart()
    rig.check_an_ordinary_pod()
    rig.wait_bound(pod)
    name = pod["metadata"]["name"]
    rig.api.patch("Pod", name, {"metadata": {"labels": {"still": "writable"}}})
    rig.api.delete("Pod", name)


def huge_running_pod(rig: Rig) -> None:
    """Run a pod whose anti-affinity term lists 2,600 namespaces and 2,600 values."""
    names = [f"n{number}" for number in range(2600)]
    term = {
        "labelSelector": {"matchExpressions": [{"key": "app", "operator": "In", "values": names}]},
        "namespaces": [*names, "default"],
        "topologyKey": objects.HOSTNAME,
    }
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    node = objects.fleet(1)[0]["metadata"]["name"]
    with _present(rig, _pod(rig, "running", nodeName=node, affinity=affinity)):
        pass


def huge_pending_pods(rig: Rig) -> None:
    """Submit pods with 30 and with 160 spread constraints, and as many node affinity terms."""
    pods = [_with_rules(rig, count=30), _with_rules(rig, count=160)]  # around Berth's limit
    with _present(rig, *pods):
        for pod in pods:
            _wait_decided(rig, pod)


def _with_rules(rig: Rig, count: int) -> Object:
    keys = [f"key-{number}" for number in range(count)]
    spread = [objects.spread({"app": "small"}, key, when="ScheduleAnyway") for key in keys]
    terms = [{"matchExpressions": [{"key": key, "operator": "DoesNotExist"}]} for key in keys]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return _pod(rig, "huge", topologySpreadConstraints=spread, affinity={"nodeAffinity": required})


def many_odd_pods(rig: Rig) -> None:
    """Submit 20 pods, each with 200 tolerations and with selectors and topology keys of its own."""
    pods = []
    for number in range(20):
        own = rig.unique(f"own{number}")
        tolerations = [{"key": f"{own}-{each}", "operator": "Exists"} for each in range(200)]
        affinity = objects.pod_anti_affinity({own: own}, topology=own)
        pods.append(_pod(rig, f"own{number}", tolerations=tolerations, affinity=affinity))
    with _present(rig, *pods):
        for pod in pods:
            rig.wait_bound(pod)


def slow_webhook(rig: Rig) -> None:
    """Make the binds of one namespace's 300 pods wait 6 s each for an admission webhook."""
    rig.api.create_missing([objects.namespace("slow")])
    names = [rig.unique(f"slow-{number}") for number in range(SLOW_PODS)]
    with Webhook(rig.sandbox, ["pods/binding"], namespaces=["slow"], delay=WEBHOOK_DELAY) as hook:
        with rig.inject():
            pass
        rig.api.create_many(
            objects.pod(name, None, namespace="slow", priorityClassName="first") for name in names
        )
        rig.wait(lambda: hook.holding, "the webhook to be asked")

        def one_is_bound() -> bool:
            rig.check_an_ordinary_pod()
            return not rig.pods.bound.isdisjoint(names)

        wait_until(one_is_bound, "a bind to outlast the webhook", PATIENCE, interval=0.5)
        rig.last.evidence["binds delayed"] = len(hook.reviewed)
    in_parallel(lambda name: rig.api.delete("Pod", name, "slow"), names)


def _pod(rig: Rig, name: str, **spec: object) -> Object:
    """It asks for no CPU, so it fits, and it goes before the ordinary pods."""
    pod = objects.pod(rig.unique(f"odd-{name}"), None, priorityClassName="first")
    pod["spec"] |= spec
    return pod


def _wait_decided(rig: Rig, pod: Object) -> None:
    """Bound, or refused with a reason."""

    def decided() -> bool:
        status = rig.api.get("Pod", pod["metadata"]["name"])["status"]
        return any(each["type"] == "PodScheduled" for each in status.get("conditions", ()))

    rig.wait(decided, "a decision on the odd pod", interval=0.1)


@contextmanager
def _present(rig: Rig, *odd: Object) -> Iterator[None]:
    """An ordinary pod follows the odd objects, and another follows what the body waits for."""
    with rig.inject():
        pass
    rig.api.create_many(odd)
    rig.check_an_ordinary_pod()
    yield
    rig.check_an_ordinary_pod()
    rig.check_members()
    for obj in odd:
        rig.api.delete(obj["kind"], obj["metadata"]["name"])
