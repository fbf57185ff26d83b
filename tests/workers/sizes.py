"""Objects with lists and maps of any length, and ways to count what they cost.

Names repeat across the builders, so that a pod's lists really meet those of a node.
"""

import gc
import sys
import tracemalloc

from cluster.lab.sandbox.objects import HOSTNAME, ZONE, spread, taint
from tests.workers.engine.scene import mounting, thing
from workers.model.selectors import PREFERRED, REQUIRED


def lines_run(action):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return count


def bytes_used(action):
    """What is still allocated afterwards, and the most that was at any time."""
    tracemalloc.start()
    try:
        action()
        gc.collect(0)
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def merged(a, b):
    if isinstance(a, dict) and isinstance(b, dict):
        return a | {key: merged(a[key], value) if key in a else value for key, value in b.items()}
    return a + b if isinstance(a, list) else b


def names(n, prefix="key"):
    return [f"{prefix}-{i}" for i in range(n)]


def labels(n):
    return dict.fromkeys(names(n), "1")


def resources(n):
    return dict.fromkeys(names(n, "example.com/r"), "1")


def rule(key, operator, *values):
    return {"key": key, "operator": operator, "values": list(values)}


def selector(*rules):
    return {"matchExpressions": list(rules)}


def container(name, requests=None, **fields):
    return {"name": name, "image": f"{name}:1", "resources": {"requests": requests or {}}, **fields}


def spec(**fields):
    return {"spec": fields}


def node_terms(terms):
    affinity = {
        REQUIRED: {"nodeSelectorTerms": terms},
        PREFERRED: [{"weight": 1, "preference": term} for term in terms],
    }
    return spec(affinity={"nodeAffinity": affinity})


def avoiding(*terms):
    terms = [{"topologyKey": HOSTNAME, **term} for term in terms]
    preferred = [{"weight": 1, "podAffinityTerm": term} for term in terms]
    return spec(affinity={"podAntiAffinity": {REQUIRED: terms, PREFERRED: preferred}})


def spreading(*constraints):
    soft = spread({"app": "big"}, when="ScheduleAnyway")
    return spec(topologySpreadConstraints=[soft | constraint for constraint in constraints])


POD_PARTS = {
    "labels": lambda n: {"metadata": {"labels": labels(n)}},
    "annotations": lambda n: {"metadata": {"annotations": labels(n)}},
    "owners": lambda n: {"metadata": {"ownerReferences": [{"name": k} for k in names(n)]}},
    "conditions": lambda n: {"status": {"conditions": [{"type": k} for k in names(n)]}},
    "containers": lambda n: {
        "spec": {"containers": [container(k) for k in names(n)]},
        "status": {"containerStatuses": [container(k, {"cpu": "1m"}) for k in names(n)]},
    },
    "init containers": lambda n: spec(
        initContainers=[container("sidecar", resources(n), restartPolicy="Always")]
        + [container(k) for k in names(n, "init")]
    ),
    "overhead": lambda n: spec(overhead=resources(n)),
    "host ports": lambda n: spec(
        containers=[container("ports", ports=[{"hostPort": 1 + i} for i in range(n)])]
    ),
    "tolerations": lambda n: spec(tolerations=[{"key": k, "operator": "Exists"} for k in names(n)]),
    "volumes": lambda n: spec(volumes=mounting(*names(n))),
    "nodeSelector": lambda n: spec(nodeSelector=labels(n)),
    "node terms": lambda n: node_terms(
        [selector(rule(f"key-{i % 50}", "Gt", f"-{i}")) for i in range(n)]
    ),
    "node requirements": lambda n: node_terms([selector(*(rule(k, "Exists") for k in names(n)))]),
    "node values": lambda n: node_terms([selector(rule(HOSTNAME, "NotIn", *names(n)))]),
    "spread constraints": lambda n: spreading(
        *({"topologyKey": k, "nodeTaintsPolicy": "Honor"} for k in names(n))
    ),
    "matchLabelKeys": lambda n: spreading({"topologyKey": ZONE, "matchLabelKeys": names(n)}),
    "pod terms": lambda n: avoiding(
        *({"topologyKey": k, "labelSelector": selector(rule(k, "In", "2"))} for k in names(n))
    ),
    "pod requirements": lambda n: avoiding(
        {"labelSelector": selector(*(rule(k, "In", "2") for k in names(n)))}
    ),
    "namespaces and values": lambda n: avoiding(
        {"namespaces": names(n), "labelSelector": selector(rule("app", "In", *names(n)))}
    ),
    "namespaceSelector": lambda n: avoiding(
        {
            "namespaceSelector": selector(rule("team", "In", *names(n))),
            "labelSelector": selector(rule("app", "In", *names(n))),
        }
    ),
}

NODE_PARTS = {
    "labels": lambda n: {"metadata": {"labels": labels(n)}},
    "annotations": lambda n: {"metadata": {"annotations": labels(n)}},
    "taints": lambda n: spec(taints=[taint(k, "PreferNoSchedule") for k in names(n, "taint")]),
    "allocatable": lambda n: {"status": {"allocatable": dict.fromkeys(resources(n), "9")}},
    "conditions": lambda n: {"status": {"conditions": [{"type": k} for k in names(n)]}},
    "images": lambda n: {
        "status": {"images": [{"names": [f"{k}:1"], "sizeBytes": 2**28} for k in names(n)]}
    },
}


def others(n):
    """The other kinds that carry selectors or labels."""
    unlike = selector(*(rule(k, "NotIn", "2") for k in names(n)), rule("app", "NotIn", *names(n)))
    return [
        thing("Namespace", "default", {"labels": labels(n)}),
        thing("Service", "big", spec={"selector": labels(n)}),
        thing("ReplicationController", "big", spec={"selector": labels(n)}),
        thing("PodDisruptionBudget", "big", spec={"selector": unlike}),
        *(thing("Service", k, spec={"selector": {k: "1"}}) for k in names(n)),
    ]
