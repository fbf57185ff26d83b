"""Whether a running pod already is what a workload's template asks for.

The API server and webhooks add to a pod, so the test is that the pod has all that the template
says, and that the template has not dropped a rule that the pod was placed by.
"""

from typing import Any

from cluster.simulate.objects import Manifest, dig
from workers.model import ModelError, parse_quantity

_RULES = ("nodeSelector", "affinity", "topologySpreadConstraints", "runtimeClassName")


def is_made_from(workload: Manifest, pod: Manifest) -> bool:
    template = workload.spec["template"]
    wanted = template["spec"]
    if workload.kind == "DaemonSet":  # its controller rewrites the node affinity
        wanted = wanted | {"affinity": wanted.get("affinity", {}) | {"nodeAffinity": {}}}
    if any(pod.spec.get(rule) and not wanted.get(rule) for rule in _RULES):
        return False
    labels = dig(template, "metadata", "labels")
    return _covers(pod.labels, labels) and _covers(pod.spec, wanted)


def _covers(actual: Any, wanted: Any) -> bool:
    if not wanted:
        return not actual or isinstance(actual, dict | list)
    if isinstance(wanted, dict):
        actual = actual if isinstance(actual, dict) else {}
        return all(_covers(actual.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list):
        actual = actual if isinstance(actual, list) else []
        return all(any(_covers(have, want) for have in actual) for want in wanted)
    if actual == wanted or not (isinstance(actual, str) and isinstance(wanted, str)):
        return bool(actual == wanted)
    try:
        return parse_quantity(actual) == parse_quantity(wanted)  # 0.5 is stored as 500m
    except ModelError:
        return False
